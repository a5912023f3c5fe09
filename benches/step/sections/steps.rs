//! Steady-state steps, compared with the roofline.

use anyhow::Result;

use crate::case::Row::*;
use crate::case::{Case, Row};
use crate::harness::Harness;
use crate::roofline::Roofline;
use crate::table::{Table, format_bandwidth, format_duration, format_percent};
use crate::workload::Workload;
use crate::workload::Workload::*;

pub const TUNED_CASES: &[(Workload, &[Row])] = &[
    (Gpt2, &[F32, F32Clip, Bf16, Bf16Clip, Bf16Ema, Bf16Moments, Int8Moments]),
    (Gpt2, &[F16, Amsgrad, F32Grads, Offload, Mapped]),
    (Llama, &[F32, F32Clip, Bf16Clip, Bf16Moments, Int8Moments]),
    (Lora, &[F32, F32Clip]),
    (Tiny, &[F32, F32Clip]),
    (Mlp, &[F32, F32Clip]),
];

pub const UNTUNED_CASES: &[(Workload, &[Row])] = &[
    (Odd, &[F32, Unaligned, Mixed, F16, NoRemainder, Amsgrad, Int8Moments, Zeros, Subnormal]),
    (Tiny, &[Groups, Moving]),
    (Lora, &[Moving]),
    (Huge, &[F32]),
];

/// The fraction of the roofline bandwidth that `case` should reach.
fn get_target(case: Case, is_gpu: bool) -> Option<f64> {
    match (case, is_gpu) {
        ((Gpt2 | Llama, F32), true) => Some(0.92),
        ((Gpt2, Bf16Moments), false) => Some(0.95),
        ((Gpt2, F32 | F32Clip | Bf16 | Bf16Clip), false) => Some(0.90),
        ((Gpt2, Bf16Ema | F16 | Amsgrad | F32Grads), _) => Some(0.90),
        _ => None,
    }
}

pub fn run(harness: &mut Harness, title: &'static str, cases: &[(Workload, &[Row])]) -> Result<()> {
    let mut table =
        Table::new(title, ["B/element", "time", "GB/s", "roofline GB/s", "of roofline"]);
    for case in harness.select_cases(cases) {
        let mut model = harness.create_model(case)?;
        let mut optimizer = model.create_optimizer(&harness.device)?;
        let mut roofline = Roofline::new(&harness.device, &model)?;
        let [seconds, roofline_seconds] = harness.timer.time_interleaved(|index| match index {
            0 => model.step(&mut optimizer),
            _ => roofline.as_mut().map_or(Ok(()), |roofline| (roofline.run)()),
        })?;
        optimizer.validate()?;

        let (spec, lengths) = (model.spec, &model.lengths);
        let traffic = spec.traffic_bytes(lengths);
        let roofline_traffic = roofline.as_ref().map(|roofline| roofline.traffic_bytes);
        let ratio = roofline_traffic
            .map(|bytes| traffic as f64 / seconds * roofline_seconds / bytes as f64);
        let status = (get_target(case, harness.device.is_gpu()).zip(ratio))
            .map(|(target, ratio)| harness.check_target(&format_percent(target), ratio >= target));
        let cells = [
            format!("{:.1}", traffic as f64 / lengths.iter().sum::<usize>() as f64),
            format_duration(seconds),
            format_bandwidth(traffic, seconds),
            roofline_traffic.map_or("-".into(), |bytes| format_bandwidth(bytes, roofline_seconds)),
            ratio.map_or("-".into(), format_percent),
        ];
        table.print_row(case, cells, &status.unwrap_or_default());
    }
    Ok(())
}
