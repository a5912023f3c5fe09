//! Optimizer state in host memory, with weights and gradients staged through a pinned ring buffer.

use crate::prelude::*;

crate::tests! {
    Gpu(offloaded_steps_equal_resident_steps),
    MockDriver(offload_matches_cpu_with_eager_execution),
    Gpu(host_weights_and_bf16_copies_match_cpu),
    Gpu(per_tensor_clipping_and_ema_match_cpu_in_every_placement),
    Gpu(device_scalars_control_offloaded_steps),
    Gpu(report_counts_rejected_elements_on_cpu_and_gpu),
    Gpu(offloaded_step_reads_gradients_accumulated_on_host),
    MockDriver(warm_offloaded_step_does_not_allocate),
    MockDriver(staging_memory_is_bounded),
    MockDriver(every_wait_is_required),
}

fn make_config() -> Config {
    let scaler = LossScaler { init_scale: 2.0, growth_interval: 30, ..LossScaler::default() };
    Config::default().max_grad_norm(10.0).loss_scale(scaler)
}

/// Sets the size of a ring slot. With a small `tile_count`, batches wrap around the ring, split
/// tensors and span several tensors.
fn with_slot_tiles(tile_count: u32, device: &Device) -> Result<Device> {
    let mut tuning = Tuning::default();
    tuning.offload_tiles = tile_count;
    Ok(device.clone().with_tuning(tuning)?)
}

fn train_model(
    device: &Device,
    config: Config,
    specs: &[TensorSpec],
    step_count: usize,
) -> Result<(StateSnapshot, Option<f64>)> {
    let model = Model::new(device, config, specs, 3)?.train(step_count)?;
    Ok((model.read_state()?, model.adam.report().grad_norm()?))
}

/// Returns the mixed tensor specs twice, once with each placement.
fn make_specs(first: Placement, second: Placement) -> Vec<TensorSpec> {
    [TensorSpec::mixed(first), TensorSpec::mixed(second)].concat()
}

fn offloaded_steps_equal_resident_steps(gpu: &Gpu) -> Result<()> {
    for config in [make_config(), Config::adam(0.1).amsgrad(true).master_weights(false)] {
        let resident = train_model(&gpu.device, config, &make_specs(Resident, Resident), 100)?;
        for (tile_count, second) in [(1, Offloaded), (3, Offloaded), (2, Resident)] {
            let device = with_slot_tiles(tile_count, &gpu.device)?;
            let offloaded = train_model(&device, config, &make_specs(Offloaded, second), 100)?;
            assert_eq!(offloaded, resident, "{tile_count} tiles per slot, second half {second:?}");
        }
    }
    Ok(())
}

/// Deferred execution would hide a copy that overwrites memory that the CPU is still using.
fn offload_matches_cpu_with_eager_execution(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let (device, specs) = (with_slot_tiles(2, &gpu.device)?, make_all_placement_specs());
    let eager = mock.run_eagerly(|| train_model(&device, make_config(), &specs, 5))?;
    assert_eq!(eager, train_model(&Device::cpu(), make_config(), &specs, 5)?);
    Ok(())
}

fn per_tensor_clipping_and_ema_match_cpu_in_every_placement(gpu: &Gpu) -> Result<()> {
    let specs = [make_all_placement_specs(), TensorSpec::mixed(Resident)].concat();
    for config in [make_config(), Config::default()] {
        let config = config.max_tensor_norm(0.05).ema(Some(0.9));
        let actual = train_model(&with_slot_tiles(2, &gpu.device)?, config, &specs, 4)?;
        assert_eq!(actual, train_model(&Device::cpu(), config, &specs, 4)?);
    }
    Ok(())
}

fn make_all_placement_specs() -> Vec<TensorSpec> {
    let placements = [Host, HostWithGpuCopy, OffloadedWithCopy];
    let with_copies = placements.into_iter().flat_map(TensorSpec::mixed);
    let with_copies = with_copies.map(|spec| TensorSpec { dtype: DType::F32, ..spec });
    with_copies.chain(make_specs(Resident, Offloaded)).collect()
}

fn host_weights_and_bf16_copies_match_cpu(gpu: &Gpu) -> Result<()> {
    let (device, all_specs) = (with_slot_tiles(2, &gpu.device)?, make_all_placement_specs());
    let select_specs = |placement| {
        all_specs.iter().copied().filter(|spec| spec.placement == placement).collect::<Vec<_>>()
    };
    for specs in [select_specs(HostWithGpuCopy), select_specs(Host), all_specs.clone()] {
        for config in [make_config(), Config::default()] {
            let actual = train_model(&device, config, &specs, 10)?;
            assert_eq!(actual, train_model(&Device::cpu(), config, &specs, 10)?);
        }
    }
    Ok(())
}

fn device_scalars_control_offloaded_steps(gpu: &Gpu) -> Result<()> {
    let train_model = |device: &Device| -> Result<_> {
        let mut model = Model::new(device, Config::default(), &make_all_placement_specs(), 1)?;
        for scalars @ [_, _, skip] in [[0.1f32, 4.0, 0.0], [0.2, 8.0, 1.0], [0.3, 2.0, 0.0]] {
            let [lr, scale, skip_flag] = scalars.map(|x| Buffer::from_slice(device, &[x]).unwrap());
            let controls = Controls::new().loss_scale(&scale).skip_if(&skip_flag);
            let controls =
                model.adam.groups().fold(controls, |controls, group| controls.lr(group, &lr));
            let (adam, updates) = model.make_updates(0);
            assert_eq!(adam.step_with(controls, updates)?.skipped()?, skip != 0.0);
        }
        Ok(model.read_state()?)
    };
    assert_eq!(train_model(&gpu.device)?, train_model(&Device::cpu())?);
    Ok(())
}

fn report_counts_rejected_elements_on_cpu_and_gpu(gpu: &Gpu) -> Result<()> {
    let mut adam = Adam::new(&gpu.device, Config::adam(0.1))?;
    let group = adam.add_group(|group| group.offload(true))?;
    let (resident, offloaded) = (adam.add::<f32>("a", 3)?, adam.add_to::<f32>(group, "b", 3)?);
    let make_buffer = |values: [f32; 3]| Buffer::from_slice(&gpu.device, &values);
    let (mut weight_a, mut weight_b) = (make_buffer([1.0; 3])?, make_buffer([1.0; 3])?);
    let (one_nan, two_nans) =
        (make_buffer([0.5, 0.5, f32::NAN])?, make_buffer([f32::NAN, 0.5, f32::NAN])?);

    let updates =
        [resident.with(&mut weight_a, &one_nan), offloaded.with(&mut weight_b, &two_nans)];
    assert_eq!(adam.step(updates)?.rejected()?, 3);
    assert_eq!(adam.step([resident.with(&mut weight_a, &one_nan)])?.rejected()?, 1);
    assert_eq!(adam.step([offloaded.with(&mut weight_b, &two_nans)])?.rejected()?, 2);
    Ok(())
}

fn warm_offloaded_step_does_not_allocate(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut model =
        Model::new(&gpu.device, make_config(), &make_all_placement_specs(), 2)?.train(1)?;
    assert_eq!(mock.count_calls(|| Ok(model.run_scheduled_step(1)?))?.allocations, 0);
    Ok(())
}

fn staging_memory_is_bounded(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    // Large enough that a slot size proportional to the model would exceed the bound.
    const LEN: usize = 56 << 20;
    let mut weight = Buffer::<bf16>::zeros(&gpu.device, LEN)?;
    let grad = Buffer::from_slice(&gpu.device, &vec![bf16::ONE; LEN])?;
    let before = mock.get_counts().live;
    let counts = mock.count_calls(|| {
        let config = Config::adam(0.125).offload(true).moments(Moments::Int8);
        let mut adam = Adam::new(&gpu.device, config)?;
        let param = adam.add::<bf16>("w", LEN)?;
        Ok(adam.step([param.with(&mut weight, &grad)]).map(drop)?)
    })?;
    assert!(counts.peak_device_bytes - before.device_bytes < 64 << 20, "{counts:?}");
    assert!(counts.peak_pinned_bytes - before.pinned_bytes < 256 << 20, "{counts:?}");
    assert!(weight.to_vec()?.iter().all(|&weight| weight == bf16::from_f32(-0.125)));
    Ok(())
}

/// Ignores each wait of one step in turn. Each must affect the result, because the previous step is
/// on another stream, the gradient is written asynchronously, and the weights are read immediately.
fn every_wait_is_required(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    const LEN: usize = 16 * 2048;
    let group = make_base_group().offload(true);
    let (first, second) = (Stream::new(gpu)?, Stream::new(gpu)?);

    let run_with_ignored_wait = |wait_index| -> Result<_> {
        let mut stepper = Stepper::new(&gpu.device)?;
        let mut tensor = RawTensor::new(&gpu.device, LEN, group)?;
        // Every batch has distinct values, so that mixing up two batches changes the result.
        tensor.weight.write(&Vec::from_fn(LEN, |index| index as f32 / 1024.0))?;
        let mut async_grad = Buffer::from_slice(&gpu.device, &[-0.5; LEN])?;
        let mut weight_snapshot = Buffer::zeros(&gpu.device, LEN)?;

        tensor.step(&mut stepper, first.step_options())?;
        second.copy_async(&mut tensor.grad, &mut async_grad);
        let (result, ignored_call) =
            mock.ignore_wait(wait_index, || tensor.step(&mut stepper, second.step_options()));
        result?;
        second.copy_async(&mut weight_snapshot, &mut tensor.weight);
        second.synchronize();
        Ok(((weight_snapshot.to_vec()?, tensor.exp_avg.to_vec()?), ignored_call))
    };

    let (expected, _) = run_with_ignored_wait(u64::MAX)?;
    assert_all_near(&expected.1, -0.005);
    let (mut required_count, mut redundant) = (0, Vec::new());
    for wait_index in 0.. {
        match run_with_ignored_wait(wait_index)? {
            (_, None) => break,
            (result, Some(name)) if result == expected => redundant.push((wait_index, name)),
            _ => required_count += 1,
        }
    }
    // One wait each for the previous step and the caller's stream, one for each of 8 batches, one
    // for each of the 4 batches that reuse a slot, and one for the last upload.
    assert_eq!(required_count, 2 + 8 + 4 + 1, "redundant waits: {redundant:?}");
    // On HIP, the last wait forwards the step's completion to an internal stream, for later steps.
    if gpu.backend.name() == "hip" {
        assert_eq!(redundant.pop(), Some((required_count + 1, "hipStreamWaitEvent".into())));
    }
    // This wait follows the download of the step decision to pageable memory. That copy blocks in
    // current drivers and in the mock driver, but the documentation does not guarantee it.
    assert_matches!(&redundant[..], [(2, name)] if name.ends_with("StreamSynchronize"));
    Ok(())
}

/// Simulates released gradients: each is accumulated on the host, and the step reads the sum.
fn offloaded_step_reads_gradients_accumulated_on_host(gpu: &Gpu) -> Result<()> {
    const LEN: usize = 11 * 2048 + 5;
    let train_model = |device: &Device| -> Result<_> {
        let (mut stepper, mut sum) = (Stepper::new(device)?, vec![f32::NAN; LEN]);
        for micro_batch in 0..3 {
            let values = Vec::from_fn(LEN, |i| bf16::from_f32((i % 251 + micro_batch) as f32));
            let mut grad = Buffer::from_slice(device, &values)?;
            let grad = Array { address: grad.address(), dtype: DType::Bf16, on_host: false };
            let sum = sum.as_mut_ptr().expose_provenance();
            let addends = &[Addend { len: LEN, grad, sum, first: micro_batch == 0 }];
            // SAFETY: both arrays have `LEN` elements of the given type, and outlive the call.
            unsafe { stepper.add_on_host(&Accumulation { addends, ..Default::default() }) }?;
        }
        assert!(sum.iter().enumerate().all(|(index, &sum)| sum == (3 * (index % 251) + 3) as f32));

        let mut adam = Adam::new(device, make_config().max_tensor_norm(5.0).offload(true))?;
        let param = adam.add::<bf16>("w", LEN)?;
        let mut weight = Buffer::from_slice(device, &[bf16::ZERO; LEN])?;
        let norm = adam.step([param.with(&mut weight, &sum)])?.grad_norm()?;
        Ok((weight.to_vec()?, norm))
    };
    assert_eq!(train_model(&with_slot_tiles(2, &gpu.device)?)?, train_model(&Device::cpu())?);
    Ok(())
}
