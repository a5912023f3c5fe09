//! The tests' prelude: a small model, and losses with exactly known gradients.

use std::collections::BTreeMap;

pub use anyhow::Result;
pub use fused_adam_tch::{AdamW, Config};
use tch::nn;
pub use tch::{Device, Kind, Tensor, nn::VarStore};

/// With this config, one step from a weight of 1 with any positive gradient gives 0.9.
pub fn make_config() -> Config {
    Config::adamw(0.1).weight_decay(0.0)
}

pub fn read_values(tensor: &Tensor) -> Vec<f32> {
    let tensor = tensor.detach().to(Device::Cpu).to_kind(Kind::Float);
    tensor.reshape(-1).try_into().unwrap()
}

pub fn read_store(store: &VarStore) -> BTreeMap<String, Vec<f32>> {
    store.variables().into_iter().map(|(name, tensor)| (name, read_values(&tensor))).collect()
}

#[track_caller]
pub fn assert_close(tensor: &Tensor, expected: f32) {
    let values = read_values(tensor);
    let all_close = values.iter().all(|value| (value - expected).abs() <= 1e-6);
    assert!(all_close && !values.is_empty(), "expected {expected}, got {values:?}");
}

/// Returns a loss whose gradient is `slope` for every element of `tensors`.
pub fn make_linear_loss(tensors: &[&Tensor], slope: f64) -> Tensor {
    tensors.iter().map(|tensor| tensor.sum(Kind::Float) * slope).sum()
}

/// Two linear layers, and a buffer that counts forward passes. `seed` determines the weights.
pub struct Model {
    pub store: VarStore,
    layers: [nn::Linear; 2],
    pass_count: Tensor,
}

impl Model {
    pub fn new(device: Device, kind: Kind, seed: i64) -> Self {
        tch::manual_seed(seed);
        let mut store = VarStore::new(device);
        let root = store.root();
        let layers = [("body", 7, 33), ("head", 33, 3)]
            .map(|(name, n_in, n_out)| nn::linear(&root / name, n_in, n_out, Default::default()));
        let pass_count = root.zeros_no_train("passes", &[]);
        store.set_kind(kind);
        Self { store, layers, pass_count }
    }

    pub fn loss(&self, batch: u64) -> Tensor {
        let input: Vec<_> = (0..35).map(|index| ((35 * batch + index) as f32).sin()).collect();
        let input = Tensor::from_slice(&input).view([5, 7]).to_kind(self.store.kind());
        let input = input.to(self.store.device());
        let _ = self.pass_count.shallow_clone().g_add_scalar_(1);
        let output = input.apply(&self.layers[0]).tanh().apply(&self.layers[1]);
        (output - input.narrow(1, 0, 3)).square().mean(Kind::Float)
    }
}
