//! AVX2 versus AVX-512.

use anyhow::Result;
use fused_adam::Simd;

use crate::case::Row::*;
use crate::harness::Harness;
use crate::table::{Table, format_duration, format_percent};
use crate::workload::Workload::Gpt2;

const TARGET_RATIO: f64 = 0.85;

pub fn run(harness: &mut Harness) -> Result<()> {
    if harness.device.is_gpu() || !Simd::Avx512.is_available() {
        return Ok(());
    }
    let mut table = Table::new("AVX2 versus AVX-512", ["AVX-512", "AVX2", "AVX2 speed"]);
    for case in harness.select_cases(&[(Gpt2, &[F32, Bf16])]) {
        let mut model = harness.create_model(case)?;
        let create_with = |simd| model.create_optimizer(&harness.device.clone().with_simd(simd)?);
        let mut optimizers = [create_with(Simd::Avx512)?, create_with(Simd::Avx2)?];
        let [avx512, avx2] =
            harness.timer.time_interleaved(|index| model.step(&mut optimizers[index]))?;
        optimizers.iter().try_for_each(|optimizer| optimizer.validate())?;

        let ratio = avx512 / avx2;
        let status = matches!(case, (Gpt2, F32 | Bf16))
            .then(|| harness.check_target(&format_percent(TARGET_RATIO), ratio >= TARGET_RATIO));
        let cells = [format_duration(avx512), format_duration(avx2), format_percent(ratio)];
        table.print_row(case, cells, &status.unwrap_or_default());
    }
    Ok(())
}
