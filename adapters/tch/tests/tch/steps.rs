//! Steps, options, and synchronization with the store.

use std::collections::BTreeMap;

use fused_adam_tch::{Controls, LossScaler, Rules, fused_adam::Buffer};
use tch::nn::{self, OptimizerConfig};

use crate::support::*;

crate::tests![
    matches_tch_adamw,
    updates_in_place_and_preserves_gradients,
    large_step_updates_every_element,
    set_lr_preserves_ratios_from_rules,
    tracks_added_and_frozen_variables,
    does_not_add_removed_variable_again,
    replaced_variable_gets_zeroed_state,
    updates_tied_weights_once,
    bf16_model_accumulates_and_updates_in_f32,
    scales_loss_and_skips_overflow,
    forwards_controls,
    reads_gradient_of_16_bit_copy,
    step_invalidates_graph_that_saved_weights,
];

/// docs/tch.md states this tolerance.
fn matches_tch_adamw(device: Device) -> Result<()> {
    for (amsgrad, max_norm) in [(false, None), (true, None), (false, Some(0.1))] {
        let [reference, fused] = [(); 2].map(|()| Model::new(device, Kind::Float, 1));
        let initial = read_store(&fused.store);
        let mut baseline =
            nn::adamw(0.9, 0.95, 0.1).amsgrad(amsgrad).build(&reference.store, 1e-3)?;
        let mut config = Config::adamw(1e-3).betas((0.9, 0.95)).weight_decay(0.1).amsgrad(amsgrad);
        config.max_grad_norm = max_norm;
        let mut optimizer = AdamW::new(&fused.store, config)?;
        for batch in 0..100 {
            let loss = reference.loss(batch);
            match max_norm {
                Some(max_norm) => baseline.backward_step_clip_norm(&loss, max_norm),
                None => baseline.backward_step(&loss),
            }
            optimizer.backward_step(&fused.loss(batch))?;
        }
        let max_diff = |other: BTreeMap<_, Vec<f32>>| {
            let mut weights = read_store(&fused.store);
            weights.remove("passes");
            let pairs = weights.iter().flat_map(|(name, values)| values.iter().zip(&other[name]));
            pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
        };
        let (change, error) = (max_diff(initial), max_diff(read_store(&reference.store)));
        assert!(change > 1e-2 && error <= 1e-5, "change {change}, difference from tch {error}");
    }
    Ok(())
}

fn updates_in_place_and_preserves_gradients(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let [scalar, empty, matrix] =
        [&[][..], &[0, 3], &[2, 3]].map(|shape| store.root().ones("w", shape));
    let address = matrix.data_ptr();
    let mut optimizer = AdamW::new(&store, make_config().max_grad_norm(1.0))?;
    let report = optimizer.backward_step(&make_linear_loss(&[&scalar, &empty, &matrix], 2.0))?;
    assert!((report.grad_norm()?.unwrap() - 28f64.sqrt()).abs() < 1e-6);
    assert_close(&scalar, 0.9);
    assert_close(&matrix, 0.9);
    assert_close(&matrix.grad(), 2.0);
    assert_eq!(matrix.data_ptr(), address);
    optimizer.zero_grad()?;
    assert!(!matrix.grad().defined());
    Ok(())
}

/// The tensor is large enough for the CPU step to use libtorch's thread pool.
fn large_step_updates_every_element(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let weight = store.root().ones("w", &[1 << 20]);
    AdamW::new(&store, make_config())?.backward_step(&make_linear_loss(&[&weight], 1.0))?;
    assert_close(&weight.min(), 0.9);
    assert_close(&weight.max(), 0.9);
    Ok(())
}

fn set_lr_preserves_ratios_from_rules(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let (weight, bias) = (store.root().ones("w", &[2, 2]), store.root().ones("b", &[2]));
    let rules = Rules::new().when(|tensor| tensor.rank() < 2, |group| group.lr(0.01));
    let mut optimizer = AdamW::with_rules(&store, make_config().ema(Some(0.5)), rules)?;
    optimizer.set_lr(0.2)?;
    optimizer.backward_step(&make_linear_loss(&[&weight, &bias], 1.0))?;
    assert_close(&weight, 0.8);
    assert_close(&bias, 0.98);
    assert_close(&optimizer.ema("w")?, 0.9);
    Ok(())
}

fn tracks_added_and_frozen_variables(device: Device) -> Result<()> {
    let mut store = VarStore::new(device);
    let mut optimizer = AdamW::new(&store, make_config())?;
    let body = store.root().ones("body", &[2]);
    make_linear_loss(&[&body], 1.0).backward();
    store.freeze();
    let (head, _unused) = (store.root().ones("head", &[2]), store.root().ones("unused", &[2]));
    let _buffer = store.root().ones_no_train("buffer", &[2]);
    make_linear_loss(&[&head], 1.0).backward();
    assert_eq!(optimizer.step()?.missing(), ["unused"]);
    assert_close(&body, 1.0);

    store.unfreeze();
    optimizer.backward_step(&make_linear_loss(&[&body, &head], 1.0))?;
    assert_close(&body, 0.9);
    assert_close(&head, 0.8);
    Ok(())
}

fn does_not_add_removed_variable_again(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let old = store.root().ones("old", &[2]);
    let mut optimizer = AdamW::new(&store, make_config())?;
    let params = optimizer.adam().select(|_| true);
    optimizer.adam_mut().remove(params)?;
    let new = store.root().ones("new", &[2]);
    optimizer.backward_step(&make_linear_loss(&[&old, &new], 1.0))?;
    assert_close(&old, 1.0);
    assert_close(&new, 0.9);
    Ok(())
}

fn replaced_variable_gets_zeroed_state(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let old = store.root().ones("head", &[2]);
    let mut optimizer = AdamW::new(&store, make_config())?;
    optimizer.backward_step(&make_linear_loss(&[&old], -1.0))?;
    drop(store.variables_.lock().unwrap().named_variables.remove("head"));
    let new = store.root().ones("head", &[3]);
    optimizer.backward_step(&make_linear_loss(&[&old, &new], 1.0))?;
    assert_close(&old, 1.1);
    assert_close(&new, 0.9);
    Ok(())
}

fn updates_tied_weights_once(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let embedding = store.root().ones("embedding", &[2]);
    let head = store.root().add("head", embedding.shallow_clone(), true);
    let mut optimizer = AdamW::new(&store, make_config().max_grad_norm(100.0))?;
    let report = optimizer.backward_step(&make_linear_loss(&[&embedding, &head], 1.0))?;
    assert!((report.grad_norm()?.unwrap() - 8f64.sqrt()).abs() < 1e-6);
    assert_close(&optimizer.master_weights("head")?, 0.9);
    Ok(())
}

fn bf16_model_accumulates_and_updates_in_f32(device: Device) -> Result<()> {
    let mut store = VarStore::new(device);
    let weight = store.root().ones("w", &[1]);
    store.bfloat16();
    let mut optimizer = AdamW::new(&store, make_config().lr(1e-4).max_grad_norm(10.0))?;
    optimizer.set_master_weights("w", &Tensor::from_slice(&[0.9995]))?;
    for _ in 0..512 {
        optimizer.backward_accumulate(&make_linear_loss(&[&weight], 3.0), 1.0 / 512.0)?;
    }
    assert!(!weight.grad().defined());
    assert_eq!(optimizer.step_accumulated()?.grad_norm()?, Some(3.0));
    assert_close(&optimizer.master_weights("w")?, 0.9994);
    assert_eq!(read_values(&weight), [1.0]);
    Ok(())
}

fn scales_loss_and_skips_overflow(device: Device) -> Result<()> {
    let mut store = VarStore::new(device);
    let weight = store.root().ones("w", &[1]);
    store.half();
    let mut optimizer = AdamW::new(&store, make_config().loss_scale(LossScaler::default()))?;
    for overflows in [true, true, false] {
        assert_eq!(
            optimizer.backward_step(&make_linear_loss(&[&weight], 2.0))?.skipped()?,
            overflows
        );
    }
    assert_eq!(optimizer.adam().report().grad_norm()?, Some(2.0));
    assert_close(&optimizer.master_weights("w")?, 0.9);
    Ok(())
}

fn forwards_controls(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let weight = store.root().ones("w", &[2]);
    let mut optimizer = AdamW::new(&store, make_config())?;
    let lr = Buffer::from_slice(optimizer.adam().device(), &[0.5])?;
    make_linear_loss(&[&weight], 1.0).backward();
    optimizer.step_with(Controls::new().lr(optimizer.adam().default_group(), &lr))?;
    assert_close(&weight, 0.5);
    Ok(())
}

fn reads_gradient_of_16_bit_copy(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let weight = store.root().ones("w", &[2]);
    let copy = weight.detach().to_kind(Kind::BFloat16).set_requires_grad(true);
    let mut optimizer = AdamW::new(&store, make_config().lr(0.25))?;
    optimizer.set_copy("w", &copy)?;
    for expected in [0.75, 0.5] {
        optimizer.backward_step(&make_linear_loss(&[&copy], 1.0))?;
        assert_close(&weight, expected);
        assert_close(&copy, expected);
    }
    optimizer.set_master_weights("w", &Tensor::from_slice(&[2f32, 2.0]))?;
    assert_close(&copy, 2.0);
    let error = optimizer.backward_step(&make_linear_loss(&[&weight, &copy], 1.0)).unwrap_err();
    let problem = "both the weight and its copy have a gradient; use only one in the forward pass";
    assert_eq!(error.to_string(), format!("variable `w`: {problem}"));
    Ok(())
}

fn step_invalidates_graph_that_saved_weights(device: Device) -> Result<()> {
    let store = VarStore::new(device);
    let weight = store.root().ones("w", &[2]);
    let stale_loss = weight.square().sum(Kind::Float);
    AdamW::new(&store, make_config())?.backward_step(&make_linear_loss(&[&weight], 1.0))?;
    let error = stale_loss.f_backward().unwrap_err().to_string();
    assert!(error.contains("modified by an inplace operation"), "{error}");
    Ok(())
}
