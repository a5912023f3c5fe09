//! The exponential moving average (EMA) of the weights.

use crate::prelude::*;

crate::tests![
    tracks_master_weights,
    does_not_affect_other_state,
    is_initialized_from_weights_when_enabled,
    ignores_skipped_steps_and_rejected_elements,
    recovers_from_non_finite_weight,
    is_not_initialized_at_zero_lr,
    is_saved_in_checkpoints,
];

fn tracks_master_weights(backend: &Backend) {
    let rng = &mut Rng(1);
    for dtype in DTYPES {
        let config = backend.config().lr(1e-5).ema(Some(0.5));
        let mut model = Model::from_values(backend, config, dtype, &rng.uniform_vec(2500, 1.0));
        let mut expected = model.state(0).p;
        for step in 0..20 {
            let decay = 0.999f64.min(f64::from(1 + step) / f64::from(10 + step));
            model.set_default_group(|g| g.ema(Some(decay)));
            model.step_typed(dtype, &rng.uniform_vec(2500, 1.0));
            for (ema, p) in expected.iter_mut().zip(model.state(0).p) {
                *ema = (p - *ema).mul_add((1.0 - decay) as f32, *ema);
            }
        }
        // An f16 weight plus its remainder cannot represent the smallest master weights exactly.
        let tolerance = if dtype == F16 { 1e-10 } else { 0.0 };
        let errors: Vec<_> = model.state(0).ema.iter().zip(expected).map(|(a, b)| a - b).collect();
        assert_eq!(errors.len(), 2500);
        assert_all_near(&errors, 0.0, tolerance);
    }
}

fn does_not_affect_other_state(backend: &Backend) {
    for moments in MOMENT_FORMATS {
        let [without_ema, mut with_ema] = [None, Some(0.9)].map(|decay| {
            let config = backend.config().moments(moments).ema(decay);
            let mut model = Model::from_values(backend, config, Bf16, &[1.0; 600]);
            model.run_steps(3, &Rng(2).uniform_vec(600, 1.0));
            model.state(0)
        });
        with_ema.ema.clear();
        assert_eq!(without_ema.bits(), with_ema.bits());
    }
}

fn is_initialized_from_weights_when_enabled(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[40]);
    model.step(&[&[0.5; 40]]);
    assert!(model.state(0).ema.is_empty());
    model.set_default_group(|group| group.ema(Some(0.75)));
    assert_eq!(model.state(0).ema, model.state(0).p);
    model.step(&[&[0.5; 40]]);
    assert_all_near(&model.state(0).ema, 0.875, 1e-6);

    model.set_default_group(|group| group.ema(None));
    model.step(&[&[0.5; 40]]);
    assert_all_near(&model.state(0).ema, 0.875, 1e-6);
}

fn ignores_skipped_steps_and_rejected_elements(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().ema(Some(0.5)).max_grad_norm(9.0), &[2]);
    assert!(model.step(&[&[0.5, f32::NAN]]).skipped().unwrap());
    assert_eq!(model.state(0).ema, [1.0, 1.0]);

    model.adam.set_max_grad_norm(None).unwrap();
    for grad in [[0.5, f32::NAN], [f32::NAN, 0.0]] {
        assert_eq!(model.step(&[&grad]).rejected().unwrap(), 1);
        let ema = model.state(0).ema;
        assert_all_near(&[ema[0] - 0.95, ema[1] - 1.0], 0.0, 1e-7);
    }
}

fn recovers_from_non_finite_weight(backend: &Backend) {
    let mut model = Model::from_values(backend, backend.config().ema(Some(0.5)), F32, &[f32::NAN]);
    model.step(&[&[0.5]]);
    model.weights[0] = model.upload(F32, &[1.0]);
    model.step(&[&[0.5]]);
    assert_eq!(model.state(0).ema, model.state(0).p);
}

fn is_not_initialized_at_zero_lr(backend: &Backend) {
    let mut model =
        Model::from_values(backend, backend.config().lr(0.0).ema(Some(0.5)), F32, &[7.0]);
    model.step(&[&[0.5]]);
    model.weights[0] = model.upload(F32, &[1.0]);
    model.adam.set_lr(0.1).unwrap();
    model.step(&[&[0.5]]);
    assert_all_near(&model.state(0).ema, 0.95, 1e-6);
}

fn is_saved_in_checkpoints(backend: &Backend) {
    let create = |ema| Model::from_values(backend, backend.config().ema(ema), Bf16, &[1.0; 70]);

    for decays in [[Some(0.9), None], [None, Some(0.9)]] {
        let [mut saved, mut loaded] = decays.map(create);
        saved.run_steps(3, &[0.5; 70]);

        loaded.weights[0] = loaded.upload(Bf16, &saved.state(0).weight);
        loaded.adam.load(save_state(&saved.adam)).unwrap();
        saved.set_default_group(|group| group.ema(Some(0.9)));
        [&mut saved, &mut loaded].into_iter().for_each(|model| model.run_steps(2, &[0.25; 70]));
        assert_eq!(saved.bits(), loaded.bits());
        assert!(loaded.state(0).ema[0] > loaded.state(0).p[0]);
    }
}
