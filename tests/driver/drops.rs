//! Each resource is released only after the steps that use it have completed.
//!
//! The mock driver's frees and unloads do not wait for steps, so a missing wait is a fault.

use crate::prelude::*;

crate::tests! {
    MockDriver(module_unload_waits_for_queued_step) on cuda,
    Gpu(optimizer_drop_waits_for_queued_step),
    Gpu(buffer_drop_waits_for_queued_step),
    Gpu(stepper_drop_waits_for_queued_poll),
    Gpu(aborted_first_step_leaves_no_queued_work),
}

/// Uses device 1, because the harness keeps the kernels of device 0 loaded.
fn module_unload_waits_for_queued_step(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let module_count = mock.get_counts().live.modules;
    {
        let stream = CudaContext::new(1)?.new_stream()?;
        let mut adam = Adam::new(&Device::from(stream.clone()), Config::adam(0.1))?;
        let param = adam.add::<f32>("w", 1)?;
        let (mut weight, grad) = (stream.clone_htod(&[1f32])?, stream.clone_htod(&[0.5f32])?);
        adam.step([param.with(&mut weight, &grad)])?;
        drop(adam);
        assert_eq!(mock.get_counts().live.modules, module_count);
        assert_all_near(&stream.clone_dtoh(&weight)?, 0.9);
    }
    gpu.backend.make_current(&gpu.device);
    Ok(())
}

fn queue_first_step(device: &Device) -> Result<ScalarModel> {
    let mut model = ScalarModel::new(device, Config::adam(0.1))?;
    model.step_with(Controls::new())?;
    Ok(model)
}

fn optimizer_drop_waits_for_queued_step(gpu: &Gpu) -> Result<()> {
    let model = queue_first_step(&gpu.device)?;
    drop(model.adam);
    assert_all_near(&model.weight.to_vec()?, 0.9);
    Ok(())
}

fn buffer_drop_waits_for_queued_step(gpu: &Gpu) -> Result<()> {
    for address_taken in [false, true] {
        let mut model = queue_first_step(&gpu.device)?;
        if address_taken {
            model.grad.address();
        }
        drop(model.grad);
        assert_all_near(&model.weight.to_vec()?, 0.9);
    }
    Ok(())
}

fn stepper_drop_waits_for_queued_poll(gpu: &Gpu) -> Result<()> {
    let (stepper, tensor) = queue_step_and_poll(&gpu.device)?;
    drop(stepper);
    assert_all_near(&tensor.weight.to_vec()?, 0.9);
    Ok(())
}

/// The norm kernel is already queued when the reduction fails, and the failure frees the new state.
fn aborted_first_step_leaves_no_queued_work(gpu: &Gpu) -> Result<()> {
    let mut model = ScalarModel::new(&gpu.device, Config::adam(0.1).max_grad_norm(1.0))?;
    let controls = Controls::new().reduce_norm(|_| Err("all-reduce failed".into()));
    assert_matches!(model.step_with(controls), Err(Error::Reduce(_)));
    drop((model.grad, model.adam));
    gpu.device.synchronize()?;
    assert_eq!(model.weight.to_vec()?, [1.0]);
    Ok(())
}
