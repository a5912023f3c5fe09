//! Reads environment variables, finds compilers and runs them.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::{collections::HashSet, env, error::Error, fmt, fs};

use anyhow::{Context, Result};

/// Reads an environment variable, and reruns the build if it changes. A blank value counts as unset.
pub fn get_env(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// Returns the first of `names` that is set, with its value.
pub fn get_first_env(names: &[&'static str]) -> Option<(&'static str, String)> {
    names.iter().find_map(|&name| Some((name, get_env(name)?)))
}

/// Returns every `program` under the roots in `root_variables`, on `PATH` and under `default_root`,
/// in that order.
///
/// A change of `PATH` does not rerun the build. `PATH` differs between a shell and an editor, so
/// alternating between them would rebuild this crate and all its dependents.
pub fn find_programs(program: &str, root_variables: &[&str], default_root: &str) -> Vec<PathBuf> {
    let find_under = |root: &str| which::which(Path::new(root).join("bin").join(program)).ok();
    let under_roots = root_variables.iter().filter_map(|name| find_under(&get_env(name)?));
    let on_path = which::which_all(program).into_iter().flatten();
    let candidates = under_roots.chain(on_path).chain(find_under(default_root));
    let mut visited = HashSet::new();
    candidates.filter(|path| visited.insert(path.canonicalize().ok())).collect()
}

/// A command that exited with a failure status. `Display` includes all its output.
#[derive(Debug)]
pub struct CommandError {
    command: String,
    status: ExitStatus,
    output: String,
}

impl CommandError {
    /// Returns the cause in one line.
    pub fn summarize(&self) -> String {
        let lines = self.output.lines().map(str::trim).filter(|line| !line.is_empty());
        // A compiler prints the include stack before its first error. nvcc's driver errors have no
        // ": error", and take one or two lines.
        match lines.clone().find(|line| line.contains(": error")) {
            Some(error) => error.to_owned(),
            None if self.output.trim().is_empty() => self.status.to_string(),
            None => lines.take(2).collect::<Vec<_>>().join("; "),
        }
    }
}

impl fmt::Display for CommandError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed ({}):\n{}", self.command, self.status, self.output)
    }
}

impl Error for CommandError {}

/// Returns the command's standard output, or a [`CommandError`].
pub fn run_command(command: &mut Command) -> Result<String> {
    println!("running {command:?}");
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|s| String::from_utf8_lossy(s));
    if !output.status.success() {
        let (command, status) = (format!("{command:?}"), output.status);
        return Err(CommandError { command, status, output: format!("{stdout}{stderr}") }.into());
    }
    eprint!("{stderr}");
    Ok(stdout.into_owned())
}

/// Writes the arguments of `command`, one per line, to `output` with the extension `options`. The
/// checks of the kernels' machine code compile with the same options.
pub fn write_options(output: &Path, command: &Command) -> Result<()> {
    let options: Vec<_> = command.get_args().map(|option| option.to_string_lossy()).collect();
    Ok(fs::write(output.with_extension("options"), options.join("\n"))?)
}
