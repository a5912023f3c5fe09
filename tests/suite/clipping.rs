//! Clipping, loss scaling and skipped steps.

use crate::prelude::*;

crate::tests![
    norm_spans_all_groups,
    norm_matches_f64,
    f16_square_does_not_overflow,
    gradients_are_unscaled_before_clipping,
    overflow_skips_all_tensors,
    skip_flag_skips_step,
    invalid_device_loss_scale_skips_step,
    lr_is_read_from_device,
    dynamic_loss_scale_backs_off_and_grows,
    dynamic_loss_scale_is_clamped,
    training_recovers_immediately_after_nan_batches,
    extreme_loss_scale_does_not_overflow_norm,
    norm_is_reduced_across_ranks,
    failed_reduction_leaves_state_unchanged,
];

fn norm_spans_all_groups(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().max_grad_norm(1.0), &[1]);
    let second = model.adam.add_group(|group| group.offload(false)).unwrap();
    model.add_to(second, "second", F32, &[1.0]);
    assert_eq!(model.step(&[&[3.0], &[4.0]]).grad_norm().unwrap(), Some(5.0));
    model.state(0).assert_near(0.9, 0.06, 0.00036);
    model.state(1).assert_near(0.9, 0.08, 0.00064);

    model.adam.set_max_grad_norm(None).unwrap();
    assert_eq!(model.step(&[&[3.0], &[4.0]]).grad_norm().unwrap(), None);
    assert_all_near(&model.state(0).m, 0.354, 1e-6);
}

fn norm_matches_f64(backend: &Backend) {
    let mut rng = Rng(11);
    for (dtype, scale) in product(DTYPES, [1.0]).chain(product([F32], [1e-18, 1e16])) {
        let mut model = Model::ones(backend, backend.config().max_grad_norm(1.0), &[100_003]);
        let grad = model.upload(dtype, &rng.uniform_vec(100_003, scale));
        let expected = grad.to_vec().iter().map(|&g| f64::from(g).powi(2)).sum::<f64>().sqrt();
        let norm = model.try_step(Controls::new(), &[Some(&grad)]).unwrap().grad_norm().unwrap();
        assert!((norm.unwrap() / expected - 1.0).abs() < 1e-7, "{norm:?}, expected {expected}");
    }
}

fn f16_square_does_not_overflow(backend: &Backend) {
    let mut model = Model::from_values(backend, backend.config().max_grad_norm(1.0), F16, &[1.0]);
    model.step_typed(F16, &[300.0]);
    model.state(0).assert_near(0.9, 0.1, 0.001);
}

fn gradients_are_unscaled_before_clipping(backend: &Backend) {
    let (clipped, scale) = (backend.config().max_grad_norm(1.0), backend.upload(&[1024.0]));
    for (config, controls, grad) in [
        (clipped, Controls::new(), 0.5),
        (clipped.loss_scale(1024.0), Controls::new(), 512.0),
        (clipped, Controls::new().loss_scale(&scale), 512.0),
        (backend.config().loss_scale(3.0), Controls::new().loss_scale(&scale), 512.0),
    ] {
        let mut model = Model::ones(backend, config, &[1]);
        assert_eq!(model.step_with(controls, &[&[grad]]).grad_norm().unwrap(), Some(0.5));
        model.state(0).assert_first_step();
    }
}

fn overflow_skips_all_tensors(backend: &Backend) {
    let base = backend.config();
    for config in [base.max_grad_norm(1000.0), base.loss_scale(1.0)] {
        let mut model = Model::ones(backend, config, &[3, 5000]);
        let group = model.adam.add_group(|g| g.moments(Moments::Int8).weight_decay(0.1)).unwrap();
        model.add_to(group, "int8", Bf16, &[1.0; 2049]);
        let mut last_grad = [0.5; 2049];
        let mut skip_count = 0;
        for step_count in [1, 2] {
            let before = model.bits();
            for outlier in [f32::INFINITY, f32::NAN, 1e30] {
                last_grad[2048] = outlier;
                let report = model.step(&[&[0.5; 3], &[0.5; 5000], &last_grad]);
                skip_count += 1;
                assert!(report.skipped().unwrap());
                assert_eq!(report.skipped_steps().unwrap(), skip_count);
                assert_eq!(report.grad_norm().unwrap(), Some(f64::INFINITY));
                assert!(model.bits() == before);
            }
            assert!(!model.step(&[&[0.5; 3], &[0.5; 5000], &[0.5; 2049]]).skipped().unwrap());
            assert_all_near(&model.state(1).p, 1.0 - 0.1 * step_count as f32, 1e-6);
            assert_eq!(model.state(2).step_count, step_count);
        }
    }
}

fn skip_flag_skips_step(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().weight_decay(0.1), &[1]);
    for flag in [1.0, f32::NAN] {
        let flag = backend.upload(&[flag]);
        assert!(model.step_with(Controls::new().skip_if(&flag), &[&[0.5]]).skipped().unwrap());
    }
    model.state(0).assert_near(1.0, 0.0, 0.0);
    let report = model.step_with(Controls::new().skip_if(&backend.upload(&[0.0])), &[&[0.5]]);
    assert_eq!((report.skipped().unwrap(), report.skipped_steps().unwrap()), (false, 2));
    model.state(0).assert_near(0.89, 0.05, 0.00025);
}

fn invalid_device_loss_scale_skips_step(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1]);
    for scale in [0.0, -1.0, 1e-45, f32::INFINITY, f32::NAN].map(|x| backend.upload(&[x])) {
        assert!(model.step_with(Controls::new().loss_scale(&scale), &[&[0.5]]).skipped().unwrap());
    }
    let pair = Buffer::<f32>::zeros(&backend.device, 2).unwrap();
    let result = model.try_step(Controls::new().loss_scale(&pair), &[]);
    assert_error_eq(result, "the loss scale has 2 elements, not 1");
    model.step(&[&[0.5]]);
    model.state(0).assert_first_step();
}

fn lr_is_read_from_device(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().lr(5.0).weight_decay(0.1), &[1]);
    let (group, mut lr) = (model.adam.default_group(), backend.upload(&[0.1]));
    model.step_with(Controls::new().lr(group, &lr), &[&[0.5]]);
    model.state(0).assert_near(0.89, 0.05, 0.00025);
    lr.write(&[0.01]).unwrap();
    model.step_with(Controls::new().lr(group, &lr), &[&[0.5]]);
    model.state(0).assert_near(0.87911, 0.095, 0.00049975);
}

fn dynamic_loss_scale_backs_off_and_grows(backend: &Backend) {
    let scaler = LossScaler { init_scale: 262_144.0, growth_interval: 3, ..LossScaler::default() };
    // `prepare` needs several thread blocks, which must all read the scale before it changes.
    let mut model = Model::ones(backend, backend.config().loss_scale(scaler), &[1; 600]);
    let (mut history, mut next_scale) = (Vec::new(), backend.upload(&[scaler.init_scale]));
    for _ in 0..7 {
        let scale = model.adam.loss_scale().unwrap() as f32;
        assert_eq!(next_scale.to_vec().unwrap(), [scale]);
        let controls = Controls::new().next_loss_scale_into(&mut next_scale);
        let grad = model.upload(F16, &[0.5 * scale]);
        let skipped = model.try_step(controls, &[Some(&grad); 600]).unwrap().skipped().unwrap();
        history.push((scale as u32 >> 16, skipped));
    }
    let expected =
        [(4, true), (2, true), (1, false), (1, false), (1, false), (2, true), (1, false)];
    assert_eq!(history, expected);
    for index in [0, 300, 599] {
        model.state(index).assert_near(0.6, 0.17195, 0.000998501);
    }

    model.adam.set_loss_scale(Some(scaler.into())).unwrap();
    assert_eq!(model.adam.loss_scale().unwrap(), 262_144.0);
    assert_eq!(model.adam.report().skipped_steps().unwrap(), 3);
}

fn dynamic_loss_scale_is_clamped(backend: &Backend) {
    let scaler = LossScaler { growth_interval: 1, ..LossScaler::default() };
    for (scaler, grad, final_scale) in [
        (scaler, f32::NAN, 1.0),
        (LossScaler { min_scale: 1e-30, ..scaler }, f32::NAN, 1e-30),
        (LossScaler { init_scale: 0.25, ..scaler }, f32::NAN, 0.25),
        (scaler, 0.0, 2f32.powi(127)),
    ] {
        let mut model = Model::ones(backend, backend.config().loss_scale(scaler), &[1]);
        model.run_steps(200, &[grad]);
        assert_eq!(model.adam.loss_scale().unwrap(), f64::from(final_scale));
    }
}

fn training_recovers_immediately_after_nan_batches(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().loss_scale(LossScaler::default()), &[1]);
    model.run_steps(50, &[f32::NAN]);
    model.step_typed(F16, &[1e-3 * model.adam.loss_scale().unwrap() as f32]);
    assert_all_near(&model.state(0).p, 0.9, 1e-5);
}

/// A dynamic scale grows until a gradient overflows, so up to 2^127 in f32 and bf16. At that scale
/// the squares of scaled gradients overflow, and the combined clip and unscale factor is subnormal.
fn extreme_loss_scale_does_not_overflow_norm(backend: &Backend) {
    let (grads, clipped) = (Rng(8).uniform_vec(5000, 1.0), backend.config().max_grad_norm(1e-3));
    for dtype in [F32, Bf16] {
        let step_once = |config, controls: Controls<'_>, scale: f32| {
            let mut model = Model::from_values(backend, config, dtype, &[1.0; 5000]);
            let grad = model.upload(dtype, &grads.iter().map(|g| g * scale).collect::<Vec<_>>());
            let norm = model.try_step(controls, &[Some(&grad)]).unwrap().grad_norm().unwrap();
            (norm, model.bits())
        };
        let expected = step_once(clipped, Controls::new(), 1.0);
        for scale in [-90, 16, 64, 100, 126].map(|exponent| 2f32.powi(exponent)) {
            let scaler = LossScaler { init_scale: scale, ..LossScaler::default() };
            let device_scale = backend.upload(&[scale]);
            for config in [clipped.loss_scale(f64::from(scale)), clipped.loss_scale(scaler)] {
                assert!(step_once(config, Controls::new(), scale) == expected);
            }
            let controls = Controls::new().loss_scale(&device_scale);
            assert!(step_once(clipped, controls, scale) == expected);
        }
    }

    let scaler = LossScaler { growth_interval: 1, ..LossScaler::default() };
    let mut model = Model::ones(backend, clipped.loss_scale(scaler), &[1]);
    for _ in 0..150 {
        let grad = 0.5 * model.adam.loss_scale().unwrap() as f32;
        assert_eq!(model.step(&[&[grad]]).grad_norm().unwrap(), Some(0.5));
    }
    assert_eq!(model.state(0).step_count, 150);
}

/// Adds another rank's sum of squares, which `exchange` returns for the local one, to `sums`.
fn all_reduce(sums: Sums<'_>, exchange: impl FnOnce(&[u64]) -> Vec<u64>) {
    let add = |local: &[u64]| Vec::from_iter(zip(local, exchange(local)).map(|(a, b)| a + b));
    match sums {
        Sums::Host(words) => words.copy_from_slice(&add(words)),
        Sums::Cuda(mut view) => {
            let stream = view.stream().clone();
            let local = stream.clone_dtoh(&view).unwrap();
            stream.synchronize().unwrap();
            stream.memcpy_htod(&add(&local), &mut view).unwrap();
            stream.synchronize().unwrap();
        }
        #[cfg(feature = "hip")]
        Sums::Hip(address) => {
            use hip_sys::hiprt::{hipError_t, hipMemcpyAsync, hipMemcpyKind, hipStreamSynchronize};
            let mut local = [0; SUM_WORDS];
            let bytes = size_of_val(&local);
            // SAFETY: both ranges hold `bytes` bytes, and the copy completes before returning.
            let copy = |to: usize, from: usize, kind| unsafe {
                let stream = std::ptr::null_mut();
                let copied = hipMemcpyAsync(to as _, from as _, bytes, kind, stream);
                assert_eq!([copied, hipStreamSynchronize(stream)], [hipError_t::hipSuccess; 2]);
            };
            copy(local.as_mut_ptr() as usize, address, hipMemcpyKind::hipMemcpyDeviceToHost);
            copy(address, add(&local).as_ptr() as usize, hipMemcpyKind::hipMemcpyHostToDevice);
        }
        _ => unreachable!("this build has no other kind of device"),
    }
}

fn norm_is_reduced_across_ranks(backend: &Backend) {
    let config = backend.config().max_grad_norm(1.0);
    let grads = [5000, 77].map(|len| Rng(len as u64).uniform_vec(len, 1.0));
    let mut unsharded = Model::ones(backend, config, &[5000, 77]);
    let norm = unsharded.step(&[&grads[0], &grads[1]]).grad_norm().unwrap();

    let [mut first, mut second] = [5000, 77].map(|len| Model::ones(backend, config, &[len]));
    let (to_first, from_second) = std::sync::mpsc::channel();
    let (to_second, from_first) = std::sync::mpsc::channel();
    let ranks = [(&mut first, to_second, from_second), (&mut second, to_first, from_first)];
    thread::scope(|scope| {
        for ((model, send, receive), grad) in ranks.into_iter().zip(&grads) {
            scope.spawn(move || {
                let controls = Controls::new().reduce_norm(|sums| {
                    all_reduce(sums, |local| {
                        send.send(local.to_vec()).unwrap();
                        receive.recv().unwrap()
                    });
                    Ok(())
                });
                assert_eq!(model.step_with(controls, &[grad]).grad_norm().unwrap(), norm);
            });
        }
    });
    assert!([first.bits(), second.bits()].concat() == unsharded.bits());
}

fn failed_reduction_leaves_state_unchanged(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().max_grad_norm(1.0), &[1]);
    let grad = model.upload(F32, &[100.0]);
    let failing = Controls::new().reduce_norm(|_| Err("a rank disconnected".into()));
    assert!(matches!(model.try_step(failing, &[Some(&grad)]), Err(Error::Reduce(_))));
    assert_eq!(model.step(&[&[0.5]]).grad_norm().unwrap(), Some(0.5));
    model.state(0).assert_first_step();
}
