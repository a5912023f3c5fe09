//! The tests' prelude. It creates and reads tensors only by memory copies, without candle's kernels.

use std::fmt::Display;

use anyhow::Context;
pub use anyhow::Result;
pub use candle_core::{DType, Device, Tensor, Var, backprop::GradStore};
pub use candle_nn::{Optimizer, ParamsAdamW, VarMap};
use fused_adam_candle::Builder;
pub use fused_adam_candle::{AdamW, Config};

/// With this config, one step from [`INITIAL_STATE`] with a gradient of 0.5 gives [`ONE_STEP_STATE`].
pub fn make_config() -> Config {
    Config::adamw(0.1).weight_decay(0.0)
}

pub fn make_builder<'a>() -> Builder<'a> {
    AdamW::builder(make_config())
}

/// A variable's master weights, `exp_avg` and `exp_avg_sq`.
pub type State = [Vec<f32>; 3];

/// An element's weight, `exp_avg` and `exp_avg_sq`.
pub const INITIAL_STATE: [f32; 3] = [1.0, 0.0, 0.0];
pub const ONE_STEP_STATE: [f32; 3] = [0.9, 0.05, 0.00025];

pub fn make_tensor(values: &[f32], dtype: DType, device: &Device) -> Result<Tensor> {
    Ok(Tensor::new(values, &Device::Cpu)?.to_dtype(dtype)?.to_device(device)?)
}

pub fn make_var(values: &[f32], dtype: DType, device: &Device) -> Result<Var> {
    Ok(Var::from_tensor(&make_tensor(values, dtype, device)?)?)
}

pub fn make_full(value: f32, len: usize, device: &Device) -> Result<Tensor> {
    make_tensor(&vec![value; len], DType::F32, device)
}

pub fn make_ones(len: usize, device: &Device) -> Result<Var> {
    make_var(&vec![1.0; len], DType::F32, device)
}

/// Returns an f32 variable of ones for each of `lengths`.
pub fn make_vars<const N: usize>(lengths: [usize; N], device: &Device) -> [Var; N] {
    lengths.map(|len| make_ones(len, device).unwrap())
}

/// Returns `len` values that are uniform in [-1, 1).
pub fn sample_uniform(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Vec::from_fn(len, |_| 2.0 * rng.f32() - 1.0)
}

pub fn read_values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?)
}

pub fn make_grads<'a>(pairs: impl IntoIterator<Item = (&'a Var, Tensor)>) -> GradStore {
    let mut grads = GradStore::default();
    for (var, grad) in pairs {
        grads.insert(var, grad);
    }
    grads
}

/// Returns a gradient filled with `value` for each of the one-dimensional `vars`.
pub fn fill_grads<'a>(value: f32, vars: impl IntoIterator<Item = &'a Var>) -> Result<GradStore> {
    let with_grad = |var: &'a Var| Ok((var, make_full(value, var.elem_count(), var.device())?));
    Ok(make_grads(vars.into_iter().map(with_grad).collect::<Result<Vec<_>>>()?))
}

pub fn build_adamw(config: Config, vars: &[(&str, &Var)]) -> Result<AdamW> {
    Ok(AdamW::builder(config).build_named(clone_vars(vars))?)
}

/// Returns a variable of `len` ones, and an optimizer that trains it under the name `w`.
pub fn make_fixture(config: Config, len: usize, device: &Device) -> Result<(Var, AdamW)> {
    let var = make_ones(len, device)?;
    Ok((var.clone(), build_adamw(config, &[("w", &var)])?))
}

pub fn clone_vars(vars: &[(&str, &Var)]) -> Vec<(String, Var)> {
    vars.iter().map(|&(name, var)| (name.into(), var.clone())).collect()
}

pub fn read_state(optimizer: &AdamW, name: &str) -> Result<State> {
    let (adam, weights) = (optimizer.adam(), optimizer.master_weights(name)?);
    let param = adam.param(name).with_context(|| format!("no tensor is named {name}"))?;
    Ok([read_values(&weights)?, adam.exp_avg(param)?, adam.exp_avg_sq(param)?])
}

pub fn to_bits(state: State) -> [Vec<u32>; 3] {
    state.map(|field| field.into_iter().map(f32::to_bits).collect())
}

/// Asserts equality within a relative tolerance of 1e-6.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32]) {
    let is_close = |(x, reference): (&f32, &f32)| (x - reference).abs() <= 1e-6 * reference.abs();
    let all_close = actual.len() == expected.len() && actual.iter().zip(expected).all(is_close);
    assert!(all_close, "expected {expected:?}, got {actual:?}");
}

/// Asserts that every element of the variable `name` has the `expected` weight and moments.
#[track_caller]
pub fn assert_state(optimizer: &AdamW, name: &str, expected: [f32; 3]) {
    for (field, expected) in read_state(optimizer, name).unwrap().iter().zip(expected) {
        assert_close(field, &vec![expected; field.len().max(1)]);
    }
}

/// Asserts that `result` is an error whose message contains `expected`.
#[track_caller]
pub fn assert_error<T>(result: Result<T, impl Display>, expected: &str) {
    let Err(error) = result else { panic!("expected an error containing {expected:?}, got `Ok`") };
    assert!(error.to_string().contains(expected), "expected {expected:?} in \"{error}\"");
}
