//! How time and memory scale with the number of tensors and elements.

use anyhow::{Context, Result};
use fused_adam::Device;
use peak_alloc::PeakAlloc;

use crate::case::Case;
use crate::case::Row::*;
use crate::harness::Harness;
use crate::table::{Table, format_duration, format_mib};
use crate::workload::Workload;
use crate::workload::Workload::*;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

/// The target for the optimizer's heap usage, which excludes its state.
const MAX_OVERHEAD_BYTES: usize = 1 << 20;
const MAX_OVERHEAD_BYTES_PER_TENSOR: usize = 1 << 10;

pub fn run(harness: &mut Harness) -> Result<()> {
    let mut table = Table::new(
        "Scaling. The state is not on the heap, so the heap peak is the optimizer's overhead",
        [
            "tensors",
            "elements",
            "first step",
            "step",
            "per element",
            "state size",
            "memory used",
            "heap peak",
        ],
    );
    for case in harness.select_cases(&[(Tiny, &[F32Clip]), (Huge, &[Int8Moments])]) {
        for lengths in scale_workload(case.0) {
            measure_case(harness, &mut table, case, lengths)?;
        }
    }
    Ok(())
}

/// Four sizes of `workload`, each 10 times the last, up to 100,000 tensors or 2^30 elements.
fn scale_workload(workload: Workload) -> [Vec<usize>; 4] {
    [1000, 100, 10, 1].map(|divisor| {
        let mut remaining = (1usize << 30) / divisor;
        let clamp_len = |len: usize| {
            let len = len.min(remaining);
            remaining -= len;
            (len > 0).then_some(len)
        };
        workload
            .lengths()
            .into_iter()
            .cycle()
            .take(100_000 / divisor)
            .map_while(clamp_len)
            .collect()
    })
}

fn measure_case(
    harness: &mut Harness,
    table: &mut Table<8>,
    case: Case,
    lengths: Vec<usize>,
) -> Result<()> {
    let mut model = harness.create_sized_model(case.1, lengths)?;
    let memory_before = query_memory_usage(&harness.device)?;
    HEAP.reset_peak_usage();
    let heap_before = HEAP.current_usage();
    let mut optimizer = model.create_optimizer(&harness.device)?;
    let ((), first) = harness.timer.time_call(|| model.step(&mut optimizer))?;
    let [step] = harness.timer.time_interleaved(|_| model.step(&mut optimizer))?;
    optimizer.validate()?;
    let peak_heap = HEAP.peak_usage().saturating_sub(heap_before);
    let memory_usage = query_memory_usage(&harness.device)?.zip(memory_before);

    let (tensor_count, element_count) = (model.lengths.len(), model.lengths.iter().sum::<usize>());
    let max_heap = MAX_OVERHEAD_BYTES + MAX_OVERHEAD_BYTES_PER_TENSOR * tensor_count;
    let cells = [
        tensor_count.to_string(),
        format!("{:.1}M", element_count as f64 / 1e6),
        format_duration(first),
        format_duration(step),
        format_duration(step / element_count as f64),
        format_mib(model.spec.state_bytes(&model.lengths)),
        memory_usage.map_or("-".into(), |(after, before)| format_mib(after.saturating_sub(before))),
        format_mib(peak_heap),
    ];
    let status = harness.check_target(&format_mib(max_heap), peak_heap < max_heap);
    table.print_row(case, cells, &status);
    Ok(())
}

/// The bytes in use on an NVIDIA GPU, or this process's resident bytes on a CPU.
fn query_memory_usage(device: &Device) -> Result<Option<usize>> {
    if let Some(stream) = device.cuda_stream() {
        let (free, total) = stream.context().mem_get_info()?;
        return Ok(Some(total - free));
    }
    let resident = || memory_stats::memory_stats().context("cannot read the process's memory use");
    (!device.is_gpu()).then(|| Ok(resident()?.physical_mem)).transpose()
}
