"""Runs steps with timeouts, logs their output, and prints the table of results."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

Process = subprocess.Popen[bytes]

KILL_GRACE_SECONDS = 2
# Timeouts are sized for a GPU. The mock driver runs on the CPU, which may be busy.
DRY_RUN_TIMEOUT_FACTOR = 10


@dataclass(frozen=True)
class Step:
    """`action` fails by raising. It gets `seconds`, plus any time that earlier steps left over."""

    name: str
    seconds: float
    action: Callable[[], object]
    needs_gpu: bool = False


class SanitizerUnavailableError(Exception):
    """compute-sanitizer cannot run on this machine. The step is skipped, and does not fail."""


@dataclass
class Runner:
    bundle: Path
    scratch: Path  # a temporary directory that all steps share, with the unpacked programs
    log: IO[bytes]  # unbuffered, because child processes write to the same file descriptor
    python: str  # an interpreter that has torch
    dry_run: bool
    # The current step's lines in the table. If there are none, the table shows its last output.
    notes: list[str] = field(default_factory=list)
    _processes: list[Process] = field(default_factory=list)
    _deadline: float = 0
    _start_time: float = field(default_factory=time.monotonic)

    def start(self, *command: str | Path, stderr: IO[bytes] | None = None) -> Process:
        """Starts `command` in a new process group. If it outlives the step, the group is killed."""
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=stderr or self.log,
            process_group=0,
        )
        self._processes.append(process)
        return process

    def wait(self, process: Process) -> int:
        """Returns the exit status. Raises `TimeoutExpired` at the step's deadline."""
        return process.wait(self._deadline - time.monotonic())

    def run(self, *command: str | Path, stderr: IO[bytes] | None = None) -> None:
        """Runs `command` within the step's deadline, and raises if it fails."""
        if status := self.wait(self.start(*command, stderr=stderr)):
            raise subprocess.CalledProcessError(status, command)

    def capture(self, *command: str | Path) -> list[str]:
        """Like `run`, but returns the lines of stdout. In the log, stderr follows them."""
        offset = self.log.tell()
        with tempfile.TemporaryFile() as stderr:
            try:
                self.run(*command, stderr=stderr)
                return self._read_log(offset)
            finally:
                stderr.seek(0)
                self.log.write(stderr.read())

    def summarize(self, *command: str | Path, pattern: str = ".") -> None:
        """Runs `command`, and adds the lines of stdout that match `pattern` to the table."""
        lines = [line for line in self.capture(*command) if re.search(pattern, line)]
        if not lines:
            raise ValueError(f"no line of the output matches {pattern!r}")
        self.notes += lines

    def sanitize(self, tool: str, *command: str | Path) -> None:
        """Runs `command` under the compute-sanitizer tool `tool`."""
        if not shutil.which("compute-sanitizer"):
            raise SanitizerUnavailableError("compute-sanitizer is not on PATH")
        # Some tests make invalid driver calls on purpose, and check the errors themselves.
        options = "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"
        offset = self.log.tell()
        status = self.wait(self.start("compute-sanitizer", *options, *command))
        unavailable = "Device not supported|Failed to initialize.*|compute-sanitizer: .*not found"
        if match := re.search(unavailable, "\n".join(self._read_log(offset))):
            raise SanitizerUnavailableError(match[0])
        if status:
            raise subprocess.CalledProcessError(status, command)

    def run_steps(self, title: str, steps: list[Step], selected_names: Collection[str]) -> bool:
        """Runs the selected steps and prints the table. Returns whether none failed."""
        rows = [("step", "result", "time", "notes")]
        scheduled_end = self._start_time
        for step in steps:
            scheduled_end += step.seconds
            if step.name not in selected_names:
                continue
            if step.needs_gpu and self.dry_run:
                rows.append((step.name, "not run", "-", "needs a real GPU"))
                continue
            start_time = time.monotonic()
            timeout = max(step.seconds, scheduled_end - start_time)
            self._deadline = start_time + timeout * (DRY_RUN_TIMEOUT_FACTOR if self.dry_run else 1)
            result, notes = self._run_step(step)
            rows.append((step.name, result, f"{time.monotonic() - start_time:.0f} s", notes[0]))
            rows += [("", "", "", note) for note in notes[1:]]

        results = [result for _, result, _, _ in rows]
        failure_count = results.count("FAILED") + results.count("TIMED OUT")
        counts = f"{failure_count} failed, {results.count('SKIPPED')} skipped"
        self._print(f"\n{title}: {time.monotonic() - self._start_time:.0f} s, {counts}")
        if self.dry_run:
            self._print("Dry run on the mock driver: these figures were not measured on a GPU.")
        for name, result, duration, note in rows:
            self._print(f"{name:<13} {result:<9} {duration:>5}  {note:.120}")
        return failure_count == 0

    def _run_step(self, step: Step) -> tuple[str, list[str]]:
        """Returns the result, and at least one line of notes."""
        self._print(f"== {step.name}")
        offset, result, self.notes = self.log.tell(), "FAILED", []
        try:
            step.action()
            result = "ok"
        except SanitizerUnavailableError as error:
            result = "SKIPPED"
            self.notes.append(f"the sanitizer is unavailable, so nothing was checked: {error}")
        except subprocess.TimeoutExpired:
            result = "TIMED OUT"
        except subprocess.CalledProcessError as error:
            if error.returncode < 0:
                self.log.write(f"\n{signal.strsignal(-error.returncode)}\n".encode())
        except Exception:
            self.log.write(traceback.format_exc().encode())
        finally:
            self._kill_processes()
        output = [line for line in self._read_log(offset) if line]
        if result in ("FAILED", "TIMED OUT"):
            print(*output[-15:], sep="\n")
        return result, find_sanitizer_error(output) + (self.notes or output[-1:] or [""])

    def _kill_processes(self) -> None:
        """Kills the process group of each command that is still running."""
        running = [process for process in self._processes if process.poll() is None]
        for process in running:
            os.killpg(process.pid, signal.SIGTERM)
        if running:
            # ninja and torchrun need this time to stop their children in other process groups.
            time.sleep(KILL_GRACE_SECONDS)
        for process in running:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _read_log(self, offset: int) -> list[str]:
        return Path(self.log.name).read_bytes()[offset:].decode(errors="replace").splitlines()

    def _print(self, line: str) -> None:
        print(line, flush=True)
        self.log.write(f"{line}\n".encode())


def find_sanitizer_error(output: list[str]) -> list[str]:
    """Returns compute-sanitizer's first error in `output`, and its location if one follows."""
    # Its prefix has 9 equals signs, and pytest's rules have more. Program output may precede it.
    prefix = "=" * 9 + " "
    messages = (
        # Directories would push the file name and the line number out of the table.
        re.sub(r"/\S*/", "", line.rpartition(prefix)[2])
        for line in output
        if prefix in line and "=" * 10 not in line
    )
    ignored = r" |$|COMPUTE-SANITIZER|Target application|.* SUMMARY:|Warning(?!.*(Race|hazard))"
    for message in messages:
        if not re.match(ignored, message):
            location = re.match(" +((at|and) .*)", next(messages, ""))
            return [message, location[1]] if location else [message]
    return []
