//! A step is ordered with the other work on the caller's streams, however late that work runs.

use crate::prelude::*;

crate::tests! {
    Gpu(step_waits_for_async_gradient),
    Gpu(offloaded_step_waits_for_async_gradient),
    Gpu(queued_steps_keep_their_addresses_and_learning_rates),
    Gpu(steps_alternate_between_streams),
    Gpu(offloaded_steps_alternate_between_streams),
    Gpu(tables_grow_while_steps_are_queued),
    Gpu(stepper_can_be_dropped_while_steps_are_queued),
}

const LEN: usize = 20_000;

fn make_clipping_step(stream: &Stream) -> Step<'static> {
    Step { max_grad_norm: Some(1e3), ..stream.step_options() }
}

fn check_async_gradient(gpu: &Gpu, group: Group) -> Result<()> {
    let (mut stepper, stream) = (Stepper::new(&gpu.device)?, Stream::new(gpu)?);
    // The second iteration is warm, so it makes no allocation that could synchronize implicitly.
    for _ in 0..2 {
        let mut tensor = RawTensor::new(&gpu.device, LEN, group)?;
        let mut async_grad = std::mem::replace(&mut tensor.grad, Buffer::zeros(&gpu.device, LEN)?);
        let mut weight_snapshot = Buffer::zeros(&gpu.device, LEN)?;

        stream.stall();
        stream.copy_async(&mut tensor.grad, &mut async_grad);
        tensor.step(&mut stepper, make_clipping_step(&stream))?;
        stream.copy_async(&mut weight_snapshot, &mut tensor.weight);
        stream.synchronize();

        assert_all_near(&weight_snapshot.to_vec()?, 0.9);
        assert_all_near(&tensor.exp_avg.to_vec()?, 0.05);
    }
    Ok(())
}

fn step_waits_for_async_gradient(gpu: &Gpu) -> Result<()> {
    check_async_gradient(gpu, make_base_group())
}

fn offloaded_step_waits_for_async_gradient(gpu: &Gpu) -> Result<()> {
    check_async_gradient(gpu, make_base_group().offload(true))
}

/// Runs 100 steps round-robin on `streams`, each with a new gradient address and learning rate. The
/// result must match the CPU's.
fn check_queued_steps(gpu: &Gpu, group: Group, streams: &[Stream]) -> Result<()> {
    let train_model = |device: &Device, streams: &[Stream]| -> Result<_> {
        let mut stepper = Stepper::new(device)?;
        let mut tensor = RawTensor::new(device, LEN, group)?;
        let make_gradient = |index| Buffer::from_slice(device, &[(index as f32).cos(); LEN]);
        let mut grads = (0..100).map(make_gradient).collect::<Result<Vec<_>, _>>()?;
        for (step_index, grad) in grads.iter_mut().enumerate() {
            let mut options = Step { max_grad_norm: Some(50.0), ..Step::default() };
            if let Some(stream_index) = step_index.checked_rem(streams.len()) {
                if step_index % 7 == 1 {
                    streams[stream_index].stall();
                }
                options.stream = Some(streams[stream_index].handle);
            }
            std::mem::swap(&mut tensor.grad, grad);
            tensor.group.lr = 0.1 / (step_index + 1) as f64;
            tensor.step(&mut stepper, options)?;
        }
        Ok((stepper.outcome()?, tensor.read_step_count()?, tensor.read_values()?))
    };
    assert!(train_model(&gpu.device, streams)? == train_model(&Device::cpu(), &[])?);
    Ok(())
}

fn queued_steps_keep_their_addresses_and_learning_rates(gpu: &Gpu) -> Result<()> {
    check_queued_steps(gpu, make_base_group(), &[Stream::new(gpu)?])
}

fn steps_alternate_between_streams(gpu: &Gpu) -> Result<()> {
    check_queued_steps(gpu, make_base_group(), &[Stream::new(gpu)?, Stream::new(gpu)?])
}

fn offloaded_steps_alternate_between_streams(gpu: &Gpu) -> Result<()> {
    let group = make_base_group().offload(true);
    check_queued_steps(gpu, group, &[Stream::new(gpu)?, Stream::new(gpu)?])
}

fn tables_grow_while_steps_are_queued(gpu: &Gpu) -> Result<()> {
    let train_model = |device: &Device| -> Result<_> {
        let specs = [TensorSpec::f32(3, Resident); 600];
        let mut model = Model::new(device, make_clip_config(), &specs, 1)?;
        for tensor_count in [1, 2, 150, 1, 600, 3] {
            let (adam, updates) = model.make_updates(0);
            adam.step(updates.take(tensor_count))?;
        }
        Ok(model.read_state()?)
    };
    assert_eq!(train_model(&gpu.device)?, train_model(&Device::cpu())?);
    Ok(())
}

fn stepper_can_be_dropped_while_steps_are_queued(gpu: &Gpu) -> Result<()> {
    for group in [make_base_group(), make_base_group().offload(true)] {
        let (mut tensor, stream) = (RawTensor::new(&gpu.device, LEN, group)?, Stream::new(gpu)?);
        let mut stepper = Stepper::new(&gpu.device)?;
        stream.stall();
        tensor.step(&mut stepper, make_clipping_step(&stream))?;
        stepper.poll()?;
        drop(stepper);
        assert_all_near(&tensor.weight.to_vec()?, 0.9);
    }
    Ok(())
}
