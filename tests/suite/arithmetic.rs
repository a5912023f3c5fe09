//! Results of the Adam update that can be computed by hand.

use crate::prelude::*;

crate::tests![
    first_step_matches_closed_form,
    coupled_and_decoupled_weight_decay,
    eps_is_added_after_bias_correction,
    step_count_is_per_tensor,
    options_are_per_group,
    options_change_between_steps,
    coefficients_are_computed_in_f64,
    zero_lr_or_gradient_preserves_weights,
    update_is_bounded_with_tiny_eps,
    invalid_options_are_rejected_by_name,
    exp_avg_decays_to_exact_zero,
    non_finite_gradient_affects_only_its_element,
    update_that_overflows_dtype_is_rejected,
];

fn step_once(backend: &Backend, config: Config, grad: f32) -> TensorState {
    let mut model = Model::ones(backend, config, &[1]);
    model.step(&[&[grad]]);
    model.state(0)
}

fn first_step_matches_closed_form(backend: &Backend) {
    let base = backend.config();
    step_once(backend, base, 0.5).assert_first_step();
    step_once(backend, base.maximize(true), 0.5).assert_near(1.1, -0.05, 0.00025);
    let uncorrected = 1.0 - 0.1 * 0.05 / 0.00025f32.sqrt();
    step_once(backend, base.bias_correction(false), 0.5).assert_near(uncorrected, 0.05, 0.00025);
}

fn coupled_and_decoupled_weight_decay(backend: &Backend) {
    let config = backend.config().weight_decay(0.1);
    step_once(backend, config, 0.5).assert_near(0.89, 0.05, 0.00025);
    step_once(backend, config.decoupled_weight_decay(false), 0.5).assert_near(0.9, 0.06, 0.00036);
}

fn eps_is_added_after_bias_correction(backend: &Backend) {
    step_once(backend, backend.config(), 1e-8).assert_near(0.95, 1e-9, 1e-19);
}

fn step_count_is_per_tensor(backend: &Backend) {
    for (decay, expected) in [(0.0, 0.9), (0.1, 0.89)] {
        let mut model = Model::ones(backend, backend.config().weight_decay(decay), &[1, 1]);
        model.run_steps(2, &[0.5]);
        model.state(1).assert_near(1.0, 0.0, 0.0);
        model.step(&[&[0.5], &[0.5]]);
        model.state(1).assert_near(expected, 0.05, 0.00025);
        assert_eq!([model.state(0).step_count, model.state(1).step_count], [3, 1]);
    }
}

fn options_are_per_group(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().weight_decay(0.1), &[1]);
    let second = model.adam.add_group(|group| group.lr(0.01).weight_decay(0.0)).unwrap();
    model.add_to(second, "second", F32, &[1.0]);
    model.step(&[&[0.5], &[0.5]]);
    model.state(0).assert_near(0.89, 0.05, 0.00025);
    model.state(1).assert_near(0.99, 0.05, 0.00025);
}

fn options_change_between_steps(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1]);
    model.step(&[&[0.5]]);
    model.adam.set_lr(0.01).unwrap();
    model.step(&[&[0.5]]);
    model.state(0).assert_near(0.89, 0.095, 0.00049975);

    // With both betas 0, the update is lr * g / (the maximum g since AMSGrad was enabled).
    model.set_default_group(|group| group.betas((0.0, 0.0)).amsgrad(true));
    model.step(&[&[2.0]]);
    model.step(&[&[1.0]]);
    model.state(0).assert_near(0.875, 1.0, 1.0);
    assert_eq!(model.state(0).v_max, [4.0]);
    model.set_default_group(|group| group.amsgrad(false).maximize(true));
    model.step(&[&[1.0]]);
    model.state(0).assert_near(0.885, -1.0, 1.0);
}

/// `1 - beta2` in f32 would give 0.00099999.
fn coefficients_are_computed_in_f64(backend: &Backend) {
    assert_eq!(step_once(backend, backend.config(), 1.0).v, [0.001]);
}

fn zero_lr_or_gradient_preserves_weights(backend: &Backend) {
    let mut rng = Rng(4);
    for ((dtype, master_weights), moments) in product(WEIGHT_FORMATS, MOMENT_FORMATS) {
        let config = backend.config().master_weights(master_weights).moments(moments);
        let (weights, grad) = (rng.edge_case_vec(700, true), rng.uniform_vec(700, 1.0));
        for (config, grad) in [(config.lr(0.0).weight_decay(0.1), grad), (config, vec![0.0; 700])] {
            let mut model = Model::from_values(backend, config, dtype, &weights);
            let before = model.weights[0].to_vec();
            model.run_steps(3, &grad);
            assert_eq!(model.state(0).weight, before);
            assert_eq!(model.state(0).p, before);
        }
    }
}

fn update_is_bounded_with_tiny_eps(backend: &Backend) {
    let grad: Vec<_> = (0..=250).map(|i| 10f32.powf(-0.1 * i as f32)).collect();
    for eps in [0.0, 1e-30] {
        let zeros = vec![0.0; grad.len()];
        let mut model = Model::from_values(backend, backend.config().eps(eps), F32, &zeros);
        let mut before = zeros;
        for _ in 0..200 {
            assert_eq!(model.step(&[&grad]).rejected().unwrap(), 0);
            let after = model.weights[0].to_vec();
            let updates: Vec<_> = before.iter().zip(&after).map(|(a, b)| a - b).collect();
            assert_all_near(&updates, 0.0505, 0.0505);
            before = after;
        }
    }
}

fn invalid_options_are_rejected_by_name(backend: &Backend) {
    let (base, nan, scaler) = (backend.config(), f64::NAN, LossScaler::default());
    let mut invalid_configs = vec![
        ("betas", base.betas((1.0, 0.9))),
        ("betas", base.betas((0.9, 1.0))),
        ("max_grad_norm", base.max_grad_norm(0.0)),
        ("loss_scale", base.loss_scale(0.0)),
        ("loss_scale", base.loss_scale(f64::INFINITY)),
        ("lr", base.lr(f64::INFINITY)),
        ("growth_factor", base.loss_scale(LossScaler { growth_factor: 0.5, ..scaler })),
        ("backoff_factor", base.loss_scale(LossScaler { backoff_factor: 1.0, ..scaler })),
        ("min_scale", base.loss_scale(LossScaler { min_scale: 0.0, ..scaler })),
        ("growth_interval", base.loss_scale(LossScaler { growth_interval: 0, ..scaler })),
    ];
    for invalid in [-0.1, nan] {
        invalid_configs.extend([
            ("lr", base.lr(invalid)),
            ("eps", base.eps(invalid)),
            ("weight_decay", base.weight_decay(invalid)),
            ("betas", base.betas((invalid, 0.9))),
            ("betas", base.betas((0.9, invalid))),
            ("max_grad_norm", base.max_grad_norm(invalid)),
            ("loss_scale", base.loss_scale(invalid)),
        ]);
    }

    let mut model = Model::ones(backend, base, &[1]);
    let (adam, group) = (&mut model.adam, base.group);
    for (option, config) in invalid_configs {
        let names_option =
            |error| matches!(error, Error::InvalidOption { name, .. } if name == option);
        assert!(names_option(Adam::new(&backend.device, config).unwrap_err()));
        if config.max_grad_norm.is_some() {
            assert!(names_option(adam.set_max_grad_norm(config.max_grad_norm).unwrap_err()));
        } else if config.loss_scale.is_some() {
            assert!(names_option(adam.set_loss_scale(config.loss_scale).unwrap_err()));
        } else {
            assert!(names_option(adam.add_group(|_| config.group).unwrap_err()));
            // `set_group` accepts a negative `lr` or `weight_decay`, which a schedule may produce.
            if config.group.lr != -0.1 && config.group.weight_decay != -0.1 {
                let result = adam.set_group(adam.default_group(), |_| config.group);
                assert!(names_option(result.unwrap_err()));
            }
        }
    }
    assert_eq!(adam.set_lr(nan).unwrap_err().to_string(), "lr must be finite, not NaN");
    assert_eq!(adam.group(adam.default_group()).unwrap(), &group);
    model.step(&[&[0.5]]);
    model.state(0).assert_first_step();
}

fn exp_avg_decays_to_exact_zero(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1]);
    model.step(&[&[1e-3]]);
    model.run_steps(2000, &[0.0]);
    assert_eq!(model.state(0).m[0].to_bits(), 0);

    // This thread ran part of each step. Its floating-point mode must be unchanged: subnormals are
    // not flushed, and rounding is to nearest.
    let [min_normal, one] = std::hint::black_box([f32::MIN_POSITIVE, 1.0]);
    assert_eq!(std::hint::black_box(min_normal / 2.0) * 2.0, min_normal);
    assert_eq!((one / 3.0).to_bits(), 0x3eaa_aaab);
}

fn non_finite_gradient_affects_only_its_element(backend: &Backend) {
    for (outlier, moments) in product([f32::NAN, f32::NEG_INFINITY, 1e30], MOMENT_FORMATS) {
        // One index is in a full tile, which takes the fast path, and one is in the tail.
        for index in [5, 2050] {
            let config = backend.config().moments(moments).amsgrad(index > 5);
            let mut model = Model::ones(backend, config, &[2051]);
            let mut grad = vec![0.5; 2051];
            assert_eq!(model.step(&[&grad]).rejected().unwrap(), 0);
            let before = model.state(0);
            grad[index] = outlier;
            let report = model.step(&[&grad]);
            assert_eq!((report.rejected().unwrap(), report.skipped().unwrap()), (1, false));

            let after = model.state(0);
            let get_element = |s: &TensorState| [&s.p, &s.m, &s.v, &s.v_max].map(|x| x[index]);
            assert_eq!(get_element(&after), get_element(&before));
            assert_eq!(after.p.iter().filter(|p| (*p - 0.8).abs() < 0.02).count(), 2050);
            assert_eq!(model.step(&[&vec![0.5; 2051]]).rejected().unwrap(), 0);
        }
    }
}

fn update_that_overflows_dtype_is_rejected(backend: &Backend) {
    for (dtype, master_weights) in WEIGHT_FORMATS {
        let (max_weight, lr) = match dtype {
            F32 => (f32::MAX, 1e36),
            F16 => (65504.0, 100.0),
            Bf16 => (bf16::MAX.to_f32(), 1e36),
        };
        let config = backend.config().lr(lr).master_weights(master_weights);
        let mut model = Model::from_values(backend, config, dtype, &[max_weight]);
        assert_eq!(model.step(&[&[-0.5]]).rejected().unwrap(), 1);
        model.state(0).assert_near(max_weight, 0.0, 0.0);
    }
}
