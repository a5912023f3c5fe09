//! Each option is forwarded to the core optimizer.

use fused_adam_candle::{
    Controls, LossScaler,
    fused_adam::{Adam, Simd, Sums, bf16},
};

use crate::support::*;

crate::tests![
    defaults_match_candle,
    assigns_variable_to_first_matching_group,
    options_change_between_steps,
    set_learning_rate_preserves_group_ratios,
    clips_by_global_norm_across_groups,
    overflow_skips_step_and_lowers_loss_scale,
    reports_rejected_elements,
    bf16_weights_keep_small_updates,
    writes_a_16_bit_copy,
    sets_master_weights_and_updates_ema,
    reports_per_tensor_norms_by_name,
    forwards_controls,
    configures_instruction_set,
];

fn defaults_match_candle(device: &Device) -> Result<()> {
    fn assert_send_sync(_: &(impl Send + Sync)) {}
    let get_fields = |p: ParamsAdamW| [p.lr, p.beta1, p.beta2, p.eps, p.weight_decay];
    let fused = AdamW::new_lr(vec![make_ones(1, device)?], 0.5)?;
    let reference = candle_nn::AdamW::new_lr(Vec::new(), 0.5)?;
    assert_eq!(get_fields(fused.params()), get_fields(reference.params().clone()));
    assert_eq!(fused.learning_rate(), 0.5);
    assert_send_sync(&fused);
    Ok(())
}

fn assigns_variable_to_first_matching_group(device: &Device) -> Result<()> {
    let [weight, bias, gain] = make_vars([2, 1, 1], device);
    let mut optimizer = AdamW::builder(make_config().weight_decay(0.1))
        .group(|name, _| name.ends_with(".bias"), |group| group.lr(0.01).weight_decay(0.0))
        .group(|_, var| var.elem_count() == 1, |group| group.maximize(true))
        .build_named(clone_vars(&[("fc.weight", &weight), ("fc.bias", &bias), ("gain", &gain)]))?;
    optimizer.step(&fill_grads(0.5, [&weight, &bias, &gain])?)?;
    assert_state(&optimizer, "fc.weight", [0.89, 0.05, 0.00025]);
    assert_state(&optimizer, "fc.bias", [0.99, 0.05, 0.00025]);
    assert_state(&optimizer, "gain", [1.09, -0.05, 0.00025]);
    Ok(())
}

fn options_change_between_steps(device: &Device) -> Result<()> {
    let [a, b] = make_vars([1, 1], device);
    let mut optimizer = AdamW::builder(make_config().lr(7.0))
        .group(|name, _| name == "b", |group| group)
        .build_named(clone_vars(&[("a", &a), ("b", &b)]))?;
    optimizer.set_learning_rate(0.1);
    optimizer.set_params(ParamsAdamW { beta1: 0.5, ..optimizer.params() });
    optimizer.set_group(optimizer.group_of("b")?, |group| group.weight_decay(0.1))?;
    optimizer.set_loss_scale(Some(1024.0.into()))?;
    optimizer.step(&fill_grads(512.0, [&a, &b])?)?;
    assert_state(&optimizer, "a", [0.9, 0.25, 0.00025]);
    assert_state(&optimizer, "b", [0.89, 0.05, 0.00025]);
    Ok(())
}

fn set_learning_rate_preserves_group_ratios(device: &Device) -> Result<()> {
    let [a, b, c] = make_vars([1, 1, 1], device);
    let mut optimizer = AdamW::builder(make_config().lr(1e-3))
        .group(|name, _| name == "b", |group| group.lr(1e-5))
        .group(|name, _| name == "c", |group| group.lr(0.0))
        .build_named(clone_vars(&[("a", &a), ("b", &b), ("c", &c)]))?;
    let get_lrs = |adam: &Adam| Vec::from_iter(adam.groups().map(|id| adam.group(id).unwrap().lr));
    optimizer.set_learning_rate(optimizer.learning_rate());
    assert_eq!(get_lrs(optimizer.adam()), [1e-3, 1e-5, 0.0]);
    optimizer.set_learning_rate(0.0);
    optimizer.set_params(ParamsAdamW { lr: 5e-4, ..optimizer.params() });
    assert_eq!(get_lrs(optimizer.adam()), [5e-4, 5e-6, 0.0]);
    Ok(())
}

fn clips_by_global_norm_across_groups(device: &Device) -> Result<()> {
    let [a, b] = make_vars([1, 1], device);
    let mut optimizer = make_builder()
        .group(|name, _| name == "b", |group| group)
        .build_named(clone_vars(&[("a", &a), ("b", &b)]))?;
    optimizer.set_max_grad_norm(Some(1.0))?;
    let grads = [(&a, make_full(3.0, 1, device)?), (&b, make_full(4.0, 1, device)?)];
    optimizer.step(&make_grads(grads))?;
    assert_eq!(optimizer.report().grad_norm()?, Some(5.0));
    assert_state(&optimizer, "a", [0.9, 0.06, 0.00036]);
    assert_state(&optimizer, "b", [0.9, 0.08, 0.00064]);
    Ok(())
}

fn overflow_skips_step_and_lowers_loss_scale(device: &Device) -> Result<()> {
    let (var, mut optimizer) =
        make_fixture(make_config().loss_scale(LossScaler::default()), 2, device)?;
    optimizer.step(&make_grads([(&var, make_tensor(&[1.0, 1e6], DType::F16, device)?)]))?;
    assert!(optimizer.report().skipped()?);
    assert_state(&optimizer, "w", INITIAL_STATE);
    assert_eq!(optimizer.loss_scale()?, 32768.0);

    optimizer.step(&make_grads([(&var, make_tensor(&[16384.0; 2], DType::F16, device)?)]))?;
    assert_eq!((optimizer.report().skipped()?, optimizer.report().skipped_steps()?), (false, 1));
    assert_state(&optimizer, "w", ONE_STEP_STATE);
    Ok(())
}

fn reports_rejected_elements(device: &Device) -> Result<()> {
    let (var, mut optimizer) = make_fixture(make_config(), 2, device)?;
    optimizer.step(&make_grads([(&var, make_tensor(&[0.5, f32::NAN], DType::F32, device)?)]))?;
    assert_eq!(optimizer.report().rejected()?, 1);
    assert_close(&read_values(&var)?, &[0.9, 1.0]);
    Ok(())
}

fn bf16_weights_keep_small_updates(device: &Device) -> Result<()> {
    let var = Var::new(&[bf16::ONE; 3], device)?;
    let mut optimizer = build_adamw(make_config().lr(1e-4), &[("w", &var)])?;
    let grads = fill_grads(1.0, [&var])?;
    for _ in 0..1000 {
        optimizer.step(&grads)?;
    }
    assert_eq!(var.to_vec1::<bf16>()?, [bf16::from_f32(0.9); 3]);
    for master in read_values(&optimizer.master_weights("w")?)? {
        assert!((master - 0.9).abs() < 1e-4, "{master}");
    }
    Ok(())
}

fn writes_a_16_bit_copy(device: &Device) -> Result<()> {
    for (dtype, uses_copy) in [(DType::BF16, true), (DType::F16, false)] {
        let [a, b] = make_vars([3, 3], device);
        let copy = make_var(&[1.0; 3], dtype, device)?;
        let mut optimizer =
            make_builder().copy("a", &copy).build_named(clone_vars(&[("a", &a), ("b", &b)]))?;
        optimizer.step(&fill_grads(0.5, [if uses_copy { &copy } else { &a }, &b])?)?;
        assert_state(&optimizer, "a", ONE_STEP_STATE);
        assert_state(&optimizer, "b", ONE_STEP_STATE);
        let expected = make_tensor(&[0.9; 3], dtype, &Device::Cpu)?;
        assert_eq!(read_values(&copy)?, read_values(&expected)?);
    }
    Ok(())
}

fn sets_master_weights_and_updates_ema(device: &Device) -> Result<()> {
    let make_bf16 = || make_var(&[0.0; 2], DType::BF16, device);
    let (weight, f32_var, copy) = (make_bf16()?, make_ones(2, device)?, make_bf16()?);
    let mut optimizer = AdamW::builder(make_config().ema(Some(0.5)))
        .copy("f32", &copy)
        .build_named(clone_vars(&[("w", &weight), ("f32", &f32_var)]))?;
    assert_error(optimizer.set_master_weights("w", &make_full(0.5, 3, device)?), "master weight");
    optimizer.set_master_weights("f32", &make_full(0.5, 2, device)?)?;
    assert_eq!([read_values(&f32_var)?, read_values(&copy)?], [[0.5; 2]; 2]);
    optimizer.set_master_weights("w", &make_full(0.999, 2, device)?)?;
    assert_eq!([read_values(&weight)?, read_values(&optimizer.ema("w")?)?], [[1.0; 2], [0.999; 2]]);
    optimizer.step(&fill_grads(0.5, [&weight])?)?;
    assert_close(&read_values(&optimizer.ema("w")?)?, &[0.949; 2]);
    Ok(())
}

fn reports_per_tensor_norms_by_name(device: &Device) -> Result<()> {
    let [a, b] = make_vars([4, 1], device);
    let mut optimizer = build_adamw(make_config().max_tensor_norm(1.0), &[("a", &a), ("b", &b)])?;
    let grads = [(&a, make_full(7.0, 4, device)?), (&b, make_full(f32::NAN, 1, device)?)];
    optimizer.step(&make_grads(grads))?;
    assert_eq!(optimizer.report().grad_norms()?, Some(vec![("a", 14.0), ("b", f32::INFINITY)]));
    assert_eq!(optimizer.report().non_finite_tensors()?, ["b"]);
    assert_state(&optimizer, "a", ONE_STEP_STATE);
    assert_state(&optimizer, "b", INITIAL_STATE);
    Ok(())
}

fn forwards_controls(device: &Device) -> Result<()> {
    let (var, mut optimizer) = make_fixture(make_config().max_grad_norm(2.0), 4, device)?;
    let grads = fill_grads(0.5, [&var])?;
    let failing_reduce = Controls::new().reduce_norm(|_| Err("all-reduce failed".into()));
    assert_error(optimizer.step_with(failing_reduce, &grads), "all-reduce failed");
    assert_state(&optimizer, "w", INITIAL_STATE);

    let mut on_host = None;
    let single_rank = Controls::new().reduce_norm(|sums| {
        on_host = Some(matches!(sums, Sums::Host(_)));
        Ok(())
    });
    assert_eq!(optimizer.step_with(single_rank, &grads)?.grad_norm()?, Some(1.0));
    assert_eq!(on_host, Some(device.is_cpu()));
    assert_state(&optimizer, "w", ONE_STEP_STATE);
    Ok(())
}

fn configures_instruction_set(device: &Device) -> Result<()> {
    let var = make_ones(1, device)?;
    let mut callback_saw_gpu = None;
    let builder = AdamW::builder(make_config().offload(true)).device(|device| {
        callback_saw_gpu = Some(device.is_gpu());
        device.with_simd(Simd::Scalar)
    });
    let mut optimizer = builder.build_named(clone_vars(&[("w", &var)]))?;
    optimizer.step(&fill_grads(0.5, [&var])?)?;
    assert_state(&optimizer, "w", ONE_STEP_STATE);
    assert_eq!(callback_saw_gpu, Some(device.is_cuda()));
    let description = optimizer.adam().device().to_string();
    assert!(device.is_cuda() || description.contains("scalar"), "{description}");
    Ok(())
}
