//! Checkpoints, pretrained weights and exports.

use fused_adam_tch::{LoadOptions, Metadata, Moments};

use crate::support::*;

crate::tests![resumed_run_is_bitwise_identical, weights_round_trip_through_var_store];

fn resumed_run_is_bitwise_identical(device: Device) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("run.safetensors");
    let config = Config::adamw(1e-2).moments(Moments::Int8).max_grad_norm(1.0);
    let train = |model: &Model, optimizer: &mut AdamW, end_step| {
        for batch in optimizer.adam().steps()..end_step {
            optimizer.backward_step(&model.loss(batch))?;
        }
        anyhow::Ok(())
    };

    let reference = Model::new(device, Kind::BFloat16, 1);
    let _ = reference.store.variables()["body.bias"].set_requires_grad(false);
    let mut optimizer = AdamW::new(&reference.store, config)?;
    train(&reference, &mut optimizer, 3)?;
    optimizer.save_model(&path, &Metadata::from([("epoch".into(), "2".into())]))?;
    train(&reference, &mut optimizer, 6)?;

    let resumed = Model::new(device, Kind::BFloat16, 2);
    let mut optimizer = AdamW::new(&resumed.store, config)?;
    assert_eq!(optimizer.load_model(&path, LoadOptions::new())?.metadata["epoch"], "2");
    assert!(!resumed.store.variables()["body.bias"].requires_grad());
    train(&resumed, &mut optimizer, 6)?;
    assert_eq!(read_store(&resumed.store), read_store(&reference.store));
    assert_eq!(read_store(&resumed.store)["passes"], [6.0]);
    Ok(())
}

fn weights_round_trip_through_var_store(device: Device) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("weights.safetensors");
    let pretrained = Model::new(device, Kind::Float, 1);
    pretrained.store.save(&path)?;

    let bf16_model = Model::new(device, Kind::BFloat16, 2);
    let mut optimizer = AdamW::new(&bf16_model.store, Config::adamw(1e-2).ema(Some(0.5)))?;
    optimizer.load_weights(&path, LoadOptions::new())?;
    optimizer.export_masters(&path)?;
    let mut f32_model = Model::new(device, Kind::Float, 3);
    f32_model.store.load(&path)?;
    assert_eq!(read_store(&f32_model.store), read_store(&pretrained.store));

    optimizer.backward_step(&bf16_model.loss(0))?;
    optimizer.export_ema(&path)?;
    f32_model.store.load(&path)?;
    let exported = read_store(&f32_model.store);
    assert_eq!(exported["head.bias"], read_values(&optimizer.ema("head.bias")?));
    assert_ne!(exported["head.bias"], read_store(&pretrained.store)["head.bias"]);
    Ok(())
}
