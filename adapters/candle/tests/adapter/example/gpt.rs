//! The GPT example.

#[path = "../../../examples/gpt/main.rs"]
pub mod program;

use std::{fs, path::Path, process::Command};

use anyhow::Result;
use candle_core::Device;

use super::{assert_resumes_identically, make_example_command, parse_losses, run_command};
use crate::support::assert_error;

crate::tests![loss_decreases, resumes_exactly_after_kills, rejects_changed_options];

/// Returns the command for a tiny model that saves to `directory` after every step.
fn make_command(directory: &Path, step_count: u32, device: &Device) -> Result<Command> {
    let text_path = directory.join("text");
    fs::write(&text_path, include_str!("../../../LICENSE-MIT"))?;
    let mut command = make_example_command("gpt", directory, device)?;
    command.arg(text_path).arg(format!("--steps={step_count}"));
    command.args("--layers=1 --heads=1 --context=16 --warmup=5 --save-every=1".split(' '));
    Ok(command)
}

fn loss_decreases(device: &Device) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let output = run_command(make_command(directory.path(), 200, device)?)?;
    let losses = parse_losses(&output);
    assert_eq!(losses.len(), 200, "{output}");
    // A uniform prediction has a loss of 5.5, and a unigram model 3.5.
    assert!(losses[0] > 5.4 && losses[190..].iter().all(|&loss| loss < 3.1), "{losses:?}");
    Ok(())
}

fn resumes_exactly_after_kills(device: &Device) -> Result<()> {
    let kill_steps = Vec::from_iter((8..=96).step_by(8));
    assert_resumes_identically(&kill_steps, |out_dir| make_command(out_dir, 200, device)).map(drop)
}

fn rejects_changed_options(device: &Device) -> Result<()> {
    let directory = tempfile::tempdir()?;
    run_command(make_command(directory.path(), 1, device)?)?;
    let result = run_command(make_command(directory.path(), 2, device)?);
    assert_error(result, "choose another --out");
    assert!(directory.path().join("model.safetensors").exists());
    Ok(())
}
