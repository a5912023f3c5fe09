//! Injects a failure into each driver call in turn. The error must describe the optimizer's state
//! correctly, and nothing may leak.

use crate::prelude::*;

crate::tests! {
    MockDriver(failure_during_startup_or_shutdown),
    MockDriver(failure_in_first_step),
    MockDriver(failure_in_warm_step),
    MockDriver(failure_in_warm_resident_step),
    MockDriver(failure_during_read_or_save),
    MockDriver(failure_during_load),
    MockDriver(permanent_device_loss),
    MockDriver(out_of_memory_is_recoverable),
}

/// Covers resident and offloaded state, two update launches, and more offload batches than the ring
/// has slots. No tensor has a bf16 copy, because a checkpoint would not restore it.
fn make_specs() -> Vec<TensorSpec> {
    let quantized =
        TensorSpec { len: 70, dtype: DType::Bf16, moments: Moments::Int8, placement: Resident };
    vec![TensorSpec::f32(9, Resident), quantized, TensorSpec::f32(4 * 2048 + 1, Offloaded)]
}

fn train_model(device: &Device, specs: &[TensorSpec], steps: usize) -> fused_adam::Result<Model> {
    let scaler = LossScaler { init_scale: 1.0, growth_interval: 2, ..LossScaler::default() };
    Model::new(device, make_clip_config().loss_scale(scaler), specs, 2)?.train(steps)
}

/// Checks that the error names `failed_call`. Only a cleanup call may fail without an error.
fn check_error<T>(result: &fused_adam::Result<T>, failed_call: Option<&str>) -> Result<()> {
    let cleanup_calls = ["Free", "Destroy", "Unload", "Release", "SetCurrent", "SetDevice"];
    let is_cleanup = |name: &str| cleanup_calls.iter().any(|cleanup| name.contains(cleanup));
    match (result, failed_call) {
        (Ok(_), None) => {}
        (Ok(_), Some(name)) => ensure!(is_cleanup(name), "{name} failed, but the result is Ok"),
        // cudarc's errors do not name the failed call.
        (Err(Error::Unavailable { .. }), Some(_)) => {}
        (Err(error), Some(name)) => ensure!(error.to_string().contains(name), "no {name}: {error}"),
        (Err(error), None) => bail!("no driver call failed, but the result is: {error}"),
    }
    Ok(())
}

/// Like [`check_error`], for an operation that ends by dropping an optimizer. The drop
/// synchronizes, and cannot report a failure.
fn check_error_or_drop<T>(result: &fused_adam::Result<T>, failed_call: Option<&str>) -> Result<()> {
    check_error(result, failed_call.filter(|name| result.is_err() || !name.contains("Synchronize")))
}

/// Uses device 1, because device 0 is already open and would not reload its kernels.
fn failure_during_startup_or_shutdown(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    mock.for_each_call_index(|index| {
        let (result, failed_call) = mock.fail_call(index, || {
            train_model(&gpu.backend.open(1)?, &make_specs()[..1], 0).map(drop)
        });
        check_error_or_drop(&result, failed_call.as_deref())?;
        let is_unavailable = matches!(result, Err(Error::Unavailable { .. }));
        if is_unavailable && failed_call.as_deref() == Some("cuDeviceGetAttribute") {
            // SAFETY: `CudaContext::new` retained the context, and leaks it on this error path.
            unsafe { fused_adam::cudarc::driver::result::primary_ctx::release(1) }?;
        }
        Ok(failed_call.is_some())
    })
}

/// Checks that `model`, which `error` has poisoned, rejects a step and a save. Then loads `path`.
fn recover_from_checkpoint(model: &mut Model, error: &Error, path: &Path) -> Result<()> {
    ensure!(error.to_string().contains("restore both from a checkpoint"));
    ensure!(matches!(model.step(0), Err(Error::Broken)));
    ensure!(matches!(model.adam.save(path), Err(Error::Broken)));
    model.adam.load(path)?;
    Ok(())
}

/// Fails each driver call of the step that follows `step_count` successful steps. Training then
/// recovers as the error instructs, and must match an uninterrupted run on the CPU.
fn check_step_failures(
    gpu: &Gpu,
    mock: &MockDriver,
    specs: &[TensorSpec],
    step_count: usize,
) -> Result<()> {
    let path = NamedTempFile::new()?.into_temp_path();
    let before = train_model(&Device::cpu(), specs, step_count)?;
    before.adam.save(&path)?;
    let expected = train_model(&Device::cpu(), specs, step_count + 2)?;

    let (mut rejected_count, mut poisoned_count) = (0, 0);
    mock.for_each_call_index(|index| {
        let mut model = train_model(&gpu.device, specs, step_count)?;
        let (result, failed_call) = mock.fail_call(index, || model.run_scheduled_step(step_count));
        check_error(&result, failed_call.as_deref())?;
        match &result {
            Ok(()) => {}
            Err(error @ Error::Interrupted(_)) => {
                poisoned_count += 1;
                recover_from_checkpoint(&mut model, error, &path)?;
                model.copy_weights(&before)?;
            }
            Err(_) => rejected_count += 1,
        }
        if result.is_err() {
            model.run_scheduled_step(step_count)?;
        }
        model.run_scheduled_step(step_count + 1)?;
        ensure!(model.read_state()? == expected.read_state()?, "{failed_call:?}: {result:?}");
        ensure!(model.adam.loss_scale()? == expected.adam.loss_scale()?);
        Ok(failed_call.is_some())
    })?;
    ensure!(rejected_count > 0);
    ensure!(poisoned_count > 0);
    Ok(())
}

fn failure_in_first_step(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    check_step_failures(gpu, mock, &make_specs(), 0)
}

fn failure_in_warm_step(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    check_step_failures(gpu, mock, &make_specs(), 5)
}

/// Without offload, the earlier steps are still queued when the call fails.
fn failure_in_warm_resident_step(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    check_step_failures(gpu, mock, &make_specs()[..2], 5)
}

fn failure_during_read_or_save(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let path = NamedTempFile::new()?.into_temp_path();
    let [old_checkpoint, new_checkpoint] = [1, 2].map(|step_count| -> Result<_> {
        let model = train_model(&Device::cpu(), &make_specs(), step_count)?;
        model.adam.save(&path)?;
        Ok((fs::read(&path)?, model.read_state()?))
    });
    let ((old_bytes, _), (new_bytes, expected)) = (old_checkpoint?, new_checkpoint?);

    mock.for_each_call_index(|index| {
        fs::write(&path, &old_bytes)?;
        let model = train_model(&gpu.device, &make_specs(), 2)?;
        let (result, failed_call) = mock.fail_call(index, || {
            model.adam.report().grad_norm()?;
            model.read_state()?;
            model.adam.save(&path)
        });
        check_error(&result, failed_call.as_deref())?;
        ensure!(!matches!(result, Err(Error::Interrupted(_))) && model.read_state()? == expected);
        ensure!(fs::read(&path)? == *if result.is_ok() { &new_bytes } else { &old_bytes });
        Ok(failed_call.is_some())
    })
}

fn failure_during_load(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let path = NamedTempFile::new()?.into_temp_path();
    let saved = train_model(&Device::cpu(), &make_specs(), 3)?;
    saved.adam.save(&path)?;

    for step_count in [0, 1] {
        let unchanged = train_model(&Device::cpu(), &make_specs(), step_count)?.read_state()?;
        mock.for_each_call_index(|index| {
            let mut model = train_model(&gpu.device, &make_specs(), step_count)?;
            let (result, failed_call) = mock.fail_call(index, || model.adam.load(&path).map(drop));
            check_error(&result, failed_call.as_deref())?;
            match &result {
                Ok(()) => {}
                Err(error @ Error::Interrupted(_)) => {
                    recover_from_checkpoint(&mut model, error, &path)?
                }
                Err(error) => {
                    ensure!(model.read_state()? == unchanged, "the state changed despite: {error}");
                    model.adam.load(&path)?;
                }
            }
            model.copy_weights(&saved)?;
            ensure!(model.read_state()? == saved.read_state()?, "{failed_call:?}: {result:?}");
            Ok(failed_call.is_some())
        })?;
    }
    Ok(())
}

/// After a fault on a real GPU, every later call fails, including cleanup calls.
fn permanent_device_loss(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    mock.for_each_call_index(|index| {
        let (result, failed_call) = mock.fail_calls_from(index, || {
            train_model(&gpu.device, &make_specs(), 2)?.adam.report().skipped()
        });
        check_error_or_drop(&result, failed_call.as_deref())?;
        Ok(failed_call.is_some())
    })
}

fn out_of_memory_is_recoverable(gpu: &Gpu, _: &MockDriver) -> Result<()> {
    let error = Buffer::<f32>::zeros(&gpu.device, 1 << 40).unwrap_err();
    assert!(matches!(error, Error::GpuOutOfMemory { .. }), "{error}");
    let read_state = |device: &Device| train_model(device, &make_specs(), 1)?.read_state();
    assert_eq!(read_state(&gpu.device)?, read_state(&Device::cpu())?);
    Ok(())
}
