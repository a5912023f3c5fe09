//! The numerical accuracy of 16-bit weights and of bf16 and int8 moments.

use crate::prelude::*;

crate::tests![
    small_updates_accumulate_in_bf16,
    small_weight_decay_accumulates_in_bf16,
    remainder_is_bitwise_identical_to_f32,
    low_precision_second_moments_decay,
    externally_modified_weights_are_used,
    stochastic_rounding_is_unbiased,
    random_bits_depend_on_name_and_seed,
    int8_is_stable_with_wide_range_in_block,
    int8_tracks_tiny_gradients,
    low_precision_amsgrad_is_monotonic,
];

const LEN: usize = 65_536;
const HALF_DTYPES: [DType; 2] = [F16, Bf16];

fn assert_bf16_reaches(backend: &Backend, config: Config, grad: f32, expected: f32) {
    for master_weights in [true, false] {
        let config = config.master_weights(master_weights);
        let mut model = Model::from_values(backend, config, Bf16, &[1.0; LEN]);
        model.run_steps(1000, &vec![grad; LEN]);
        let weights = model.weights[0].to_vec();
        match master_weights {
            true => assert_all_near(&weights, expected, 1.0 / 256.0),
            false => assert_all_near(&[mean(&weights)], expected, 5e-4),
        }
    }
}

fn small_updates_accumulate_in_bf16(backend: &Backend) {
    assert_bf16_reaches(backend, backend.config().lr(1e-4), 1.0, 0.9);
}

fn small_weight_decay_accumulates_in_bf16(backend: &Backend) {
    assert_bf16_reaches(backend, backend.config().lr(1e-3).weight_decay(0.1), 0.0, 0.9048);
}

fn remainder_is_bitwise_identical_to_f32(backend: &Backend) {
    for dtype in HALF_DTYPES {
        let mut rng = Rng(6);
        // f16 plus a remainder is exact for magnitudes of at least 2^-16, which these weights keep.
        let initial: Vec<_> =
            rng.uniform_vec(3000, 0.5).iter().map(|x| x + 0.1f32.copysign(*x)).collect();
        let config = backend.config().lr(1e-3).weight_decay(0.1);
        let mut model = Model::from_values(backend, config, dtype, &initial);
        model.add(F32, &model.weights[0].to_vec());
        for _ in 0..50 {
            let grad = rng.uniform_vec(3000, 1.0);
            model.step(&[&grad, &grad]);
        }
        let (half, full) = (model.state(0), model.state(1));
        assert_eq!((&half.p, &half.m, &half.v), (&full.p, &full.m, &full.v));
        let ulp = if dtype == F16 { 1.0 / 1024.0 } else { 1.0 / 128.0 };
        assert!(half.weight.iter().zip(&full.p).all(|(h, p)| (h - p).abs() <= p.abs() * ulp / 2.0));
    }
}

fn low_precision_second_moments_decay(backend: &Backend) {
    for (moments, tolerance) in [(Moments::Bf16, 0.002), (Moments::Int8, 0.004)] {
        let config = backend.config().moments(moments).betas((0.0, 0.0));
        let mut model = Model::ones(backend, config, &[LEN]);
        model.step(&[&[1.0; LEN]]);
        assert_all_near(&model.state(0).v, 1.0, 0.0);
        model.set_default_group(|g| g.betas((0.9, 0.999)));
        model.run_steps(1000, &vec![0.0; LEN]);
        assert_all_near(&[mean(&model.state(0).v)], 0.368, tolerance);
    }
}

fn externally_modified_weights_are_used(backend: &Backend) {
    for (dtype, value) in product(HALF_DTYPES, [5.0, 1.0, 0.0, -0.0]) {
        let (mut rng, config) = (Rng(7), backend.config());
        let mut model = Model::from_values(backend, config, dtype, &rng.uniform_vec(3000, 2.0));
        let grad: Vec<_> = rng.uniform_vec(3000, 0.4).iter().map(|g| g + 0.5).collect();
        model.run_steps(3, &grad);

        model.weights[0] = model.upload(dtype, &[value; 3000]);
        model.adam.set_lr(0.0).unwrap();
        assert_eq!(model.step(&[&grad]).rejected().unwrap(), 0);
        assert_all_near(&model.weights[0].to_vec(), value, 0.0);
        model.adam.set_lr(0.1).unwrap();
        model.step(&[&grad]);
        assert_all_near(&model.weights[0].to_vec(), value - 0.1, value.abs() / 128.0 + 1e-3);
    }
}

/// Steps two tensors from `initial` to `initial + ulp / 4`, with stochastic rounding.
fn step_quarter_ulp(backend: &Backend, dtype: DType, initial: f32, ulp: f32, len: usize) -> Model {
    let config = backend.config().lr(f64::from(ulp) / 4.0).eps(0.0).betas((0.0, 0.0));
    let mut model =
        Model::from_values(backend, config.master_weights(false), dtype, &vec![initial; len]);
    model.add(dtype, &vec![initial; len]);
    model.step(&[&vec![-1.0; len][..]; 2]);
    model
}

fn stochastic_rounding_is_unbiased(backend: &Backend) {
    let subnormal = 2f32.powi(-24);
    for (dtype, initial, ulp) in [
        (Bf16, 1.0, 1.0 / 128.0),
        (Bf16, -1.5, 1.0 / 128.0),
        (F16, 1.0, 1.0 / 1024.0),
        (F16, -3.0 * subnormal, subnormal),
    ] {
        let model = step_quarter_ulp(backend, dtype, initial, ulp, 1_000_000);
        let [a, b] = [0, 1].map(|index| {
            let values = model.weights[index].to_vec();
            assert!(values.iter().all(|&x| x == initial || x == initial + ulp));
            values.into_iter().map(|x| f32::from(x != initial)).collect::<Vec<_>>()
        });
        assert_all_near(&[mean(&a), mean(&b)], 0.25, 0.003);
        // Rounding is independent between tensors, and between elements of one tensor.
        let joint_probability =
            |a: &[f32], b: &[f32]| mean(&Vec::from_iter(zip(a, b).map(|(a, b)| a * b)));
        let shifted = [1, 2, 32, 1024].map(|shift| joint_probability(&a, &a[shift..]));
        assert_all_near(&[joint_probability(&a, &b)], 0.0625, 0.003);
        assert_all_near(&shifted, 0.0625, 0.003);
    }
}

fn random_bits_depend_on_name_and_seed(backend: &Backend) {
    let step_once = |seed, names: [&str; 2]| {
        let config = backend.config().master_weights(false).moments(Moments::Bf16).seed(seed);
        let mut model = Model::new(backend, config);
        for name in names {
            model.add_to(model.adam.default_group(), name, Bf16, &[1.0; 500]);
        }
        model.step(&[&[0.3; 500][..]; 2]);
        model.bits()
    };
    let (first, swapped) = (step_once(0, ["a", "b"]), step_once(0, ["b", "a"]));
    assert!(first[0] == swapped[1] && first[1] == swapped[0]);
    assert!(first[0] != first[1] && first[0] != step_once(1, ["a", "b"])[0]);
}

fn int8_is_stable_with_wide_range_in_block(backend: &Backend) {
    const LR: f32 = 1e-3;
    const PROBE_INDEX: usize = 31;
    let mut magnitudes: Vec<_> = (0..32).map(|i| 3e-8f32.powf((i - 1) as f32 / 29.0)).collect();
    (magnitudes[0], magnitudes[PROBE_INDEX]) = (0.0, 1e-4);
    let mut rng = Rng(8);
    // Three int8 tensors get constant gradients, noisy ones, and constant ones after a spike. The
    // fourth is the f32 reference for the first.
    let config = backend.config().lr(LR.into()).eps(1e-15);
    let mut model = Model::new(backend, config.moments(Moments::Int8));
    (0..3).for_each(|_| model.add(F32, &[0.0; 32]));
    let f32_group = model.adam.add_group(|group| group.moments(Moments::F32)).unwrap();
    model.add_to(f32_group, "exact", F32, &[0.0; 32]);

    let mut before = vec![0.0; 4 * 32];
    for step in 0..3000 {
        let noisy: Vec<_> = magnitudes.iter().map(|g| g * 2.0 * rng.uniform()).collect();
        let mut spiked = magnitudes.clone();
        if step == 0 {
            spiked[1] = 1000.0;
        }
        model.step(&[&magnitudes, &noisy, &spiked, &magnitudes]);
        let after: Vec<_> = model.weights.iter().flat_map(|weight| weight.to_vec()).collect();
        let updates: Vec<_> = before.iter().zip(&after).map(|(a, b)| a - b).collect();
        assert_all_near(&updates, 0.0, 2.0 * LR);
        before = after;
    }
    assert_eq!([before[0], before[32], before[64]], [0.0; 3]);
    assert_all_near(&[before[PROBE_INDEX] / before[96 + PROBE_INDEX]], 1.0, 0.3);
}

fn int8_tracks_tiny_gradients(backend: &Backend) {
    let [int8_mean, f32_mean] = [Moments::Int8, Moments::F32].map(|moments| {
        let config = backend.config().lr(1e-3).eps(1e-15).moments(moments);
        let mut model = Model::from_values(backend, config, F32, &[0.0; 4096]);
        let mut rng = Rng(9);
        for _ in 0..200 {
            let grad: Vec<_> = rng.uniform_vec(4096, 3e-13).iter().map(|g| g + 1e-12).collect();
            model.step(&[&grad]);
        }
        mean(&model.weights[0].to_vec())
    });
    assert!(f32_mean < -0.15);
    assert_all_near(&[int8_mean / f32_mean], 1.0, 0.02);
}

fn low_precision_amsgrad_is_monotonic(backend: &Backend) {
    for moments in [Moments::Bf16, Moments::Int8] {
        let config = backend.config().betas((0.9, 0.9)).amsgrad(true).moments(moments);
        let (mut model, mut rng) = (Model::ones(backend, config, &[500]), Rng(10));
        let mut before = model.state(0);
        for step in 0..30 {
            model.step(&[&rng.uniform_vec(500, if step < 15 { 1.0 } else { 0.01 })]);
            let after = model.state(0);
            assert!((0..500).all(|i| after.v_max[i] >= before.v_max[i].max(after.v[i])));
            before = after;
        }
        assert!(mean(&before.v_max) > 3.0 * mean(&before.v));
    }
}
