//! cudarc's slices, views and streams, through the safe API.

use crate::prelude::*;

crate::tests! {
    Gpu(slices_step_on_each_kind_of_stream) on cuda,
    Gpu(unaligned_views_leave_adjacent_elements_unchanged) on cuda,
    Gpu(tracked_slices_are_ordered_across_streams) on cuda,
    Gpu(unordered_slices_are_rejected) on cuda,
    Gpu(gradient_can_be_freed_immediately_after_step) on cuda,
    Gpu(steps_on_two_per_thread_streams_are_ordered) on cuda,
    Gpu(buffers_are_ordered_across_optimizers_and_streams) on cuda,
    MockDriver(failed_wait_for_slice_is_reported) on cuda,
    MockDriver(slice_or_stream_of_another_device_is_rejected) on cuda,
}

const LEN: usize = 5000;

/// Each test uses a new `CudaContext`, because `new_stream` changes how a context tracks slices.
fn make_context() -> Result<Arc<CudaContext>> {
    Ok(CudaContext::new(0)?)
}

/// Returns an optimizer on `stream`, and its one f32 parameter of `len` elements.
fn make_adam(stream: &Arc<CudaStream>, offload: bool, len: usize) -> Result<(Adam, Param)> {
    let mut adam = Adam::new(&Device::from(stream.clone()), Config::adam(0.1).offload(offload))?;
    let param = adam.add::<f32>("w", len)?;
    Ok((adam, param))
}

fn slices_step_on_each_kind_of_stream(_: &Gpu) -> Result<()> {
    for offload in [false, true] {
        let [legacy, per_thread, created] = [make_context()?, make_context()?, make_context()?];
        for stream in
            [legacy.default_stream(), per_thread.per_thread_stream(), created.new_stream()?]
        {
            let (mut adam, param) = make_adam(&stream, offload, LEN)?;
            let mut weight = stream.clone_htod(&[1f32; LEN])?;
            let grad = stream.clone_htod(&[bf16::from_f32(0.5); LEN])?;
            adam.step([param.with(&mut weight, &grad)])?;
            assert_all_near(&stream.clone_dtoh(&weight)?, 0.9);
            assert_all_near(&adam.exp_avg(param)?, 0.05);
        }
    }
    Ok(())
}

fn unaligned_views_leave_adjacent_elements_unchanged(_: &Gpu) -> Result<()> {
    let stream = make_context()?.new_stream()?;
    for offload in [false, true] {
        let (mut adam, a_param) = make_adam(&stream, offload, 2100)?;
        let b_param = adam.add::<f32>("b", 2000)?;
        let mut weights = stream.clone_htod(&[1f32; LEN])?;
        let grads = stream.clone_htod(&[0.5f32; LEN])?;
        let mut view = weights.slice_mut(3..4103);
        let (mut a_weight, mut b_weight) = view.split_at_mut(2100);
        // Gradients are read-only, so their views may overlap.
        let (a_grad, b_grad) = (grads.slice(1..2101), grads.slice(6..2006));
        adam.step([a_param.with(&mut a_weight, &a_grad), b_param.with(&mut b_weight, &b_grad)])?;

        let weights = stream.clone_dtoh(&weights)?;
        assert_all_near(&weights[3..4103], 0.9);
        assert!(weights[..3].iter().chain(&weights[4103..]).all(|&weight| weight == 1.0));
        assert_eq!(stream.clone_dtoh(&grads)?, [0.5; LEN]);
    }
    Ok(())
}

fn buffers_are_ordered_across_optimizers_and_streams(gpu: &Gpu) -> Result<()> {
    let [mut weight, mut reader_weight] =
        [(); 2].map(|()| Buffer::from_slice(&gpu.device, &[1f32]).unwrap());
    let grad = Buffer::from_slice(&gpu.device, &[0.5f32])?;
    let (mut writer, writer_param) = make_adam(&make_context()?.new_stream()?, false, 1)?;
    let (mut reader, reader_param) = make_adam(&make_context()?.new_stream()?, false, 1)?;
    reader.set_max_grad_norm(Some(f64::INFINITY))?;
    for expected in [0.9, 0.8] {
        writer.step([writer_param.with(&mut weight, &grad)])?;
        let norm = reader.step([reader_param.with(&mut reader_weight, &weight)])?.grad_norm()?;
        assert_all_near(&[norm.unwrap() as f32], expected);
    }
    Ok(())
}

fn failed_wait_for_slice_is_reported(_: &Gpu, mock: &MockDriver) -> Result<()> {
    let context = make_context()?;
    let [writer, step_stream] = [context.new_stream()?, context.new_stream()?];
    let (mut adam, param) = make_adam(&step_stream, false, 1)?;
    let (mut weight, grad) = (writer.clone_htod(&[1f32])?, writer.clone_htod(&[0.5f32])?);
    // Call 0 queries the stream's capture status. Calls 1 to 3 are cudarc's waits.
    for index in 1..4 {
        let (result, failed_call) =
            mock.fail_call(index, || adam.step([param.with(&mut weight, &grad)]).map(drop));
        assert_eq!(failed_call.as_deref(), Some("cuStreamWaitEvent"));
        assert!(matches!(result, Err(Error::Driver { .. })), "{result:?}");
    }
    adam.step([param.with(&mut weight, &grad)])?;
    assert_all_near(&writer.clone_dtoh(&weight)?, 0.9);
    Ok(())
}

/// A second `CudaContext` of the same GPU does not track the streams of the first.
fn unordered_slices_are_rejected(_: &Gpu) -> Result<()> {
    let mut adam = Adam::new(&Device::cuda(0)?, Config::adam(0.1))?;
    let param = adam.add::<f32>("w", LEN)?;
    for ordered in [false, true] {
        let context = make_context()?;
        let stream = if ordered { context.default_stream() } else { context.new_stream()? };
        let mut weight = stream.clone_htod(&[1f32; LEN])?;
        let grad = stream.clone_htod(&[0.5f32; LEN])?;
        let error = adam.step([param.with(&mut weight, &grad)]).err();
        let rejected = matches!(error, Some(Error::Tensor { problem: Problem::Unordered, .. }));
        assert_eq!(rejected, !ordered);
        assert_all_near(&stream.clone_dtoh(&weight)?, if ordered { 0.9 } else { 1.0 });
    }
    Ok(())
}

/// One stream writes, a second steps and a third reads. Only cudarc's events order them.
fn tracked_slices_are_ordered_across_streams(_: &Gpu) -> Result<()> {
    let context = make_context()?;
    let [writer, step_stream, reader] = [(); 3].map(|()| context.new_stream().unwrap());
    for offload in [false, true] {
        let (mut adam, param) = make_adam(&writer, offload, LEN)?;
        let mut weight = writer.clone_htod(&[1f32; LEN])?;
        let mut grad = writer.clone_htod(&[0.5f32; LEN])?;
        adam.step_on(&step_stream, [param.with(&mut weight, &grad)])?;
        writer.memset_zeros(&mut grad)?;
        writer.synchronize()?;
        assert_all_near(&reader.clone_dtoh(&weight)?, 0.9);
        assert_all_near(&adam.exp_avg(param)?, 0.05);
    }
    Ok(())
}

fn gradient_can_be_freed_immediately_after_step(_: &Gpu) -> Result<()> {
    let context = make_context()?;
    let (owner_stream, other_stream) = (context.new_stream()?, context.new_stream()?);
    let (mut adam, param) = make_adam(&owner_stream, false, LEN)?;
    let mut weight = owner_stream.clone_htod(&[1f32; LEN])?;
    for (stream, gradient) in [(&owner_stream, 0.5f32), (&other_stream, -0.5)] {
        let grad = owner_stream.clone_htod(&[gradient; LEN])?;
        adam.step_on(stream, [param.with(&mut weight, &grad)])?;
    }
    owner_stream.synchronize()?;
    assert_all_near(&adam.exp_avg(param)?, -0.005);
    Ok(())
}

/// Both threads use the same handle, but it refers to a different stream on each.
fn steps_on_two_per_thread_streams_are_ordered(_: &Gpu) -> Result<()> {
    let stream = make_context()?.per_thread_stream();
    let (mut adam, param) = make_adam(&stream, false, LEN)?;
    let mut weight = stream.clone_htod(&[1f32; LEN])?;
    let positive_grad = stream.clone_htod(&[0.5f32; LEN])?;
    let negative_grad = stream.clone_htod(&[-0.5f32; LEN])?;
    stream.synchronize()?;

    adam.step([param.with(&mut weight, &positive_grad)])?;
    let second_step = || -> Result<()> {
        adam.step([param.with(&mut weight, &negative_grad)])?;
        Ok(stream.synchronize()?)
    };
    thread::scope(|scope| scope.spawn(second_step).join().unwrap())?;
    assert_all_near(&adam.exp_avg(param)?, -0.005);
    Ok(())
}

fn slice_or_stream_of_another_device_is_rejected(_: &Gpu, _: &MockDriver) -> Result<()> {
    let local_stream = make_context()?.default_stream();
    let foreign_stream = CudaContext::new(1)?.default_stream();
    let (mut adam, param) = make_adam(&local_stream, false, 1)?;
    let mut weight = local_stream.clone_htod(&[1f32])?;
    let grad = local_stream.clone_htod(&[0.5f32])?;
    let foreign_grad = foreign_stream.clone_htod(&[0.5f32])?;

    let error = adam.step([param.with(&mut weight, &foreign_grad)]).unwrap_err();
    let expected = "tensor `w`: the gradient is on CUDA device 1, not on CUDA device 0";
    assert_eq!(error.to_string(), expected);
    let error = adam.step_on(&foreign_stream, [param.with(&mut weight, &grad)]).unwrap_err();
    assert!(matches!(error, Error::Argument(Problem::Device { operand: "stream", .. })), "{error}");

    // cudarc frees a slice on the default stream of whichever context is current.
    foreign_stream.context().bind_to_thread()?;
    drop(foreign_grad);
    assert_eq!((local_stream.clone_dtoh(&weight)?, adam.step_count(param)?), (vec![1.0], 0));
    Ok(())
}
