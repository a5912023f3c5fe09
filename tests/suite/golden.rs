//! Every backend's results are bitwise identical to the golden vectors in tests/golden.txt.
//!
//! After an intentional change to the arithmetic, regenerate the file with the scalar backend:
//! `FUSED_ADAM_BLESS=1 cargo test --test suite scalar::golden`.

use crate::prelude::*;

crate::tests![matches_golden_vectors];

const GOLDEN_VECTORS: &str = include_str!("../golden.txt");

/// A full tile for the fast path plus a tail, and a tensor shorter than one block.
const LENGTHS: [usize; 2] = [2048 + 301, 19];

fn create_configs(base: Config) -> [(&'static str, Config); 4] {
    let scaler = LossScaler { init_scale: 8.0, growth_interval: 2, ..LossScaler::default() };
    let clipped = base.max_grad_norm(0.7);
    let adam = base.decoupled_weight_decay(false).weight_decay(0.03);
    [
        ("adamw", base.lr(3e-3).weight_decay(0.1)),
        ("adam-amsgrad", adam.amsgrad(true).betas((0.8, 0.5)).seed(7)),
        ("clipped-maximize", clipped.maximize(true).bias_correction(false).eps(0.0)),
        ("scaled", base.lr(1e-4).loss_scale(scaler)),
    ]
}

/// Returns the last norm, the first element's p, m and v, and a hash of every step's results.
fn run_case(backend: &Backend, config: Config, dtype: DType) -> String {
    let mut rng = Rng(1);
    let mut model = Model::new(backend, config);
    LENGTHS.iter().for_each(|&len| model.add(dtype, &rng.edge_case_vec(len, false)));
    // With clipping or loss scaling, one non-finite gradient would skip the entire step.
    let finite = config.max_grad_norm.is_some() || config.loss_scale.is_some();

    let (mut hash_input, mut norm_bits) = (Vec::new(), 0);
    for grad_dtype in [dtype, dtype].into_iter().chain(DTYPES) {
        let grads = LENGTHS.map(|len| model.upload(grad_dtype, &rng.edge_case_vec(len, finite)));
        let report = model.try_step(Controls::new(), &grads.each_ref().map(Some)).unwrap();
        norm_bits = report.grad_norm().unwrap().unwrap_or(0.0).to_bits();
        let rejected_count = report.rejected().unwrap() as u32;
        hash_input.extend([norm_bits as u32, (norm_bits >> 32) as u32, rejected_count]);
        hash_input.extend(model.bits().concat());
    }
    let state = model.state(0);
    let [p, m, v] = [state.p[0], state.m[0], state.v[0]].map(f32::to_bits);
    let hash = xxhash_rust::xxh3::xxh3_64(bytemuck::cast_slice(&hash_input));
    format!("{norm_bits:016x} {p:08x} {m:08x} {v:08x} {hash:016x}")
}

fn matches_golden_vectors(backend: &Backend) {
    let mut lines = vec!["# options weights master_weights moments: norm p m v hash".to_owned()];
    for (name, config) in create_configs(backend.config()) {
        for ((dtype, master_weights), moments) in product(WEIGHT_FORMATS, MOMENT_FORMATS) {
            let config = config.master_weights(master_weights).moments(moments);
            let bits = run_case(backend, config, dtype);
            lines.push(format!("{name} {dtype} {master_weights} {moments}: {bits}"));
        }
    }
    if env::var_os("FUSED_ADAM_BLESS").is_some() {
        assert!(backend.device.to_string().contains(&Simd::Scalar.to_string()));
        fs::write("tests/golden.txt", lines.join("\n") + "\n").unwrap();
        panic!("wrote tests/golden.txt; run again without FUSED_ADAM_BLESS");
    }
    assert_eq!(lines.len(), GOLDEN_VECTORS.lines().count());
    for (actual, expected) in lines.iter().zip(GOLDEN_VECTORS.lines()) {
        assert_eq!(actual, expected);
    }
}
