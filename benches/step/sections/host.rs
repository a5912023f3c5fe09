//! The host overhead per tensor, measured on the calling thread.

use std::time::Instant;

use anyhow::Result;

use crate::case::Row::*;
use crate::harness::Harness;
use crate::table::{Table, format_duration};
use crate::timing::measure_medians;
use crate::workload::Workload::Micro;

const TARGET_NANOSECONDS: f64 = 50.0;

/// A call is short, so each round takes many samples.
const CALLS_PER_ROUND: usize = 20;

pub fn run(harness: &mut Harness) -> Result<()> {
    let title = if harness.device.is_gpu() {
        "Host time, until the step is enqueued"
    } else {
        "Host time, including the update of each tensor"
    };
    let target = format!("{TARGET_NANOSECONDS} ns");
    let mut table = Table::new(title, ["tensors", "time per step", "time per tensor"]);
    for case in harness.select_cases(&[(Micro, &[F32, F32Clip, Bf16Clip, Moving, Groups])]) {
        let mut model = harness.create_model(case)?;
        let mut optimizer = model.create_optimizer(&harness.device)?;
        let [per_step] = measure_medians(harness.timer.rounds * CALLS_PER_ROUND, || {
            // With the GPU idle, the host never waits for a free descriptor upload buffer.
            harness.device.synchronize()?;
            let start = Instant::now();
            model.step(&mut optimizer)?;
            Ok([start.elapsed().as_secs_f64()])
        })?;
        optimizer.validate()?;

        let per_tensor = per_step / model.lengths.len() as f64;
        // With one group per tensor, the per-group overhead dominates, so there is no target.
        let status = (!model.spec.group_per_tensor)
            .then(|| harness.check_target(&target, per_tensor * 1e9 <= TARGET_NANOSECONDS));
        let cells = [
            model.lengths.len().to_string(),
            format_duration(per_step),
            format_duration(per_tensor),
        ];
        table.print_row(case, cells, &status.unwrap_or_default());
    }
    Ok(())
}
