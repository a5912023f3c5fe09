//! Runs the examples as subprocesses of this test binary, so that a GPU machine needs only one binary.

pub mod finetune;
pub mod gpt;

use std::{
    env, fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use tempfile::TempDir;

const EXAMPLE_ENV: &str = "FUSED_ADAM_TEST_EXAMPLE";

/// Runs the example that the environment variable [`EXAMPLE_ENV`] names, if it is set.
pub fn run_as_child() -> Option<Result<()>> {
    let name = env::var_os(EXAMPLE_ENV)?;
    Some(if name == "gpt" { gpt::program::main() } else { finetune::program::main() })
}

/// Returns a command that runs `example` with `--out directory`.
fn make_example_command(example: &str, directory: &Path, device: &Device) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env(EXAMPLE_ENV, example).arg("--out").arg(directory);
    command.args(device.is_cpu().then_some("--cpu"));
    Ok(command)
}

/// Runs `command`, which must succeed, and returns its stdout.
fn run_command(mut command: Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn parse_losses(output: &str) -> Vec<f32> {
    let parse_loss = |line: &str| line.split_once("loss ")?.1.split(',').next()?.parse().ok();
    output.lines().filter_map(parse_loss).collect()
}

/// Compares an uninterrupted run with one that is killed shortly after each of `kill_steps` and resumed.
/// Returns the output directory and stdout of the uninterrupted run.
fn assert_resumes_identically(
    kill_steps: &[u32],
    make_command: impl Fn(&Path) -> Result<Command>,
) -> Result<(TempDir, String)> {
    let (reference_dir, killed_dir) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let start = Instant::now();
    let reference_output = run_command(make_command(reference_dir.path())?)?;
    let step_time = start.elapsed() / parse_losses(&reference_output).len() as u32;

    for (index, &kill_step) in (0..).zip(kill_steps) {
        let mut child = make_command(killed_dir.path())?.stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("stdout is piped")?).lines();
        let parse_step =
            |line: String| line.strip_prefix("step ")?.split_once(':')?.0.parse::<u32>().ok();
        let reached = lines.any(|line| line.ok().and_then(parse_step) >= Some(kill_step));
        assert!(reached, "the run exited before step {kill_step}");
        // The delays distribute the kills over the duration of one step and its checkpoint.
        thread::sleep(step_time * index / kill_steps.len() as u32);
        child.kill()?;
        assert!(!child.wait()?.success());
    }
    let output = run_command(make_command(killed_dir.path())?)?;
    assert!(output.contains("resuming after step"), "{output}");

    for file in ["model.safetensors", "checkpoint.safetensors"] {
        let expected = fs::read(reference_dir.path().join(file))?;
        assert!(fs::read(killed_dir.path().join(file))? == expected, "{file} differs");
    }
    Ok((reference_dir, reference_output))
}
