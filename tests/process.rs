//! Tests of process-wide state: environment variables, resource limits and the allocator. Each test
//! runs this executable as a child process, with its task in `FUSED_ADAM_TEST_ROLE`.

use std::{
    env, fs,
    path::Path,
    process::{Command, ExitCode, Output},
};

use fused_adam::{Adam, Config, Device, Result, Simd};
use libtest_mimic::{Arguments, Failed, Trial};
use peak_alloc::PeakAlloc;

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

fn main() -> ExitCode {
    if let Ok(role) = env::var("FUSED_ADAM_TEST_ROLE") {
        let result = run_child(&role, Path::new(&env::var_os("FILE").unwrap_or_default()));
        println!("{}", result.unwrap_or_else(|error| error.to_string()));
        return ExitCode::SUCCESS;
    }
    let trials = vec![
        Trial::test("environment_overrides_instruction_set", check_simd_override),
        Trial::test("failed_save_preserves_existing_file", check_failed_save)
            .with_ignored_flag(!cfg!(unix)),
        Trial::test("checkpoints_do_not_copy_state", check_checkpoint_memory),
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

fn run_child(role: &str, file: &Path) -> Result<String> {
    let device = Device::cpu();
    let (mut adam, len) = (Adam::new(&device, Config::adamw(0.1))?, 1 << 22);
    if role == "describe" {
        return Ok(device.to_string());
    }
    let param = adam.add::<f32>("weight", len)?;
    adam.step([param.with(&mut vec![1.0f32; len], &vec![0.5f32; len])])?;
    HEAP.reset_peak_usage();
    adam.save(file)?;
    adam.load(file)?;
    Ok(HEAP.peak_usage().to_string())
}

fn create_child(role: &str) -> std::io::Result<Command> {
    let mut child = Command::new(env::current_exe()?);
    child.env("FUSED_ADAM_TEST_ROLE", role);
    Ok(child)
}

fn get_stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn check_simd_override() -> Result<(), Failed> {
    let describe_device =
        |name| create_child("describe")?.env("FUSED_ADAM_SIMD", name).output().map(get_stdout);
    for (name, simd) in ["avx512", "AVX2", "neon", "scalar"].into_iter().zip(Simd::ALL) {
        let expected = match simd.is_available() {
            true => format!("CPU ({simd}, "),
            false => format!("{simd} is unavailable: this CPU does not support it"),
        };
        assert!(describe_device(name)?.starts_with(&expected), "{}", describe_device(name)?);
    }
    let best = Simd::ALL.iter().find(|simd| simd.is_available()).unwrap();
    assert!(describe_device("")?.starts_with(&format!("CPU ({best}, ")));
    let expected = r#"FUSED_ADAM_SIMD must be avx512, avx2, neon or scalar, not "sse""#;
    assert_eq!(describe_device("sse")?, expected);
    Ok(())
}

/// A file size limit interrupts the save. `SIGXFSZ` kills the process or, if the signal is ignored,
/// the write fails as it would on a full disk.
fn check_failed_save() -> Result<(), Failed> {
    for killed in [true, false] {
        let directory = tempfile::tempdir()?;
        let file = directory.path().join("adam.safetensors");
        Adam::new(&Device::cpu(), Config::adamw(0.1))?.save(&file)?;
        let original_bytes = fs::read(&file)?;

        let trap = if killed { "" } else { "trap '' XFSZ;" };
        let script = format!("{trap} ulimit -c 0; ulimit -f 8192; exec \"$0\"");
        let mut shell = Command::new("sh");
        shell.args(["-c", &script]).arg(env::current_exe()?).env("FUSED_ADAM_TEST_ROLE", "save");
        let output = shell.env("FILE", &file).output()?;
        if killed {
            assert_eq!(output.status.code(), None);
            // Each save removes the previous save's temporary file, whatever its destination was.
            for name in ["second", "third"] {
                let output = shell.env("FILE", directory.path().join(name)).output()?;
                assert_eq!(output.status.code(), None);
                assert_eq!(fs::read_dir(directory.path())?.count(), 2);
            }
            assert_eq!(fs::read(&file)?, original_bytes);
            Adam::new(&Device::cpu(), Config::adamw(0.1))?.save(&file)?;
        } else {
            assert!(get_stdout(output).starts_with(&format!("checkpoint {}: ", file.display())));
        }
        assert_eq!(fs::read_dir(directory.path())?.count(), 1);
        assert_eq!(fs::read(&file)?, original_bytes);
    }
    Ok(())
}

fn check_checkpoint_memory() -> Result<(), Failed> {
    let file = tempfile::NamedTempFile::new()?;
    let output = create_child("save")?.env("FILE", file.path()).output()?;
    let peak_bytes: u64 = get_stdout(output).parse()?;
    assert!(fs::metadata(file.path())?.len() > 32 << 20);
    assert!(peak_bytes < 2 << 20, "peak heap usage is {peak_bytes} bytes, expected under 2 MiB");
    Ok(())
}
