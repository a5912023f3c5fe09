//! Counts of launches, synchronizations, copies and allocations, for any number of tensors.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use crate::prelude::*;

crate::tests! {
    MockDriver(launch_count_is_independent_of_tensor_count),
    MockDriver(warm_step_does_not_sync_or_allocate),
    MockDriver(only_changed_tables_are_uploaded),
    MockDriver(host_syncs_only_when_upload_ring_is_full),
    MockDriver(report_syncs_only_when_read),
    MockDriver(polling_does_not_sync),
    MockDriver(memory_overhead_is_bounded),
}

thread_local! {
    static HEAP_ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct CountingAllocator;

// SAFETY: both methods forward to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_ALLOCATIONS.set(HEAP_ALLOCATIONS.get() + 1);
        // SAFETY: the caller meets the preconditions, which are the same for `System`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller meets the preconditions, which are the same for `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Returns `tensor_count` short tensors that cycle through all dtypes and moment formats.
fn make_specs(tensor_count: usize) -> Vec<TensorSpec> {
    let specs = TensorSpec::mixed(Resident).into_iter().cycle().take(tensor_count);
    specs.map(|spec| TensorSpec { len: 40, ..spec }).collect()
}

/// Returns a model that has completed one step with the first of its two gradients.
fn make_warm_model(gpu: &Gpu, config: Config, specs: &[TensorSpec]) -> Result<Model> {
    let mut model = Model::new(&gpu.device, config, specs, 2)?;
    model.step(0)?;
    gpu.device.synchronize()?;
    Ok(model)
}

/// A step launches `norm` if it needs it, `prepare`, and one `update` for each moment format.
fn launch_count_is_independent_of_tensor_count(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let (unscaled, clipped) = (Config::default(), make_clip_config());
    let scaled = unscaled.loss_scale(LossScaler::default());
    let configs = [(unscaled, 0), (clipped, 1), (scaled, 1), (scaled.max_grad_norm(1.0), 1)];
    let int8_specs =
        make_specs(300).into_iter().map(|spec| TensorSpec { moments: Moments::Int8, ..spec });
    let models =
        [(make_specs(1), 1), (int8_specs.collect(), 1), (make_specs(6), 2), (make_specs(300), 3)];
    for (specs, format_count) in models {
        for (config, norm_launches) in configs {
            let expected = norm_launches + 1 + format_count;
            let mut model = Model::new(&gpu.device, config, &specs, 1)?;
            for _cold_then_warm in 0..2 {
                let launches = mock.count_calls(|| Ok(model.step(0)?))?.launches;
                assert_eq!(launches, expected, "{} tensors, {config:?}", specs.len());
            }
        }
    }
    Ok(())
}

fn warm_step_does_not_sync_or_allocate(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let config =
        make_clip_config().loss_scale(LossScaler::default()).max_tensor_norm(0.5).ema(Some(0.9));
    let mut model = make_warm_model(gpu, config, &make_specs(30))?;
    let heap_allocations = HEAP_ALLOCATIONS.get();
    let counts = mock.count_calls(|| {
        model.run_scheduled_step(1)?;
        Ok((0..100).try_for_each(|_| model.step(1))?)
    })?;
    assert_eq!(HEAP_ALLOCATIONS.get(), heap_allocations);
    assert_eq!((counts.syncs, counts.allocations), (0, 0));
    assert_eq!((counts.pageable_copies, counts.downloads), (0, 0));
    Ok(())
}

fn only_changed_tables_are_uploaded(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut model = make_warm_model(gpu, make_clip_config(), &make_specs(300))?;
    let mut count_uploads = |lr: f64, grad_index: usize| -> Result<_> {
        model.adam.set_lr(lr)?;
        let counts = mock.count_calls(|| Ok(model.step(grad_index)?))?;
        Ok((counts.uploads, counts.uploaded_bytes))
    };
    assert_eq!(count_uploads(Config::default().group.lr, 0)?, (0, 0));
    let (groups, descriptors) = (count_uploads(0.5, 0)?, count_uploads(0.5, 1)?);
    assert!(groups.0 == 1 && groups.1 < 300, "new lr: {groups:?}");
    assert!(descriptors.0 == 1 && descriptors.1 > 300 * 8, "new gradients: {descriptors:?}");
    assert_eq!(count_uploads(0.25, 0)?.1, groups.1 + descriptors.1);
    assert_eq!(count_uploads(0.25, 0)?, (0, 0));
    Ok(())
}

fn host_syncs_only_when_upload_ring_is_full(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    const RING_SLOT_COUNT: usize = 4;
    let mut model = make_warm_model(gpu, make_clip_config(), &make_specs(9))?;
    // Each round reuses the slots that the previous round filled, whose uploads have completed.
    for round in 0..3 {
        let mut step_counts = (round * 10 + 1..)
            .map(|index| mock.count_calls(|| Ok(model.run_scheduled_step(index)?)));
        for counts in step_counts.by_ref().take(RING_SLOT_COUNT) {
            assert_eq!(counts?.syncs, 0);
        }
        for counts in step_counts.take(RING_SLOT_COUNT + 1) {
            assert_eq!(counts.map(|counts| (counts.syncs, counts.allocations))?, (1, 0));
        }
        gpu.device.synchronize()?;
    }
    Ok(())
}

fn report_syncs_only_when_read(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut model = make_warm_model(gpu, make_clip_config(), &make_specs(9))?;
    assert_eq!(mock.count_calls(|| Ok(model.step(0)?))?.syncs, 0);
    let report = model.adam.report();
    let read_report = || {
        assert!(report.grad_norm()?.is_some_and(|norm| norm > 0.0) && !report.skipped()?);
        Ok(())
    };
    assert_eq!(mock.count_calls(read_report)?.downloads, 1);
    assert_eq!(mock.count_calls(read_report)?.calls, 0);
    Ok(())
}

fn polling_does_not_sync(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    let mut stepper = Stepper::new(&gpu.device)?;
    let mut tensor = RawTensor::new(&gpu.device, 2, make_base_group())?;
    tensor.grad.write(&[0.5, f32::NAN])?;
    let mut rejected = Vec::new();
    for synchronize_after_step in [false, false, true, true, true] {
        let counts = mock.count_calls(|| {
            tensor.step(&mut stepper, Step::default())?;
            rejected.push(stepper.poll()?.map(|outcome| outcome.total_rejected));
            Ok(())
        })?;
        assert_eq!((counts.syncs, counts.pageable_copies), (0, 0));
        if synchronize_after_step {
            gpu.device.synchronize()?;
        }
    }
    // The first download runs after any of the first three steps.
    assert!(matches!(rejected[..], [None, None, None, Some(1..=3), Some(4)]), "{rejected:?}");
    Ok(())
}

fn memory_overhead_is_bounded(gpu: &Gpu, mock: &MockDriver) -> Result<()> {
    const TENSOR_COUNT: u64 = 2000;
    const LEN: u64 = 769;
    let specs = [TensorSpec::f32(LEN as usize, Resident); TENSOR_COUNT as usize];
    let before = mock.get_counts().live;
    let train_model =
        || Model::new(&gpu.device, make_clip_config(), &specs, 1)?.train(10).map(drop);
    let counts = mock.count_calls(|| Ok(train_model()?))?;
    let peak_bytes = counts.peak_device_bytes + counts.peak_pinned_bytes;
    let array_bytes = TENSOR_COUNT * LEN * 4 * size_of::<f32>() as u64;
    let overhead_bytes = peak_bytes - before.device_bytes - before.pinned_bytes - array_bytes;
    assert!(overhead_bytes < (1 << 20) + TENSOR_COUNT * 1024, "{overhead_bytes} bytes of overhead");
    Ok(())
}
