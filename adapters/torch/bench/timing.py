"""Interleaves the timed functions, so that drift in the machine's speed affects them equally."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Harness:
    """The device, the number of samples per median, and the baselines to exclude."""

    device: torch.device
    rounds: int
    dry_run: bool
    excluded: frozenset[str]

    def time_call(
        self, function: Callable[[], object], call_count: int = 1, wait: bool = True
    ) -> float:
        """Returns the seconds per call of `function`. With `wait=False`, only the host's time."""
        synchronize = torch.get_device_module(self.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            function()
        if wait:
            synchronize()
        return (time.perf_counter() - start) / call_count

    def measure_medians(
        self,
        functions: Mapping[str, Callable[[], object]],
        setup: Callable[[], object] | None = None,
        wait: bool = True,
    ) -> dict[str, float]:
        """Returns each function's median time after a warmup. `setup` runs untimed before calls."""

        def take_sample(name: str, call_count: int) -> float:
            if setup is None:
                return self.time_call(functions[name], call_count, wait)
            setup()
            return self.time_call(functions[name], 1, wait)

        call_counts = {}
        for name in functions:
            take_sample(name, 1)
            call_counts[name] = math.ceil(SAMPLE_SECONDS / take_sample(name, 1)) if wait else 1
        rounds = [
            {name: take_sample(name, call_counts[name]) for name in call_counts}
            for _ in range(self.rounds)
        ]
        return {name: statistics.median(times[name] for times in rounds) for name in call_counts}
