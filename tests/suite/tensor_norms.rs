//! Per-tensor norms and clipping, and the report of tensors with non-finite gradients.

use crate::prelude::*;

crate::tests![
    tensors_are_clipped_independently,
    smaller_clip_factor_applies,
    non_finite_tensor_is_skipped,
    copy_of_skipped_tensor_is_unchanged,
    tensor_norms_are_reduced_across_ranks,
    norm_only_step_computes_only_the_norm,
    report_names_non_finite_tensors,
];

fn tensors_are_clipped_independently(backend: &Backend) {
    let (rng, lengths) = (&mut Rng(1), [3, 0, 200_000, 2049, 70]);
    let grads = lengths.map(|len| rng.uniform_vec(len, 64.0));
    let config = backend.config().loss_scale(1024.0);
    let mut model = Model::ones(backend, config.max_tensor_norm(1.0), &lengths);
    model.add(F32, &[1.0]);
    let norms = model.step(&grads.each_ref().map(|g| &g[..])).grad_norms().unwrap().unwrap();
    assert_eq!(norms[lengths.len()..], [0.0]);
    for (index, grad) in grads.iter().enumerate() {
        let mut reference = Model::ones(backend, config.max_grad_norm(1.0), &[grad.len()]);
        assert_eq!(reference.step(&[grad]).grad_norm().unwrap().unwrap() as f32, norms[index]);
        let moments = model.state(index).m.into_iter().zip(reference.state(0).m);
        assert_all_near(&Vec::from_iter(moments.map(|(a, b)| a / b)), 1.0, 3e-7);
    }
}

fn smaller_clip_factor_applies(backend: &Backend) {
    let config = backend.config().max_tensor_norm(1.0).max_grad_norm(2.5);
    let mut model = Model::ones(backend, config, &[1, 1, 1]);
    let norms = model.step(&[&[4.0], &[3.0], &[0.001]]).grad_norms().unwrap();
    assert_eq!(norms.unwrap(), [4.0, 3.0, 0.001]);
    for (index, clipped) in [1.0, 1.0, 0.0005].into_iter().enumerate() {
        assert_all_near(&model.state(index).m, 0.1 * clipped, 1e-6 * clipped);
    }
    model.adam.set_max_tensor_norm(None).unwrap();
    assert_eq!(model.step(&[&[4.0]]).grad_norms().unwrap(), None);
}

fn non_finite_tensor_is_skipped(backend: &Backend) {
    let config = backend.config().max_tensor_norm(f64::INFINITY).ema(Some(0.5));
    let mut model = Model::ones(backend, config, &[5000, 4]);
    let (before, mut grad) = (model.state(0).bits(), vec![0.5; 5000]);
    grad[4999] = f32::NAN;
    let report = model.step(&[&grad, &[0.5; 4]]);
    assert_eq!(report.grad_norms().unwrap().unwrap(), [f32::INFINITY, 1.0]);
    assert_eq!((report.skipped().unwrap(), report.rejected().unwrap()), (false, 5000));
    assert_eq!(report.non_finite_tensors().unwrap(), ["t0"]);
    assert_eq!(model.state(0).bits(), before);
    model.state(1).assert_first_step();
}

fn copy_of_skipped_tensor_is_unchanged(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().max_tensor_norm(1.0), &[9]);
    let [mut weight, grad] = [1.0, f32::INFINITY].map(|value| backend.upload(&[value; 9]));
    let mut copy = backend.upload(&[bf16::ONE; 9]);
    model.adam.step([model.params[0].with(&mut weight, &grad).copy_to(&mut copy)]).unwrap();
    assert_eq!(copy.to_vec().unwrap(), [bf16::ONE; 9]);
}

fn tensor_norms_are_reduced_across_ranks(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().max_tensor_norm(1.0), &[1, 1]);
    let grad = model.upload(F32, &[3.0]);
    let result = model.try_step(Controls::new().reduce_norm(|_| Ok(())), &[Some(&grad)]);
    assert_error_contains(result, "reduce_tensor_norms");

    // Simulates an all-reduce over four ranks with equal shards.
    let controls = Controls::new().reduce_tensor_norms(|sums| {
        match sums {
            Sums::Host(words) => words.iter_mut().for_each(|word| *word *= 4),
            Sums::Cuda(mut view) => {
                let stream = view.stream().clone();
                let words: Vec<_> = stream.clone_dtoh(&view)?.iter().map(|word| 4 * word).collect();
                stream.memcpy_htod(&words, &mut view)?;
                stream.synchronize()?;
            }
            _ => {}
        }
        Ok(())
    });
    let norms = model.step_with(controls, &[&[3.0], &[0.25]]).grad_norms().unwrap().unwrap();
    // The crate has no API that writes to a raw address on an AMD GPU, so nothing is reduced there.
    let is_hip = backend.device.is_gpu() && backend.device.cuda_stream().is_none();
    assert_eq!(norms, if is_hip { [3.0, 0.25] } else { [6.0, 0.5] });
}

fn norm_only_step_computes_only_the_norm(backend: &Backend) {
    let mut grads = backend.upload(&[3f32, 4.0]);
    let mut norm = Buffer::<f32>::zeros(&backend.device, 1).unwrap();
    let tensors = [0, 4].map(|offset| {
        let grad = Array { address: grads.address() + offset, ..Array::default() };
        Tensor { len: 1, grad, ..Tensor::default() }
    });
    let grad_norm_at = Some(norm.address());
    let step = Step { tensors: &tensors, grad_norm_at, norm_only: true, ..Step::default() };
    let mut stepper = Stepper::new(&backend.device).unwrap();
    // SAFETY: both buffers are on the device, and `to_vec` synchronizes before they are dropped.
    unsafe { stepper.begin(&step) }.unwrap().apply().unwrap();
    assert_eq!((norm.to_vec().unwrap(), grads.to_vec().unwrap()), (vec![5.0], vec![3.0, 4.0]));
    // SAFETY: `begin` rejects this step, because `groups` is empty.
    assert!(unsafe { stepper.begin(&Step { norm_only: false, ..step }) }.is_err());
}

fn report_names_non_finite_tensors(backend: &Backend) {
    let step_with_nans = |model: &mut Model, controls, nan_indices: &[usize]| {
        let get_grad = |index| if nan_indices.contains(&index) { &[f32::NAN][..] } else { &[0.5] };
        let report = model.step_with(controls, &Vec::from_iter((0..40).map(get_grad)));
        report.non_finite_tensors().unwrap().join(" ")
    };
    let skip_flag = backend.upload(&[1f32]);
    for config in [backend.config(), backend.config().max_grad_norm(1.0)] {
        let mut model = Model::ones(backend, config, &[1; 40]);
        assert_eq!(step_with_nans(&mut model, Controls::new(), &[39, 3, 35]), "t3 t39");
        assert_eq!(step_with_nans(&mut model, Controls::new(), &[]), "");
        assert_eq!(step_with_nans(&mut model, Controls::new(), &[35]), "t35");
        assert_eq!(step_with_nans(&mut model, Controls::new().skip_if(&skip_flag), &[1]), "");
    }
}
