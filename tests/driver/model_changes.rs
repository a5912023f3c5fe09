//! Driver calls and injected failures in tensor removal, state conversion and accumulation.

use crate::prelude::*;

crate::tests! {
    MockDriver(removing_tensor_frees_device_memory),
    MockDriver(failed_conversion_leaves_state_unchanged),
    MockDriver(failed_removal_preserves_other_tensors),
    MockDriver(warm_accumulation_does_not_sync_or_allocate),
    MockDriver(failed_accumulation_is_not_counted_twice),
}

fn make_trained_model(device: &Device, lengths: &[usize]) -> Result<Model> {
    let specs: Vec<_> = lengths.iter().map(|&len| TensorSpec::f32(len, Resident)).collect();
    let mut model = Model::new(device, Config::default(), &specs, 1)?;
    model.step(0)?;
    Ok(model)
}

fn removing_tensor_frees_device_memory(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut model = make_trained_model(&gpu.device, &[50_000, 70_000])?;
    let before = mock.get_counts().live.device_bytes;
    model.adam.remove(model.adam.param("t1"))?;
    assert!(before - mock.get_counts().live.device_bytes >= 8 * 70_000);
    Ok(())
}

fn failed_conversion_leaves_state_unchanged(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let convert = |adam: &mut Adam| {
        adam.set_group(adam.default_group(), |group| {
            group.moments(Moments::Int8).offload(Offload::Mapped)
        })
    };
    let mut model = make_trained_model(&Device::cpu(), &[70, 9])?;
    let old_state = model.read_state()?;
    convert(&mut model.adam)?;
    let new_state = model.read_state()?;
    mock.for_each_call_index(|index| {
        let mut model = make_trained_model(&gpu.device, &[70, 9])?;
        let (result, failed_call) = mock.fail_call(index, || convert(&mut model.adam));
        let expected = if result.is_ok() { &new_state } else { &old_state };
        ensure!(model.read_state()? == *expected, "wrong state after {failed_call:?} failed");
        model.step(0)?;
        Ok(failed_call.is_some())
    })
}

fn failed_removal_preserves_other_tensors(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    mock.for_each_call_index(|index| {
        let mut adam = Adam::new(&gpu.device, Config::default().ema(Some(0.5)))?;
        let (kept, large) = (adam.add::<f32>("kept", 3)?, adam.add::<f32>("large", 30_000)?);
        let upload = |value: f32, len| Buffer::from_slice(&gpu.device, &vec![value; len]);
        let (mut weight, grad) = (upload(0.0, 3)?, upload(0.5, 3)?);
        let (mut large_weight, large_grad) = (upload(0.0, 30_000)?, upload(0.5, 30_000)?);
        adam.step([kept.with(&mut weight, &grad), large.with(&mut large_weight, &large_grad)])?;
        let before = adam.exp_avg(kept)?;
        let (result, failed_call) = mock.fail_call(index, || adam.remove([large]));
        ensure!(result.is_ok() == adam.param("large").is_none() && adam.exp_avg(kept)? == before);
        Ok(failed_call.is_some())
    })
}

fn warm_accumulation_does_not_sync_or_allocate(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut adam = Adam::new(&gpu.device, Config::default())?;
    let (mut tensors, grad) = (Vec::new(), Buffer::from_slice(&gpu.device, &[0.5f32; 9])?);
    for index in 0..30 {
        let param = adam.add::<f32>(&format!("t{index}"), 9)?;
        tensors.push((param, Buffer::<f32>::zeros(&gpu.device, 9)?));
    }
    let mut run_iteration = || {
        for _ in 0..2 {
            adam.accumulate(0.5, tensors.iter().map(|(param, _)| param.grad(&grad)))?;
        }
        adam.step_accumulated(tensors.iter_mut().map(|(param, weight)| param.weight_mut(weight)))?;
        Ok(())
    };
    for _ in 0..4 {
        run_iteration()?;
        gpu.device.synchronize()?;
    }
    let counts = mock.count_calls(run_iteration)?;
    assert_eq!((counts.launches, counts.syncs, counts.allocations), (4, 0, 0));
    Ok(())
}

fn failed_accumulation_is_not_counted_twice(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    mock.for_each_call_index(|index| {
        let mut adam = Adam::new(&gpu.device, Config::default().max_grad_norm(9.0))?;
        let (param, grad) = (adam.add::<f32>("t", 1)?, Buffer::from_slice(&gpu.device, &[1f32])?);
        let mut weight = Buffer::<f32>::zeros(&gpu.device, 1)?;
        adam.accumulate(1.0, [param.grad(&grad)])?;
        let (result, failed_call) =
            mock.fail_call(index, || adam.accumulate(1.0, [param.grad(&grad)]));
        let step = adam.step_accumulated([param.weight_mut(&mut weight)]);
        match result {
            Err(Error::Interrupted(_)) => ensure!(matches!(step, Err(Error::Broken))),
            result => ensure!(step?.grad_norm()? == Some(if result.is_ok() { 2.0 } else { 1.0 })),
        }
        Ok(failed_call.is_some())
    })
}
