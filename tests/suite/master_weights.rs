//! Setting master weights.

use crate::prelude::*;

crate::tests![
    pretrained_weights_keep_f32_precision,
    moments_are_preserved,
    values_are_rounded_without_remainder,
    invalid_values_leave_weights_unchanged,
];

fn pretrained_weights_keep_f32_precision(backend: &Backend) {
    let (rng, config) = (&mut Rng(1), backend.config().lr(1e-5));
    let values: Vec<_> = rng.uniform_vec(300, 1.0).iter().map(|x| x + 2.0).collect();
    let grad = rng.uniform_vec(300, 1.0);
    let mut reference = Model::from_values(backend, config, F32, &values);
    reference.run_steps(20, &grad);
    for dtype in DTYPES {
        let mut model = Model::from_values(backend, config, dtype, &[0.0; 300]);
        model.set_master(0, &values).unwrap();
        assert_eq!((model.state(0).p, model.state(0).step_count), (values.clone(), 0));
        model.run_steps(20, &grad);
        assert_eq!(model.state(0).p, reference.state(0).p, "{dtype}");
    }
}

fn moments_are_preserved(backend: &Backend) {
    let mut model = Model::from_values(backend, backend.config(), Bf16, &[1.0; 40]);
    model.step(&[&[0.5; 40]]);
    model.set_master(0, &[0.999; 40]).unwrap();
    model.state(0).assert_near(0.999, 0.05, 0.00025);
    assert_eq!(model.state(0).weight, [1.0; 40]);
}

fn values_are_rounded_without_remainder(backend: &Backend) {
    let mut model =
        Model::from_values(backend, backend.config().master_weights(false), Bf16, &[0.0]);
    model.set_master(0, &[0.3]).unwrap();
    assert_eq!(model.state(0).p, [bf16::from_f32(0.3).to_f32()]);
}

fn invalid_values_leave_weights_unchanged(backend: &Backend) {
    let mut model = Model::from_values(backend, backend.config(), F16, &[1.0, 1.0]);
    let too_large = model.set_master(0, &[0.5, 7e4]).unwrap_err();
    assert!(matches!(too_large, Error::InvalidOption { .. }), "{too_large}");
    let too_short = model.set_master(0, &[0.5]);
    assert_error_eq(too_short, "tensor `t0`: the master weight has 1 elements, not 2");
    assert_eq!(model.state(0).p, [1.0, 1.0]);
}
