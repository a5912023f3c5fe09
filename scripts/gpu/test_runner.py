"""Tests the runner against a mock compute-sanitizer."""

import contextlib
import io
import os
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

from parts import PARTS
from runner import Runner, Step

# With the `machine` step and startup, a part then takes under 8 minutes.
MAX_PART_SECONDS = 460

# The tool, $2, selects the behavior. The child of `hang` ignores SIGTERM.
MOCK_SANITIZER = """#!/bin/sh
echo '========= COMPUTE-SANITIZER'
[ "$2" != unsupported ] || { echo '========= Error: Device not supported'; exit 1; }
echo '========= Warning: irrelevant'
echo "test a ... ========= Invalid read under $2"
echo "=========     at update+0x70 in /src/cuda/$2.cuh:21"
echo '========= A later error'
[ "$2" != hang ] || { (trap '' TERM; exec sleep 60) & echo $! >"$0.child"; wait; }
echo '========= ERROR SUMMARY: 2 errors'
exit 1
"""


class RunnerTest(unittest.TestCase):
    def setUp(self) -> None:
        self.scratch = Path(self.enterContext(tempfile.TemporaryDirectory()))
        sanitizer = self.scratch / "compute-sanitizer"
        sanitizer.write_text(MOCK_SANITIZER)
        sanitizer.chmod(0o755)
        self.enterContext(mock.patch.dict(os.environ, PATH=f"{self.scratch}:{os.environ['PATH']}"))
        self.enterContext(contextlib.redirect_stdout(io.StringIO()))
        log = self.enterContext((self.scratch / "log").open("wb", buffering=0))
        self.runner = Runner(self.scratch, self.scratch, log, "python3", dry_run=False)

    def run_steps(self, *steps: Step, passes: bool) -> str:
        """Runs all steps but `unselected`, and returns the table from the log."""
        names = {step.name for step in steps} - {"unselected"}
        self.assertEqual(self.runner.run_steps("title", list(steps), names), passes)
        return (self.scratch / "log").read_text().partition("\ntitle: ")[2]

    def test_parts_fit_the_time_limit(self) -> None:
        for name, part in PARTS.items():
            seconds = sum(step.seconds for step in part.create_steps(self.runner))
            self.assertLessEqual(seconds, MAX_PART_SECONDS, name)

    def test_table_shows_the_first_sanitizer_error(self) -> None:
        table = self.run_steps(Step("a", 20, lambda: self.runner.sanitize("exit")), passes=False)
        self.assertRegex(table, "FAILED.* Invalid read under exit\n.* in exit.cuh:21\n.*2 errors")

    def test_timeout_kills_the_process_group_and_keeps_the_sanitizer_error(self) -> None:
        table = self.run_steps(Step("a", 2, lambda: self.runner.sanitize("hang")), passes=False)
        self.assertRegex(table, "TIMED OUT.* Invalid read under hang\n.* in hang.cuh:21")
        child_id = (self.scratch / "compute-sanitizer.child").read_text().strip()
        time.sleep(1)  # SIGKILL is asynchronous.
        # A killed process has no entry, or an empty command line until it is reaped.
        with contextlib.suppress(FileNotFoundError):
            self.assertEqual(Path("/proc", child_id, "cmdline").read_text(), "")

    def test_unavailable_sanitizer_skips_the_step(self) -> None:
        step = Step("a", 20, lambda: self.runner.sanitize("unsupported"))
        self.assertRegex(self.run_steps(step, passes=True), "(?s)SKIPPED.*nothing was checked")

    def test_selected_steps_continue_after_failures(self) -> None:
        script = "echo row; echo other; echo row on stderr >&2"
        table = self.run_steps(
            Step("crash", 20, lambda: self.runner.run("sh", "-c", "kill -KILL $$")),
            Step("no-match", 20, lambda: self.runner.summarize("true")),
            Step("unselected", 20, lambda: self.runner.run("false")),
            Step("last", 20, lambda: self.runner.summarize("sh", "-c", script, pattern="row")),
            passes=False,
        )
        self.assertRegex(table, "crash +FAILED.*Killed\nno-match +FAILED.*\nlast +ok.* row\n$")


if __name__ == "__main__":
    unittest.main()
