//! Saving and loading by variable name.

use std::ops::Range;

use fused_adam_candle::{LoadOptions, Metadata, Moments};

use crate::support::*;

crate::tests![
    resumed_run_is_bitwise_identical,
    mismatched_checkpoint_leaves_state_unchanged,
    checkpoints_require_names,
    load_model_restores_variables_and_copies,
    rejects_transposed_shape,
    load_preserves_master_weights_across_dtypes,
    save_model_rejects_integer_variables
];

const NAMES: [&str; 3] = ["bias", "embedding", "weight"];
const LEN: usize = 100;

struct Trainer {
    vars: Vec<Var>,
    optimizer: AdamW,
}

impl Trainer {
    fn new(weights: &[Vec<f32>], offload: bool, device: &Device) -> Result<Self> {
        let vars = weights.iter().map(|values| make_var(values, DType::BF16, device));
        let vars = vars.collect::<Result<Vec<_>>>()?;
        let optimizer = AdamW::builder(Config::adamw(1e-2).max_grad_norm(1.0).offload(offload))
            .group(|name, _| name == "bias", |group| group.weight_decay(0.0).amsgrad(true))
            .group(|name, _| name == "embedding", |group| group.moments(Moments::Int8))
            .build_named(NAMES.into_iter().zip(vars.clone()))?;
        Ok(Self { vars, optimizer })
    }

    fn train(&mut self, steps: Range<u64>) -> Result<()> {
        for step in steps {
            let grads = self.vars.iter().zip(step * 3..).map(|(var, seed)| {
                Ok((var, make_tensor(&sample_uniform(seed, LEN), DType::BF16, var.device())?))
            });
            self.optimizer.step(&make_grads(grads.collect::<Result<Vec<_>>>()?))?;
        }
        Ok(())
    }

    fn read_state_bits(&self) -> Result<Vec<[Vec<u32>; 3]>> {
        NAMES.iter().map(|name| read_state(&self.optimizer, name).map(to_bits)).collect()
    }
}

/// Covers every pair of placements for saving and resuming: `device`, `device` with offload, the CPU.
fn resumed_run_is_bitwise_identical(device: &Device) -> Result<()> {
    let initial_weights = [100, 101, 102].map(|seed| sample_uniform(seed, LEN));
    let mut reference = Trainer::new(&initial_weights, false, &Device::Cpu)?;
    reference.train(0..20)?;

    let file = tempfile::NamedTempFile::new()?;
    let metadata = Metadata::from([("step".into(), "10".into())]);
    let placements = [(false, device), (true, device), (false, &Device::Cpu)];
    for (offload, device) in placements {
        let mut saved = Trainer::new(&initial_weights, offload, device)?;
        saved.train(0..10)?;
        saved.optimizer.save_with(&file, &metadata)?;
        let weights = saved.vars.iter().map(|var| read_values(var)).collect::<Result<Vec<_>>>()?;
        for (offload, device) in placements {
            let mut resumed = Trainer::new(&weights, offload, device)?;
            resumed.optimizer.set_learning_rate(7.0);
            assert_eq!(resumed.optimizer.load(&file)?, metadata);
            resumed.train(10..20)?;
            assert_eq!(resumed.read_state_bits()?, reference.read_state_bits()?);
        }
    }
    Ok(())
}

fn mismatched_checkpoint_leaves_state_unchanged(device: &Device) -> Result<()> {
    let (file, var) = (tempfile::NamedTempFile::new()?, make_ones(2, device)?);
    build_adamw(make_config(), &[("old", &var)])?.save(&file)?;
    let mut optimizer = build_adamw(make_config(), &[("new", &var)])?;
    optimizer.step(&fill_grads(0.5, [&var])?)?;
    assert_error(optimizer.load(&file), "`old`");
    assert_state(&optimizer, "new", ONE_STEP_STATE);
    Ok(())
}

fn checkpoints_require_names(device: &Device) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("optimizer.safetensors");
    let mut optimizer = AdamW::new_lr(vec![make_ones(1, device)?], 0.1)?;
    assert_error(optimizer.save(&path), "a checkpoint needs names");
    assert!(!path.exists());
    optimizer.adam().save(&path)?;
    assert_error(optimizer.load(&path), "a checkpoint needs names");
    Ok(())
}

fn load_model_restores_variables_and_copies(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let make_optimizer = || {
        let (var, copy) = (make_ones(2, device)?, make_var(&[1.0; 2], DType::BF16, device)?);
        let builder = AdamW::builder(make_config().ema(Some(0.5))).copy("w", &copy);
        anyhow::Ok((builder.build_named(clone_vars(&[("w", &var), ("x", &var)]))?, copy))
    };
    let (mut saved, copy) = make_optimizer()?;
    saved.step(&fill_grads(0.5, [&copy])?)?;
    saved.save_model(&file, &Metadata::new())?;
    let (mut resumed, copy) = make_optimizer()?;
    resumed.load_model(&file, LoadOptions::new())?;
    assert_state(&resumed, "w", ONE_STEP_STATE);
    assert_eq!((resumed.steps(), read_values(&copy)?), (1, vec![0.8984375; 2]));

    resumed.export_ema(&file)?;
    let exported = candle_core::safetensors::load(&file, &Device::Cpu)?;
    assert_close(&read_values(&exported["w"])?, &[0.95; 2]);
    assert_close(&read_values(&exported["x"])?, &[0.95; 2]);
    Ok(())
}

fn rejects_transposed_shape(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let build_with_shape = |shape| {
        let var = Var::from_tensor(&make_full(1.0, 24, device)?.reshape(shape)?)?;
        build_adamw(make_config(), &[("w", &var)])
    };
    build_with_shape((4, 6))?.save(&file)?;
    let result = build_with_shape((6, 4))?.load(&file);
    assert_error(result, "`w` has the shape [4, 6] in the file, but [6, 4]");
    Ok(())
}

fn load_preserves_master_weights_across_dtypes(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let bf16_var = make_var(&[1.0], DType::BF16, device)?;
    let mut saved = build_adamw(make_config(), &[("w", &bf16_var)])?;
    saved.step(&fill_grads(0.5, [&bf16_var])?)?;
    saved.save(&file)?;
    let f32_var = make_var(&read_values(&bf16_var)?, DType::F32, device)?;
    let mut loaded = build_adamw(make_config(), &[("w", &f32_var)])?;
    loaded.load(&file)?;
    assert_state(&loaded, "w", ONE_STEP_STATE);
    Ok(())
}

fn save_model_rejects_integer_variables(device: &Device) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    let (counter, var) = (Var::new(&[7u32], device)?, make_ones(1, device)?);
    let optimizer = build_adamw(make_config(), &[("count", &counter), ("w", &var)])?;
    let result = optimizer.save_model(&file, &Metadata::new());
    assert_error(result, "`count`: `save_model` cannot save an integer dtype");
    Ok(optimizer.save(&file)?)
}
