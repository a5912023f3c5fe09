//! Launches the kernels of a step.

use std::{array, ptr, slice};

use super::context::{Gpu, Queue};
use super::driver::{Handle, Launch, ResourceKind};
use super::tables::{TableAddresses, Tables, as_bytes, upload_for_capture};
use super::{events::Fence, guard::DriverResource};
use crate::error::{Error, Result};
use crate::kernel_abi::{ACCUMULATORS, LaunchRange, MAX_CHUNK_TILES, PACK, Status, TILE_THREADS};
use crate::kernel_abi::{AccumulateArgs, NormArgs, PrepareArgs, ScalingArgs, UpdateArgs};
use crate::math::{non_finite::log_non_finite, norm::Bins};
use crate::plan::{Placement, Plan, Section};
use crate::{dtype::Moments, tuning::Tuning};

/// Runs steps on one GPU. A step calls `begin`, `sum_squares`, `prepare`, `update` and `finish` in
/// that order, and then `wait_if_unfinished` even if one of them failed.
///
/// The unsafe methods require that the plan's step meets the preconditions of `Stepper::begin`.
pub struct Launcher {
    tuning: Tuning,
    /// Device memory for a [`Status`], followed by the default [`Bins`] of the global sum of squares.
    status_buffer: DriverResource,
    tables: Option<Tables>,
    /// Kept until the launcher drops, because the driver does not report when a graph is destroyed.
    captured_tables: Vec<DriverResource>,
    /// Recorded after each eager step. The next step waits for it, since its stream may differ.
    fence: Fence,
    /// Whether work is queued that `fence` does not cover.
    is_unfinished: bool,
    /// The rejected counts and the non-finite log of the tensors that the CPU updates.
    host_status: Status,
    status_poll: StatusPoll,

    /// The stream of the current step.
    pub stream: Handle,
    is_capturing: bool,
    addresses: TableAddresses,
    /// Drops last, because it may hold the last reference to the kernels. By then, freeing
    /// `captured_tables` has waited for any queued replay.
    pub queue: Queue,
}

/// The sums of squares of the gradients that are in host memory.
pub struct HostSums {
    pub global: Bins,
    pub per_tensor: Vec<Bins>,
}

/// An asynchronous device-to-host copy of the status.
struct StatusPoll {
    stream: DriverResource,
    pinned: DriverResource,
    event: DriverResource,
    /// `Launcher::host_status` at the time that the copy was queued, or `None` if none is pending.
    pending: Option<Status>,
}

/// Waits for the eager steps, so that their tables, their state and the kernels can be freed.
impl Drop for Launcher {
    fn drop(&mut self) {
        // A wait fails only after a fatal device error, when no step is still running.
        if self.is_unfinished {
            let _ = self.gpu().synchronize();
        }
        let _ = (self.fence.event.synchronize(), self.status_poll.stream.synchronize());
    }
}

impl Launcher {
    pub fn new(queue: &Queue, tuning: Tuning) -> Result<Self> {
        let status_buffer = queue.gpu.allocate_zeroed(size_of::<Status>() + size_of::<Bins>())?;
        let driver = queue.gpu.enter()?;
        let fence = Fence::new(&driver, queue.gpu.id.is_cuda)?;
        queue.gpu.register_step_event(&fence.event);
        Ok(Self {
            queue: queue.clone(),
            tuning,
            status_buffer,
            tables: None,
            captured_tables: Vec::new(),
            fence,
            is_unfinished: false,
            host_status: Status::default(),
            status_poll: StatusPoll {
                stream: driver.create_resource(ResourceKind::Stream)?,
                pinned: driver.create_resource(ResourceKind::Pinned(size_of::<Status>()))?,
                event: driver.create_resource(ResourceKind::Event)?,
                pending: None,
            },
            stream: queue.stream,
            is_capturing: false,
            addresses: TableAddresses::default(),
        })
    }

    pub fn gpu(&self) -> &Gpu {
        &self.queue.gpu
    }

    pub fn scaling_args(&self, plan: &Plan) -> ScalingArgs {
        plan.scaling_args((*self.status_buffer + size_of::<Status>()) as u64)
    }

    /// Orders the step after the previous one, and uploads its tables.
    pub unsafe fn begin(
        &mut self,
        plan: &Plan,
        stream: Option<Handle>,
        capturable: bool,
    ) -> Result<()> {
        let driver = self.queue.gpu.enter()?;
        self.stream = stream.unwrap_or(self.queue.stream);
        // SAFETY: the stream is the caller's or the queue's, and both are live.
        self.is_capturing = unsafe { driver.is_capturing(self.stream) }?;
        if self.is_capturing {
            const NOT_CAPTURABLE: &str = "the stream is capturing, but `Step::capturable` is false";
            const OFFLOADED: &str = "a group is offloaded to the CPU, whose work cannot be captured; \
                                     use mapped offload";
            capturable.ok_or(Error::Capture(NOT_CAPTURABLE))?;
            plan.offloaded().descriptors.is_empty().ok_or(Error::Capture(OFFLOADED))?;
            let (memory, addresses) = upload_for_capture(&self.queue.gpu, plan)?;
            self.captured_tables.push(memory);
            self.addresses = addresses;
            return Ok(());
        }

        if self.is_unfinished {
            driver.synchronize_device()?;
        }
        if self.tables.as_ref().is_some_and(|tables| !tables.has_capacity_for(plan)) {
            // Queued steps still read the old tables.
            self.fence.event.synchronize()?;
            self.tables = None;
        }
        let tables = match &mut self.tables {
            Some(tables) => tables,
            None => self.tables.insert(Tables::new(&driver, plan)?),
        };
        self.is_unfinished = true;
        // SAFETY: the tables have capacity, and the wait orders the upload after the previous step. An
        // unchanged handle needs it too, since the per-thread default stream differs on each thread.
        unsafe {
            driver.stream_wait_event(self.stream, **self.fence.event)?;
            self.addresses = tables.upload(&driver, plan, self.stream)?;
        }
        Ok(())
    }

    /// Sums the squares of the gradients on the GPU, starting from `host_sums` or from 0. With
    /// `host_sums`, the caller must have synchronized the step's stream.
    pub unsafe fn sum_squares(&mut self, plan: &Plan, host_sums: Option<HostSums>) -> Result<()> {
        if !plan.needs_sum_of_squares() {
            return Ok(());
        }
        let (gpu, scaling) = (self.gpu(), self.scaling_args(plan));
        let global = host_sums.as_ref().map(|sums| slice::from_ref(&sums.global));
        let per_tensor = host_sums.as_ref().map(|sums| &sums.per_tensor[..]);
        for (address, count, initial) in [
            (scaling.global_sum_ptr as Handle, 1, global),
            (scaling.tensor_sums_ptr as Handle, scaling.tensor_count as usize, per_tensor),
        ] {
            // SAFETY: the buffer is the caller's or part of `status_buffer`. Earlier work on it has
            // completed before `write`, and precedes `fill_zeros` in stream order.
            unsafe {
                match initial {
                    _ if address == 0 => {}
                    Some(sums) => gpu.write(address, bytemuck::cast_slice(sums.as_flattened()))?,
                    None => {
                        gpu.enter()?.fill_zeros(address, count * size_of::<Bins>(), self.stream)?
                    }
                }
            }
        }
        let subwarps = self.tuning.block_threads / (ACCUMULATORS / PACK);
        let section = plan.section_before(Placement::StagedWeight);
        let (range, blocks) = self.partition(section, subwarps, 1)?;
        let args = NormArgs { range, scaling, status: *self.status_buffer as u64 };
        // SAFETY: `args` is the kernel's parameter type, and this section's gradients are on the GPU.
        unsafe { self.launch(gpu.get_resources()?.norm_kernel, blocks, &args) }
    }

    /// Decides whether to skip the step, and advances the step counts of the resident tensors.
    pub unsafe fn prepare(&mut self, plan: &Plan) -> Result<()> {
        let resident = plan.section_before(Placement::Staged);
        let section = if plan.is_norm_only { Section::default() } else { resident };
        let ((range, _), scaling) = (self.partition(section, 1, 1)?, self.scaling_args(plan));
        let threads = (range.end_descriptor - range.first_descriptor).max(scaling.tensor_count);
        let blocks = threads.max(1).div_ceil(self.tuning.block_threads);
        let TableAddresses { groups, coefficients, .. } = self.addresses;
        let status = *self.status_buffer as u64;
        let args = PrepareArgs { range, scaling, groups, coefficients, status, seed: plan.seed };
        // SAFETY: `args` is the kernel's parameter type, and the GPU can address these step counts.
        unsafe { self.launch(self.gpu().get_resources()?.prepare_kernel, blocks, &args) }?;
        self.host_status.previously_rejected = self.host_status.rejected;
        Ok(())
    }

    /// Updates the resident tensors, with one launch per format of moments.
    pub unsafe fn update(&mut self, plan: &Plan) -> Result<()> {
        if plan.is_norm_only {
            return Ok(());
        }
        let kernels = self.gpu().get_resources()?.update_kernels;
        let (coefficients, status) = (self.addresses.coefficients, *self.status_buffer as u64);
        let blocks_per_chunk = TILE_THREADS / self.tuning.block_threads;
        for (moments, kernel) in Moments::ALL.into_iter().zip(kernels) {
            let section = plan.section(Placement::Resident(moments));
            let min_tiles = self.get_min_chunk_tiles(&section)?;
            let (range, blocks) = self.partition(section, min_tiles, blocks_per_chunk)?;
            // SAFETY: the kernel's parameter type, and the GPU can address all of this section's arrays.
            unsafe { self.launch(kernel, blocks, &UpdateArgs { range, coefficients, status }) }?;
        }
        Ok(())
    }

    /// Adds the gradients of an accumulation's plan to their sums. It replaces the three calls between
    /// `begin` and `finish`.
    pub unsafe fn accumulate(&mut self, plan: &Plan, factor: f32) -> Result<()> {
        let min_tiles = self.get_min_chunk_tiles(&plan.all())?;
        let (range, blocks) = self.partition(plan.all(), min_tiles, 1)?;
        let args = AccumulateArgs { range, factor, padding: 0 };
        // SAFETY: `args` is the kernel's parameter type, and an accumulation's arrays are on the GPU.
        unsafe { self.launch(self.gpu().get_resources()?.accumulate_kernel, blocks, &args) }
    }

    /// Records the CPU's rejected element count and non-finite tensors for step number `step`.
    pub fn add_host_result(&mut self, step: u32, rejected_count: u64, non_finite: &[u32]) {
        self.host_status.steps = step;
        self.host_status.rejected += rejected_count;
        log_non_finite(&mut self.host_status, non_finite);
    }

    pub unsafe fn finish(&mut self) -> Result<()> {
        if let (Some(tables), false) = (&mut self.tables, self.is_capturing) {
            let driver = self.queue.gpu.enter()?;
            // SAFETY: the step's stream is live and not capturing, and `record` returns a stream that
            // is ordered after it.
            unsafe { tables.record_upload(&driver, self.fence.record(&driver, self.stream)?) }?;
            self.is_unfinished = false;
        }
        Ok(())
    }

    /// Waits for the work of an unfinished step, which may use memory that its caller is about to free.
    pub fn wait_if_unfinished(&mut self) -> Result<()> {
        if self.is_unfinished && !self.is_capturing {
            // SAFETY: the step's stream is live until the step ends.
            unsafe { self.gpu().enter()?.synchronize_stream(self.stream) }?;
            self.is_unfinished = false;
        }
        Ok(())
    }

    /// Each chunk searches for its descriptor, and on an H100 one-tile chunks made int8 moments 6%
    /// slower. So a chunk has at least two tiles, unless that leaves too few blocks to fill the GPU.
    fn get_min_chunk_tiles(&self, section: &Section) -> Result<u32> {
        let threshold = 16 * u64::from(self.gpu().get_resources()?.sm_count);
        Ok(if section.tiles.end - section.tiles.start >= threshold { 2 } else { 1 })
    }

    /// Partitions `section` into chunks of a multiple of `min_tiles` tiles. Returns the launch range
    /// and the grid size, which is as large as `Tuning::blocks_per_multiprocessor` allows.
    fn partition(
        &self,
        Section { descriptors, tiles }: Section,
        min_tiles: u32,
        blocks_per_chunk: u32,
    ) -> Result<(LaunchRange, u32)> {
        let sm_count = self.gpu().get_resources()?.sm_count;
        let max_chunks =
            (sm_count * self.tuning.blocks_per_multiprocessor).div_ceil(blocks_per_chunk);
        let tile_count = tiles.end - tiles.start;
        let chunk_tiles = tile_count.div_ceil(max_chunks.into()).clamp(1, MAX_CHUNK_TILES.into());
        let range = LaunchRange {
            descriptors: self.addresses.descriptors,
            first_tile: tiles.start,
            end_tile: tiles.end,
            chunk_tiles: chunk_tiles.next_multiple_of(min_tiles.into()),
            first_descriptor: descriptors.start as u32,
            end_descriptor: descriptors.end as u32,
        };
        Ok((range, tile_count.div_ceil(range.chunk_tiles) as u32 * blocks_per_chunk))
    }

    unsafe fn launch<A>(&self, function: Handle, blocks: u32, args: &A) -> Result<()> {
        if blocks == 0 {
            return Ok(());
        }
        let (argument, argument_size) = (ptr::from_ref(args).cast(), size_of::<A>());
        let threads = self.tuning.block_threads;
        let launch = Launch { function, blocks, threads, argument, argument_size };
        // SAFETY: the caller guarantees that `args` matches `function`, and that its addresses are valid.
        unsafe { self.gpu().enter()?.launch(&launch, self.stream) }
    }

    /// Waits for all queued steps.
    pub fn wait(&self) -> Result<()> {
        // A replay may be on any stream, and `fence` does not cover it.
        if self.is_unfinished || !self.captured_tables.is_empty() {
            return self.gpu().synchronize();
        }
        self.fence.event.synchronize()
    }

    /// Reads the device's status, without waiting for steps and without `host_status`.
    ///
    /// # Safety
    ///
    /// No queued work may write it.
    pub unsafe fn read_device_status(&self) -> Result<Status> {
        let mut status = Status::default();
        // SAFETY: every bit pattern is a valid `Status`, and `status_buffer` starts with one.
        unsafe {
            let bytes = slice::from_raw_parts_mut((&raw mut status).cast(), size_of::<Status>());
            self.gpu().read(bytes, *self.status_buffer)?;
        }
        Ok(status)
    }

    /// Reads the `f32` at a device address, or returns `None` if `address` is 0.
    ///
    /// # Safety
    ///
    /// A nonzero `address` must point to an `f32` that no queued work writes.
    pub unsafe fn read_f32(&self, address: u64) -> Result<Option<f32>> {
        let mut value = (address != 0).then_some(0f32);
        if let Some(value) = &mut value {
            // SAFETY: the caller guarantees that `address` is readable.
            unsafe { self.gpu().read(bytemuck::bytes_of_mut(value), address as Handle) }?;
        }
        Ok(value)
    }

    pub fn read_status(&self) -> Result<Status> {
        self.wait()?;
        // SAFETY: all steps have completed.
        Ok(merge_status(unsafe { self.read_device_status() }?, &self.host_status))
    }

    pub fn write_status(&mut self, status: Status) -> Result<()> {
        self.wait()?;
        // SAFETY: all steps have completed, and `status_buffer` starts with this struct of kernel_abi.h.
        unsafe { self.gpu().write(*self.status_buffer, as_bytes(&[status])) }?;
        self.host_status = Status::default();
        Ok(())
    }

    /// Unless a copy of the status is in flight, returns the completed one, if any, and queues another.
    pub fn poll_status(&mut self) -> Result<Option<Status>> {
        if self.is_capturing {
            return Ok(None);
        }
        let driver = self.queue.gpu.enter()?;
        let StatusPoll { stream, pinned, event, pending } = &mut self.status_poll;
        // SAFETY: `self` owns every handle, and reads `pinned` only after its copy has completed. If a
        // later step writes the status during the copy, each counter has its old or its new value.
        unsafe {
            if pending.is_some() && !driver.query_event(**event)? {
                return Ok(None);
            }
            let status = pending.take().map(|host| merge_status(ptr::read(**pinned as _), &host));
            driver.stream_wait_event(**stream, **self.fence.event)?;
            driver.copy_d2h(**pinned, *self.status_buffer, size_of::<Status>(), **stream)?;
            driver.record_event(**event, **stream)?;
            *pending = Some(self.host_status);
            Ok(status)
        }
    }
}

/// Adds the results of the tensors that the CPU updates to the device's status.
fn merge_status(device: Status, host: &Status) -> Status {
    Status {
        rejected: device.rejected + host.rejected,
        previously_rejected: device.previously_rejected + host.previously_rejected,
        non_finite_log: array::from_fn(|i| device.non_finite_log[i].max(host.non_finite_log[i])),
        ..device
    }
}
