//! Freezing, removing and resetting tensors, and changing their storage, during training.

use crate::prelude::*;

crate::tests![
    frozen_tensor_is_skipped,
    missing_lists_only_trainable_tensors,
    remove_invalidates_handle_and_frees_name,
    remove_frees_memory_and_preserves_other_state,
    rejected_step_allocates_no_state,
    reset_preserves_master_weights,
    moments_can_be_imported,
    moment_format_can_change,
    offload_mode_can_change,
    master_weights_can_be_toggled,
    tied_weights_have_aliases,
];

fn frozen_tensor_is_skipped(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().max_grad_norm(9.0), &[1, 1]);
    model.step(&[&[0.5], &[0.5]]);
    model.adam.freeze(model.adam.select(|tensor| tensor.name == "t0")).unwrap();
    assert_eq!(model.step(&[&[f32::NAN], &[0.5]]).grad_norm().unwrap(), Some(0.5));
    model.state(0).assert_first_step();
    assert!(model.adam.is_frozen(model.params[0]).unwrap());

    model.adam.unfreeze(model.params.clone()).unwrap();
    model.step(&[&[0.5]]);
    assert_eq!(model.state(0).bits(), model.state(1).bits());
}

fn missing_lists_only_trainable_tensors(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config(), &[1, 1, 1, 1]);
    assert!(model.adam.report().missing().is_empty());
    model.adam.freeze([model.params[1]]).unwrap();
    model.adam.remove([model.params[2]]).unwrap();
    assert_eq!(model.step(&[&[0.5]]).missing(), ["t3"]);

    model.adam.unfreeze([model.params[1]]).unwrap();
    model.add(F32, &[1.0]);
    let too_long = model.upload(F32, &[0.5; 2]);
    model.try_step(Controls::new(), &[None, Some(&too_long)]).unwrap_err();
    assert_eq!(model.adam.report().missing(), ["t3"]);
    assert_eq!(model.step(&[&[0.5]]).missing(), ["t1", "t3", "t4"]);
}

fn remove_invalidates_handle_and_frees_name(backend: &Backend) {
    let mut model = Model::ones(backend, backend.config().max_tensor_norm(9.0), &[2, 1]);
    model.step(&[&[0.5; 2], &[0.5]]);
    let removed = model.params[0];
    model.adam.remove([removed, removed]).unwrap();
    let grad = model.upload(F32, &[0.5; 2]);
    let step = model.try_step(Controls::new(), &[Some(&grad)]).map(drop);
    for result in [step, model.adam.exp_avg(removed).map(drop), model.adam.unfreeze([removed])] {
        assert!(matches!(result, Err(Error::Tensor { problem: Problem::Removed, .. })));
    }

    model.params[0] = model.adam.add::<f32>("t0", 1).unwrap();
    model.weights[0] = model.upload(F32, &[1.0]);
    assert_eq!(model.step(&[&[0.5]]).grad_norms().unwrap(), Some(vec![0.0, 0.5]));
    assert_eq!(model.adam.tensors().map(|(_, t)| t.name).collect::<Vec<_>>(), ["t1", "t0"]);
    (0..2).for_each(|index| model.state(index).assert_first_step());

    Model::ones(backend, backend.config(), &[1, 1]).adam.load(save_state(&model.adam)).unwrap();
}

fn remove_frees_memory_and_preserves_other_state(backend: &Backend) {
    const LENGTHS: [usize; 5] = [50_000, 0, 3, 60_000, 40_000];
    let grads = LENGTHS.map(|len| Rng(len as u64).uniform_vec(len, 1.0));
    let grads = grads.each_ref().map(Vec::as_slice);
    let [mut model, mut reference] =
        [(); 2].map(|()| Model::ones(backend, backend.config(), &LENGTHS));
    model.step(&grads);
    for index in [4, 3] {
        let before = model.adam.allocated_bytes();
        model.adam.remove([model.params[index]]).unwrap();
        assert!(before - model.adam.allocated_bytes() >= 8 * LENGTHS[index]);
    }
    model.step(&grads[..3]);
    reference.step(&grads);
    reference.step(&grads[..3]);
    assert!((0..3).all(|index| model.state(index).bits() == reference.state(index).bits()));

    model.adam.remove(model.adam.select(|_| true)).unwrap();
    assert_eq!(model.adam.allocated_bytes(), 0);
}

fn rejected_step_allocates_no_state(backend: &Backend) {
    let Model { mut adam, params, .. } = Model::ones(backend, backend.config(), &[1]);
    let [mut weight, grad, mut copy] = [1f32, 0.5, 0.0].map(|x| backend.upload(&[x]));
    adam.step([params[0].with(&mut weight, &grad).copy_to(&mut copy)]).unwrap_err();
    assert_eq!((adam.allocated_bytes(), adam.steps()), (0, 0));
}

fn reset_preserves_master_weights(backend: &Backend) {
    const LEN: usize = 140_000;
    let config = backend.config().amsgrad(true).ema(Some(0.5));
    let mut model = Model::from_values(backend, config, Bf16, &[1.0; LEN]);
    model.step(&[&[0.5; LEN]]);
    let masters = model.state(0).p;
    model.adam.reset(model.params.clone()).unwrap();
    assert!(model.adam.allocated_bytes() <= 2 * LEN + 128);

    let mut reference = Model::from_values(backend, config, Bf16, &[0.0; LEN]);
    reference.set_master(0, &masters).unwrap();
    [&mut model, &mut reference].into_iter().for_each(|model| model.run_steps(1, &[0.25; LEN]));
    assert!(model.bits() == reference.bits());
}

fn moments_can_be_imported(backend: &Backend) {
    let config = backend.config().amsgrad(true);
    let [mut source, mut target] = [(); 2].map(|()| Model::ones(backend, config, &[40]));
    source.run_steps(3, &Rng(1).uniform_vec(40, 1.0));
    let (state, param) = (source.state(0), target.params[0]);
    target.set_master(0, &state.p).unwrap();
    target.adam.set_moments(param, 3, &state.m, &state.v).unwrap();
    assert_eq!(target.bits(), source.bits());

    for (m, v, expected) in [
        (&[0.0; 39][..], &[0.0; 40], "the exp_avg has 39 elements"),
        (&[f32::NAN; 40], &[0.0; 40], "must be finite"),
        (&[0.0; 40], &[-1.0; 40], "exp_avg_sq must be at least 0"),
    ] {
        assert_error_contains(target.adam.set_moments(param, 9, m, v), expected);
    }
    [&mut source, &mut target].into_iter().for_each(|model| model.run_steps(1, &[0.5; 40]));
    assert_eq!(target.bits(), source.bits());
    target.adam.set_max_exp_avg_sq(param, &[2.0; 40]).unwrap();
    assert_eq!(target.state(0).v_max, [2.0; 40]);
}

fn moment_format_can_change(backend: &Backend) {
    for (from, to) in product(MOMENT_FORMATS, MOMENT_FORMATS) {
        let config = backend.config().moments(from).ema(Some(0.5));
        let mut model = Model::from_values(backend, config, Bf16, &[1.0; 70]);
        model.step(&[&[0.5; 70]]);
        let before = model.state(0);
        model.set_default_group(|group| group.moments(to));
        let after = model.state(0);
        assert_eq!((&after.p, &after.ema, after.step_count), (&before.p, &before.ema, 1));
        let tolerance = if to == Moments::Int8 { 1.0 / 16.0 } else { 1.0 / 256.0 };
        for (old, new) in before.m.iter().chain(&before.v).zip(after.m.iter().chain(&after.v)) {
            assert!((new / old - 1.0).abs() <= tolerance, "{from} to {to}: {old} became {new}");
        }
        model.step(&[&[0.5; 70]]);
        assert_all_near(&model.state(0).p, 0.8, 0.02);
    }

    let mut model = Model::ones(backend, backend.config(), &[140_000]);
    model.step(&[&[0.5; 140_000]]);
    model.set_default_group(|g| g.moments(Moments::Int8));
    assert!(model.adam.allocated_bytes() < 140_000 * 4);
}

fn offload_mode_can_change(backend: &Backend) {
    let (config, grad) = (backend.config().moments(Moments::Int8), Rng(2).uniform_vec(300, 1.0));
    let [mut model, mut reference] =
        [(); 2].map(|()| Model::from_values(backend, config, F16, &[1.0; 300]));
    for offload in [Offload::Cpu, Offload::Mapped, Offload::None, Offload::Mapped, Offload::Cpu] {
        model.set_default_group(|group| group.offload(offload));
        [&mut model, &mut reference].into_iter().for_each(|model| model.run_steps(2, &grad));
    }
    assert_eq!(model.bits(), reference.bits());
}

fn master_weights_can_be_toggled(backend: &Backend) {
    let mut model = Model::from_values(backend, backend.config(), Bf16, &[1.0]);

    model.step(&[&[0.5]]);
    for master_weights in [false, true] {
        model.set_default_group(|group| group.master_weights(master_weights));
        model.adam.load(save_state(&model.adam)).unwrap();
        model.state(0).assert_near(0.8984375, 0.05, 0.00025);
    }
    model.step(&[&[0.5]]);
    assert_all_near(&model.state(0).p, 0.7984375, 1e-6);
}

fn tied_weights_have_aliases(backend: &Backend) {
    let Model { mut adam, params, .. } = Model::ones(backend, backend.config(), &[1, 1]);
    adam.add_alias(params[0], "head").unwrap();
    adam.add_alias(params[0], "t1").unwrap_err();
    assert_eq!(adam.select(|tensor| tensor.name == "head"), [adam.param("head").unwrap()]);
    adam.remove([params[0]]).unwrap();
    assert_eq!([adam.param("t0"), adam.param("head")], [None; 2]);
}
