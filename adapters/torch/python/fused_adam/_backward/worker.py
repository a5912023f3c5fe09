"""The background thread that processes released gradients concurrently with the backward pass."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from .read_guard import exempt_current_thread

# One running and one queued, so that the thread is never idle while there is work.
_MAX_PENDING_JOBS = 2


class Worker:
    """Runs jobs in order, each on a dedicated stream of its device."""

    def __init__(self) -> None:
        # The thread is persistent, since OpenMP creates a team for each thread that calls it.
        self._pool = ThreadPoolExecutor(1, "fused_adam", initializer=exempt_current_thread)
        self._jobs: deque[Future[None]] = deque()
        self._streams: dict[torch.device, torch.Stream] = {}

    def submit(self, job: Callable[[], None], producer: torch.Stream) -> torch.Stream:
        """Queues `job` after the work that is now on `producer`, and returns the job's stream.

        It blocks only if the queue is full, and raises the error of an earlier job.
        """
        if (stream := self._streams.get(producer.device)) is None:
            # The host waits for these small kernels, so they get priority over backward's.
            stream = self._streams[producer.device] = torch.Stream(producer.device, priority=-1)
        inputs_ready = producer.record_event()

        def run_job() -> None:
            with stream:
                stream.wait_event(inputs_ready)
                job()

        self.wait(_MAX_PENDING_JOBS - 1)
        self._jobs.append(self._pool.submit(run_job))
        return stream

    def wait(self, max_pending: int = 0) -> None:
        """Waits until at most `max_pending` jobs remain, and raises the first error."""
        while len(self._jobs) > max_pending:
            # The job stays in the queue during the wait, so that Ctrl-C cannot lose track of it.
            wait([self._jobs[0]])
            self._jobs.popleft().result()

    def cancel(self) -> None:
        """Cancels the queued jobs, and waits for a running one, ignoring its errors."""
        for job in reversed(self._jobs):
            job.cancel()
        wait(self._jobs)
        self._jobs.clear()
