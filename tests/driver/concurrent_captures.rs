//! Use of the crate during a capture on a stream that is unknown to it, such as PyTorch's.
//!
//! The capture must stay valid. On the mock driver, the harness also checks for leaks.

use std::cell::RefCell;

use crate::prelude::*;

crate::tests! {
    Gpu(drop_optimizer_with_queued_steps),
    Gpu(drop_stepper_with_queued_poll),
    Gpu(drop_stepper_with_queued_replay),
    Gpu(use_stepper_while_its_last_stream_captures),
    MockDriver(drop_last_reference_to_gpu),
    Gpu(read_and_write_second_device_of_same_context),
    Gpu(create_and_grow_stepper_on_another_stream),
    Gpu(abort_step_after_failed_reduction) on cuda,
}

/// Runs `operation` on the result of `prepare` during a capture: once on the capturing thread, and
/// once on another thread. Then checks that the graph replays the captured copy.
fn run_during_capture<T: Send>(
    gpu: &Gpu,
    prepare: impl Fn() -> Result<T>,
    operation: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let stream = Stream::new(gpu)?;
    for same_thread in [true, false] {
        let mut source = Buffer::from_slice(&gpu.device, &[7f32])?;
        let (mut destination, prepared) = (Buffer::zeros(&gpu.device, 1)?, prepare()?);
        let graph = stream.capture(|| {
            stream.copy_async(&mut destination, &mut source);
            match same_thread {
                true => operation(prepared),
                false => thread::scope(|scope| scope.spawn(|| operation(prepared)).join().unwrap()),
            }
        })?;
        // SAFETY: both buffers are alive.
        unsafe { stream.replay(&graph) };
        assert_eq!(destination.to_vec()?, [7.0]);
    }
    Ok(())
}

fn drop_value<T>(_: T) -> Result<()> {
    Ok(())
}

/// Resident tensors leave table uploads queued, and offloaded tensors leave weight uploads queued.
fn make_trained_model(device: &Device, placement: Placement) -> Result<Model> {
    Ok(Model::new(device, make_clip_config(), &TensorSpec::mixed(placement), 2)?.train(3)?)
}

fn drop_optimizer_with_queued_steps(gpu: &Gpu) -> Result<()> {
    [Resident, Offloaded].into_iter().try_for_each(|placement| {
        run_during_capture(gpu, || make_trained_model(&gpu.device, placement), drop_value)
    })
}

fn drop_stepper_with_queued_poll(gpu: &Gpu) -> Result<()> {
    run_during_capture(gpu, || queue_step_and_poll(&gpu.device), drop_value)
}

fn drop_stepper_with_queued_replay(gpu: &Gpu) -> Result<()> {
    let (stream, group) = (Stream::new(gpu)?, make_base_group());
    let tensor = RefCell::new(RawTensor::new(&gpu.device, 9, group)?);
    let prepare = || {
        let mut stepper = Stepper::new(&gpu.device)?;
        let options = Step { capturable: true, ..stream.step_options() };
        let graph = stream.capture(|| tensor.borrow_mut().step(&mut stepper, options))?;
        // SAFETY: the tensor outlives the replay, which freeing the stepper's tables waits for.
        unsafe { stream.replay(&graph) };
        Ok(stepper)
    };
    run_during_capture(gpu, prepare, drop_value)?;
    assert_all_near(&tensor.borrow().weight.to_vec()?, 0.8);
    Ok(())
}

/// HIP associates an event with the stream that recorded it, even if that was before the capture.
fn use_stepper_while_its_last_stream_captures(gpu: &Gpu) -> Result<()> {
    let (capturing, other, group) = (Stream::new(gpu)?, Stream::new(gpu)?, make_base_group());

    // Five steps with different learning rates wrap around the ring of table upload slots.
    for later_step_count in [0, 5] {
        let mut tensor = RawTensor::new(&gpu.device, 9, group)?;
        let mut stepper = Stepper::new(&gpu.device)?;
        tensor.step(&mut stepper, capturing.step_options())?;
        let _graph = capturing.capture(|| -> Result<()> {
            stepper.poll()?;
            assert!(!stepper.outcome()?.skipped);
            for step_index in 0..later_step_count {
                tensor.group.lr = step_index as f64;
                tensor.step(&mut stepper, other.step_options())?;
            }
            drop_value(stepper)
        })?;
        assert_eq!(tensor.read_step_count()?, 1 + later_step_count);
    }
    Ok(())
}

/// The drop also unloads the kernels and releases the context.
fn drop_last_reference_to_gpu(gpu: &Gpu, _: &MockDriver) -> Result<()> {
    let prepare = || make_trained_model(&gpu.backend.open(1)?, Resident);
    run_during_capture(gpu, prepare, drop_value)
}

fn read_and_write_second_device_of_same_context(gpu: &Gpu) -> Result<()> {
    let other = gpu.backend.open(0)?;
    let path = NamedTempFile::new()?.into_temp_path();
    let prepare = || {
        let mut model = make_trained_model(&other, Resident)?;
        let param = model.adam.add::<f32>("last", 1)?;
        let mut weight = Buffer::from_slice(&other, &[1f32])?;
        let grad = Buffer::from_slice(&other, &[0.5f32])?;
        model.adam.set_lr(0.5)?;
        model.adam.step([param.with(&mut weight, &grad)])?;
        Ok((model, param, weight, grad))
    };
    run_during_capture(gpu, prepare, |(mut model, param, mut weight, _grad)| {
        assert_all_near(&weight.to_vec()?, 0.495);
        weight.write(&[3.0])?;
        assert_eq!(weight.to_vec()?, [3.0]);
        assert_eq!(model.adam.report().grad_norm()?, Some(0.5));
        model.adam.save(&path)?;
        model.adam.load(&path)?;
        assert_eq!(model.adam.step_count(param)?, 1);
        Ok(())
    })
}

/// The second offloaded step needs a larger pinned ring buffer than the first.
fn create_and_grow_stepper_on_another_stream(gpu: &Gpu) -> Result<()> {
    let step_stream = Stream::new(gpu)?;
    let options = step_stream.step_options();
    for group in [make_base_group(), make_base_group().offload(true)] {
        let make_tensor = |len| RawTensor::new(&gpu.device, len, group);
        let prepare = || Ok([make_tensor(9)?, make_tensor(50_000)?]);
        run_during_capture(gpu, prepare, |mut tensors| {
            let mut stepper = Stepper::new(&gpu.device)?;
            for tensor in &mut tensors {
                tensor.step(&mut stepper, options)?;
                stepper.poll()?;
            }
            assert!(!stepper.outcome()?.skipped);
            Ok(())
        })?;
    }
    Ok(())
}

/// CUDA only: on HIP, `Adam` has only the default stream, and using that invalidates any capture.
fn abort_step_after_failed_reduction(gpu: &Gpu) -> Result<()> {
    let prepare = || make_trained_model(&gpu.device, Resident);
    run_during_capture(gpu, prepare, |mut model| {
        let controls = Controls::new().reduce_norm(|_| Err("all-reduce failed".into()));
        let (adam, updates) = model.make_updates(0);
        assert!(matches!(adam.step_with(controls, updates), Err(Error::Reduce(_))));
        Ok(())
    })
}
