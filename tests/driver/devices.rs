//! Multiple devices and multiple threads.

use crate::prelude::*;

crate::tests! {
    Gpu(invalid_ordinal_is_rejected),
    Gpu(host_memory_is_rejected),
    MockDriver(memory_of_another_device_is_rejected),
    MockDriver(devices_of_one_context_share_their_kernels),
    MockDriver(current_device_is_preserved),
    Gpu(threads_step_concurrently),
}

fn invalid_ordinal_is_rejected(gpu: &Gpu) -> Result<()> {
    let error = gpu.backend.open(999).unwrap_err();
    assert_matches!(error, Error::Unavailable { reason, .. } if reason.contains("999"));
    Ok(())
}

/// Puts the gradient of the last of 100 tensors on `other_device`. The step must change nothing,
/// and return an error that names that device as `expected_name`.
fn check_gradient_is_rejected(gpu: &Gpu, other_device: &Device, expected_name: &str) -> Result<()> {
    let mut adam = Adam::new(&gpu.device, Config::adam(0.1))?;
    let mut tensors = Vec::new();
    for index in 0..100 {
        let grad_device = if index == 99 { other_device } else { &gpu.device };
        let param = adam.add::<f32>(&format!("t{index}"), 1)?;
        let weight = Buffer::from_slice(&gpu.device, &[1f32])?;
        tensors.push((param, weight, Buffer::from_slice(grad_device, &[0.5f32])?));
    }

    let updates = tensors.iter_mut().map(|(param, weight, grad)| param.with(weight, grad));
    match adam.step(updates).unwrap_err() {
        Error::Tensor { name, problem: Problem::Device { operand, found: actual, .. }, .. } => {
            assert_eq!((name.as_deref(), operand), (Some("t99"), "gradient"));
            assert!(actual.ends_with(expected_name), "{actual}");
        }
        error => panic!("{error}"),
    }
    for (param, weight, _) in &tensors {
        assert_eq!((weight.to_vec()?, adam.step_count(*param)?), (vec![1.0], 0));
    }

    let (param, weight, grad) = &mut tensors[0];
    adam.step([param.with(weight, grad)])?;
    assert_all_near(&weight.to_vec()?, 0.9);
    Ok(())
}

fn host_memory_is_rejected(gpu: &Gpu) -> Result<()> {
    check_gradient_is_rejected(gpu, &Device::cpu(), "the host")
}

fn memory_of_another_device_is_rejected(gpu: &Gpu, _: &MockDriver) -> Result<()> {
    check_gradient_is_rejected(gpu, &gpu.backend.open(1)?, "device 1")
}

fn devices_of_one_context_share_their_kernels(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let get_module_count = || mock.get_counts().live.modules;
    let before = get_module_count();
    let _same_device = gpu.backend.open(0)?;
    assert_eq!(get_module_count(), before);
    let _second_device = gpu.backend.open(1)?;
    assert_eq!(get_module_count(), before + 1);
    Ok(())
}

fn make_trained_model(device: &Device) -> Result<Model> {
    let specs = [TensorSpec::f32(5000, Resident), TensorSpec::f32(5000, Offloaded)];
    Ok(Model::new(device, make_clip_config(), &specs, 3)?.train(10)?)
}

/// Frameworks such as PyTorch use the driver's current device as their current device.
fn current_device_is_preserved(gpu: &Gpu, _: &MockDriver) -> Result<()> {
    let original_device = gpu.backend.get_current_device();
    let second_device = gpu.backend.open(1)?;
    assert_eq!(gpu.backend.get_current_device(), original_device, "after opening device 1");
    let model = make_trained_model(&second_device)?;
    assert_eq!(model.read_state()?, make_trained_model(&Device::cpu())?.read_state()?);
    assert_eq!(gpu.backend.get_current_device(), original_device, "after using device 1");
    drop((model, second_device));
    assert_eq!(gpu.backend.get_current_device(), original_device, "after closing device 1");
    Ok(())
}

/// A new thread has no current context. Each model is also read and dropped on a different thread
/// from the one that created it.
fn threads_step_concurrently(gpu: &Gpu) -> Result<()> {
    let (device, expected) = (&gpu.device, make_trained_model(&Device::cpu())?.read_state()?);
    thread::scope(|scope| {
        for thread in [(); 4].map(|()| scope.spawn(|| make_trained_model(device))) {
            assert_eq!(thread.join().unwrap()?.read_state()?, expected);
        }
        Ok(())
    })
}
