//! GPU launch configurations, each compared with the default.

use anyhow::Result;
use fused_adam::{Offload, Tuning};
use serde_json::json;

use crate::case::Row::{self, *};
use crate::harness::Harness;
use crate::table::{Table, format_duration};
use crate::workload::Workload::*;

pub fn run(harness: &mut Harness) -> Result<()> {
    if !harness.device.is_gpu() {
        return Ok(());
    }
    let mut table = Table::new(
        "Launch configurations, and their speed relative to the default",
        ["threads", "blocks/SM", "offload tiles", "time", "default", "speed"],
    );
    let cases: &[(_, &[_])] = &[
        (Gpt2, &[F32, Bf16Clip, Int8Moments, F32Int8, Row::Offload]),
        (Lora, &[F32Clip]),
        (Tiny, &[F32]),
    ];
    for case in harness.select_cases(cases) {
        let mut model = harness.create_model(case)?;
        let mut default = model.create_optimizer(&harness.device)?;
        for tuning in list_tunings(model.spec.config.group.offload == Offload::Cpu) {
            let mut tuned = model.create_optimizer(&harness.device.clone().with_tuning(tuning)?)?;
            let pair = [&mut tuned, &mut default];
            let [seconds, default_seconds] =
                harness.timer.time_interleaved(|index| model.step(pair[index]))?;
            tuned.validate()?;

            let speed = default_seconds / seconds;
            let cells = [
                tuning.block_threads.to_string(),
                tuning.blocks_per_multiprocessor.to_string(),
                tuning.offload_tiles.to_string(),
                format_duration(seconds),
                format_duration(default_seconds),
                format!("{speed:.3}x"),
            ];
            // The default compared with itself shows the measurement noise.
            table.print_row(case, cells, if tuning == Tuning::default() { "(noise)" } else { "" });
            let record = json!({
                "threads": tuning.block_threads,
                "blocks": tuning.blocks_per_multiprocessor,
                "offload_tiles": tuning.offload_tiles,
                "default": tuning == Tuning::default(),
                "speed": speed,
            });
            harness.write_json(case, record)?;
        }
    }
    Ok(())
}

fn list_tunings(offload: bool) -> Vec<Tuning> {
    let mut tunings = Vec::new();
    if offload {
        for tiles in [256, 512, 1024, 2048] {
            tunings.push_mut(Tuning::default()).offload_tiles = tiles;
        }
        return tunings;
    }
    for threads in [64, 128, 256] {
        for blocks in [16, 64, 256, 4096] {
            let tuning = tunings.push_mut(Tuning::default());
            (tuning.block_threads, tuning.blocks_per_multiprocessor) = (threads, blocks);
        }
    }
    tunings
}
