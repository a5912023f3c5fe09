//! GPU-only behavior: stream ordering, and mixed host and device tensors.

use crate::support::*;

crate::tests![
    steps_are_stream_ordered_with_candle,
    accepts_offloaded_group_on_cpu,
    rejects_cpu_tensor_without_offload,
    rejects_tensor_on_another_stream,
];

/// Gradients are written and results read by asynchronous copies, with no synchronization until the end.
fn steps_are_stream_ordered_with_candle(default_device: &Device) -> Result<()> {
    const LEN: usize = 5000;
    let train = |device: &Device, offload| {
        let [var, grad] = make_vars([LEN; 2], device);
        let mut optimizer = build_adamw(make_config().offload(offload), &[("w", &var)])?;
        let grads = make_grads([(&var, grad.as_detached_tensor())]);
        let sources =
            (0..20).map(|seed| make_tensor(&sample_uniform(seed, LEN), DType::F32, device));
        let mut results = Vec::new();
        for (source, step) in sources.collect::<Result<Vec<_>>>()?.iter().zip(1..) {
            grad.set(source)?;
            optimizer.set_learning_rate(0.1 / f64::from(step));
            optimizer.step(&grads)?;
            results.push(var.force_contiguous()?);
        }
        results.iter().map(read_values).collect::<Result<Vec<_>>>()
    };
    let expected = train(&Device::Cpu, false)?;
    for device in [default_device, &Device::new_cuda_with_stream(0)?] {
        for offload in [false, true] {
            assert!(train(device, offload)? == expected, "{device:?}, offload {offload}");
        }
    }
    Ok(())
}

fn accepts_offloaded_group_on_cpu(device: &Device) -> Result<()> {
    let (resident, on_cpu) = (make_ones(3, device)?, make_ones(1, &Device::Cpu)?);
    let copy = make_var(&[1.0], DType::BF16, device)?;
    let mut optimizer = AdamW::builder(make_config().max_grad_norm(2.0))
        .group(|_, var| var.device().is_cpu(), |group| group.offload(true))
        .copy("on_cpu", &copy)
        .build_named(clone_vars(&[("resident", &resident), ("on_cpu", &on_cpu)]))?;
    optimizer.step(&fill_grads(0.5, [&resident, &on_cpu])?)?;
    assert_eq!(optimizer.report().grad_norm()?, Some(1.0));
    assert_state(&optimizer, "resident", ONE_STEP_STATE);
    assert_state(&optimizer, "on_cpu", ONE_STEP_STATE);
    assert_eq!(read_values(&copy)?, [0.8984375]);
    Ok(())
}

fn rejects_cpu_tensor_without_offload(device: &Device) -> Result<()> {
    let (a, b) = (make_ones(1, device)?, make_ones(1, &Device::Cpu)?);
    let mut optimizer = build_adamw(make_config(), &[("a", &a), ("b", &b)])?;
    assert_error(optimizer.step(&fill_grads(0.5, [&a, &b])?), "`b`: the weight is on the host");
    let grads = make_grads([(&a, make_full(0.5, 1, &Device::Cpu)?)]);
    assert_error(optimizer.step(&grads), "`a`: the gradient is on the host");
    assert_state(&optimizer, "a", INITIAL_STATE);
    Ok(())
}

fn rejects_tensor_on_another_stream(device: &Device) -> Result<()> {
    let other_stream = Device::new_cuda_with_stream(0)?;
    let (a, b) = (make_ones(1, device)?, make_ones(1, &other_stream)?);
    assert_error(build_adamw(make_config(), &[("a", &a), ("b", &b)]), "`b`: the weight is on Cuda");
    let mut optimizer = build_adamw(make_config(), &[("a", &a)])?;
    let grads = make_grads([(&a, make_full(0.5, 1, &other_stream)?)]);
    assert_error(optimizer.step(&grads), "`a`: the gradient is on Cuda");
    assert_state(&optimizer, "a", INITIAL_STATE);
    Ok(())
}
