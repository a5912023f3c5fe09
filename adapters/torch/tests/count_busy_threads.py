"""For each thread count in its arguments, prints how many of torch's threads are busy in a step."""

import os
import sys
import time
from pathlib import Path

# Spin-waiting threads would count as busy.
os.environ.update(OMP_WAIT_POLICY="passive", MKL_DYNAMIC="false", OPENBLAS_NUM_THREADS="1")

import torch

import fused_adam


def read_cpu_ticks():
    """Returns the user-mode CPU time of each thread, in clock ticks."""
    tasks = Path("/proc/self/task").iterdir()
    return {t.name: int((t / "stat").read_text().rpartition(")")[2].split()[11]) for t in tasks}


weight = torch.ones(1 << 23)
optimizer = fused_adam.AdamW([weight])
for thread_count in sys.argv[1:]:
    torch.set_num_threads(int(thread_count))
    weight.grad = weight + 1
    before, start = read_cpu_ticks(), time.process_time()
    while time.process_time() - start < 0.6:
        optimizer.step()
    after = read_cpu_ticks()
    print(sum(after.get(thread, 0) > ticks + 1 for thread, ticks in before.items()))
