//! Measures only the optimizer step, on random weights and gradients.

use anyhow::Result;
use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{Optimizer, ParamsAdamW};
use fused_adam_candle::{AdamW, Config};

use crate::comparison::{print_heading, print_row};
use crate::timing::Timer;
use crate::workload::{Workload, get_cli_name, shrink_for_dry_run};

/// How a benchmark case differs from the default f32 step.
#[derive(Clone, Copy, PartialEq)]
enum Variant {
    None,
    /// candle's optimizer has no clipping, so the baseline clips with tensor operators.
    Clipped,
    /// The fused optimizer keeps f32 precision, and the baseline does not.
    Bf16,
    /// The fused optimizer has one group per variable.
    Groups,
    OffsetGradients,
    MostlyZeroGradients,
}

pub fn run_f32(timer: &Timer, device: &Device, workloads: &[Workload]) -> Result<()> {
    print_heading("f32", "candle");
    for &workload in workloads {
        let target = match workload {
            _ if timer.dry_run || !device.is_cpu() => None,
            Workload::Gpt2 => Some(30.0),
            Workload::Lora | Workload::Tiny => Some(5.0),
            _ => None,
        };
        let [first, warm] = measure_step(timer, device, workload.lengths(), Variant::None)?;
        print_row(&get_cli_name(workload), warm, target);
        print_row("  construction and first step, once", first, None);
    }
    Ok(())
}

pub fn run_variants(timer: &Timer, device: &Device) -> Result<()> {
    print_heading("odd lengths", "candle");
    for (name, variant) in [
        ("clipped", Variant::Clipped),
        ("bf16 (fused keeps f32 precision)", Variant::Bf16),
        ("one group per variable", Variant::Groups),
        ("gradients at an odd offset", Variant::OffsetGradients),
        ("gradients 99% zero", Variant::MostlyZeroGradients),
    ] {
        print_row(name, measure_step(timer, device, Workload::Odd.lengths(), variant)?[1], None);
    }
    Ok(())
}

pub fn run_scaling(timer: &Timer, device: &Device) -> Result<()> {
    print_heading("variables of 32 elements", "candle");
    // candle enqueues about 17 operations per variable, so 100,000 would take minutes on a GPU.
    let counts: &[_] = if device.is_cpu() { &[1_000, 10_000, 100_000] } else { &[1_000, 10_000] };
    for &count in counts {
        let [_, warm] = measure_step(timer, device, vec![32; count], Variant::None)?;
        print_row(&count.to_string(), warm, None);
    }
    Ok(())
}

/// Returns the time to construct each optimizer and take its first step, and the time of a warm step.
fn measure_step(
    timer: &Timer,
    device: &Device,
    lengths: Vec<usize>,
    variant: Variant,
) -> Result<[[f64; 2]; 2]> {
    let lengths = if timer.dry_run { shrink_for_dry_run(lengths) } else { lengths };
    let (candle_vars, candle_grads) = make_model(&lengths, variant, device)?;
    let (fused_vars, fused_grads) = make_model(&lengths, variant, device)?;
    let step_candle = |optimizer: &mut candle_nn::AdamW| match variant {
        Variant::Clipped => optimizer.step(&clip_grads(&candle_vars, &candle_grads)?),
        _ => optimizer.step(&candle_grads),
    };

    let (mut baseline, candle_first) = timer.time_call(|| {
        let mut optimizer = candle_nn::AdamW::new(candle_vars.clone(), ParamsAdamW::default())?;
        step_candle(&mut optimizer)?;
        Ok(optimizer)
    })?;
    let (mut fused, fused_first) = timer.time_call(|| {
        let mut optimizer = build_fused(fused_vars, variant)?;
        optimizer.step(&fused_grads)?;
        Ok(optimizer)
    })?;

    let warm = timer.time_interleaved(|optimizer_index| match optimizer_index {
        0 => Ok(step_candle(&mut baseline)?),
        _ => Ok(fused.step(&fused_grads)?),
    })?;
    Ok([[candle_first, fused_first], warm])
}

fn make_model(
    lengths: &[usize],
    variant: Variant,
    device: &Device,
) -> Result<(Vec<Var>, GradStore)> {
    let dtype = if variant == Variant::Bf16 { DType::BF16 } else { DType::F32 };
    let make_random = |len: usize| Tensor::rand(-1f32, 1.0, len, device)?.to_dtype(dtype);
    let (mut vars, mut grads) = (Vec::new(), GradStore::default());
    for &len in lengths {
        let var = Var::from_tensor(&make_random(len)?)?;
        let grad = match variant {
            Variant::OffsetGradients => make_random(len + 1)?.narrow(0, 1, len)?,
            Variant::MostlyZeroGradients => (make_random(len)? - 0.98)?.relu()?,
            _ => make_random(len)?,
        };
        grads.insert(&var, grad);
        vars.push(var);
    }
    Ok((vars, grads))
}

fn build_fused(vars: Vec<Var>, variant: Variant) -> Result<AdamW> {
    let mut config = Config::default();
    config.max_grad_norm = (variant == Variant::Clipped).then_some(1.0);
    let mut builder = AdamW::builder(config);
    if variant == Variant::Groups {
        for id in vars.iter().map(|var| var.id()) {
            builder = builder.group(move |_, var| var.id() == id, |group| group);
        }
    }
    Ok(builder.build_named((0..).map(|index| format!("{index:06}")).zip(vars))?)
}

/// Returns `grads` scaled to a global norm of at most 1, without synchronizing the device.
fn clip_grads(vars: &[Var], grads: &GradStore) -> candle_core::Result<GradStore> {
    let pairs = || vars.iter().filter_map(|var| Some((var, grads.get(var)?)));
    let squares: Vec<_> =
        pairs().map(|(_, grad)| grad.sqr()?.sum_all()).collect::<Result<_, _>>()?;
    let scale = Tensor::stack(&squares, 0)?.sum_all()?.sqrt()?.maximum(1.0)?.recip()?;
    let mut clipped = GradStore::default();
    for (var, grad) in pairs() {
        clipped.insert(var, grad.broadcast_mul(&scale)?);
    }
    Ok(clipped)
}
