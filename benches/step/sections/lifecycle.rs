//! Infrequent operations: adding tensors, the first step, save and load.

use std::fs;

use anyhow::Result;

use crate::case::Row::*;
use crate::harness::Harness;
use crate::table::{Table, format_bandwidth, format_duration};
use crate::timing::measure_medians;
use crate::workload::Workload::*;

/// Each round writes a checkpoint, which takes as long as dozens of steps.
const MAX_ROUNDS: usize = 3;

pub fn run(harness: &mut Harness) -> Result<()> {
    let mut table = Table::new(
        "The first step, and checkpoints in the temporary directory",
        ["add", "first step", "next step", "save", "save GB/s", "load", "load GB/s"],
    );
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("adam.safetensors");
    for case in harness.select_cases(&[(Gpt2, &[F32]), (Odd, &[Int8Moments]), (Tiny, &[F32])]) {
        let mut model = harness.create_model(case)?;
        let Harness { device, timer, .. } = &*harness;
        let times = measure_medians(timer.rounds.min(MAX_ROUNDS), || {
            let (mut optimizer, add) = timer.time_call(|| model.create_optimizer(device))?;
            let ((), first) = timer.time_call(|| model.step(&mut optimizer))?;
            let ((), next) = timer.time_call(|| model.step(&mut optimizer))?;
            let ((), save) = timer.time_call(|| Ok(optimizer.adam.save(&path)?))?;
            optimizer.validate()?;
            // Resuming normally loads into an optimizer whose state is not yet allocated.
            optimizer = model.create_optimizer(device)?;
            let ((), load) = timer.time_call(|| Ok(optimizer.adam.load(&path).map(drop)?))?;
            Ok([add, first, next, save, load])
        })?;

        let bytes = fs::metadata(&path)?.len() as usize;
        let [.., save_bandwidth, load_bandwidth] =
            times.map(|seconds| format_bandwidth(bytes, seconds));
        let [add, first, next, save, load] = times.map(format_duration);
        table.print_row(case, [add, first, next, save, save_bandwidth, load, load_bandwidth], "");
    }
    Ok(())
}
