"""Collects released gradients in buckets, and processes each full bucket.

A bucket becomes a step over its parameters, or is accumulated on the host. Each tensor has its own
step count and random bits, so the results do not depend on how the buckets are partitioned.
"""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._step.batch import Batch
from .._step.builders import build_bucket_batch, read_step_options
from .._step.executor import Executor
from .._step.options import StepOptions
from .._step.step import step_parameters
from .._utils.dtensor import get_local_tensor
from .._utils.params import ParamGrad, prefix_errors
from .._utils.tensors import get_version
from .host_gradients import Accumulation, HostGradients
from .policy import GradientPolicy, ReleasedParam
from .worker import Worker

# Each bucket costs about one step's host time, and occupies device memory until it is full.
TARGET_BUCKET_COUNT, MIN_BUCKET_BYTES, MAX_BUCKET_BYTES = 16, 4 << 20, 128 << 20

# It takes the number of CPU threads to use.
_Job: TypeAlias = Callable[[int], None]


@dataclass(slots=True)
class Bucket:
    """Gradients with one policy, produced on one stream. The CPU's stream is `None`."""

    policy: GradientPolicy
    stream: torch.Stream | None
    # Keyed by `id(param)`.
    entries: dict[int, ParamGrad] = field(default_factory=dict)
    nbytes: int = 0


class BucketProcessor:
    """Owns the buckets, the worker thread and the streams of one optimizer's released gradients.

    Attributes:
        bucket_bytes: The size at which a bucket is full.
        grad_norms: With `max_tensor_norm`, the per-tensor norms of each bucket since the last step.
        options_snapshot: The `snapshot_options` of the first update since the last step.
    """

    def __init__(self, executor: Executor) -> None:
        self.host_gradients = HostGradients()
        # The worker reuses the step's pinned memory. Device updates must not wait for its lock.
        self._host_executor, self._device_executor = executor, executor.create_child()
        self._worker = Worker()
        self._buckets: dict[tuple[GradientPolicy, torch.Stream | None], Bucket] = {}
        # The streams on which weights are being written.
        self._update_streams: set[torch.Stream] = set()
        self.bucket_bytes = self._thread_count = 0
        self.reset()

    def reset(self) -> None:
        """Starts a new step."""
        self.host_gradients.grads.clear()
        # A list, because the worker and autograd's threads append to it concurrently.
        self._updated_counts: list[int] = []
        self.grad_norms: list[Tensor] = []
        self.options_snapshot: list[dict[str, Any]] | None = None

    @property
    def updated_count(self) -> int:
        """The number of parameters whose update has begun since the last step."""
        return sum(self._updated_counts)

    def configure(self, params: list[ReleasedParam]) -> None:
        """Prepares for a backward pass that releases the gradients of `params`."""
        nbytes = sum(param.local_nbytes for param in params) // TARGET_BUCKET_COUNT
        self.bucket_bytes = min(max(nbytes, MIN_BUCKET_BYTES), MAX_BUCKET_BYTES)
        self._thread_count = torch.get_num_threads()

    def get_bucket(self, policy: GradientPolicy, stream: torch.Stream | None) -> Bucket:
        """Returns the bucket that collects such gradients."""
        if (bucket := self._buckets.get((policy, stream))) is None:
            bucket = self._buckets[policy, stream] = Bucket(policy, stream)
        return bucket

    @torch.no_grad()
    def flush(self, optimizer: Optimizer, bucket: Bucket) -> None:
        """Processes and empties `bucket`, whose stream must be the current one."""
        entries, stream = list(bucket.entries.values()), bucket.stream
        bucket.entries, bucket.nbytes = {}, 0
        if bucket.policy is GradientPolicy.UPDATE_ON_DEVICE:
            self._prepare_update(optimizer, entries, self._device_executor)(self._thread_count)
            if stream is not None:
                # FSDP2 allocates gradients on one stream, and may finish them on another.
                for _, _, grad in entries:
                    get_local_tensor(grad).record_stream(stream)
        else:
            stream = self._submit(
                self._prepare_host_jobs(optimizer, entries, bucket.policy), stream
            )
        if stream is not None and bucket.policy is not GradientPolicy.ACCUMULATE_ON_HOST:
            self._update_streams.add(stream)

    def flush_all(self, optimizer: Optimizer) -> None:
        """Processes the partly filled buckets."""
        for bucket in self._buckets.values():
            if bucket.entries:
                with bucket.stream or nullcontext():
                    self.flush(optimizer, bucket)
        self._buckets.clear()

    def wait(self) -> None:
        """Waits for the worker, and makes the current streams wait for all updates."""
        self._worker.wait()
        self._join_update_streams()

    def cancel(self) -> None:
        """Discards the work that has not started, and waits for the remainder as `wait` does."""
        self._buckets.clear()
        self._worker.cancel()
        self._join_update_streams()

    def _join_update_streams(self) -> None:
        for stream in self._update_streams:
            if stream != (current := torch.accelerator.current_stream(stream.device)):
                current.wait_stream(stream)
        self._update_streams.clear()

    def _prepare_host_jobs(
        self, optimizer: Optimizer, entries: list[ParamGrad], policy: GradientPolicy
    ) -> list[_Job]:
        accumulation, host_grads = Accumulation(), self.host_gradients.grads
        for index, (position, param, grad) in enumerate(entries):
            # A step's only gradient needs no accumulator, since converting it to f32 is exact.
            if policy is GradientPolicy.ACCUMULATE_ON_HOST or id(param) in host_grads:
                with prefix_errors(optimizer.param_groups, position):
                    accumulator = self.host_gradients.add(accumulation, param, grad)
                entries[index] = position, param, accumulator
        jobs: list[_Job] = [functools.partial(accumulation.run, self._host_executor)]
        if policy is GradientPolicy.UPDATE_ON_HOST:
            jobs.append(self._prepare_update(optimizer, entries, self._host_executor))
            for _, param, _ in entries:
                host_grads.pop(id(param), None)
        return jobs

    def _submit(self, jobs: list[_Job], stream: torch.Stream | None) -> torch.Stream | None:
        """Runs `jobs` after the work on `stream`, and returns the stream that they use."""

        def run_jobs(thread_count: int) -> None:
            # Popping a job frees its gradients before the backward pass is unblocked.
            while jobs:
                jobs.pop(0)(thread_count)

        # On the CPU, a second thread would only compete for cores. MPS is not thread-safe.
        if stream is None or stream.device.type == "mps":
            run_jobs(self._thread_count)
            return stream
        # The backward pass needs a core too.
        thread_count = max(1, self._thread_count - 1)
        return self._worker.submit(functools.partial(run_jobs, thread_count), stream)

    def _prepare_update(
        self, optimizer: Optimizer, entries: list[ParamGrad], executor: Executor
    ) -> _Job:
        """Builds the batch of `entries`, and returns the job that applies it."""
        options = read_step_options(optimizer)
        if self.options_snapshot is None:
            self.options_snapshot = snapshot_options(optimizer, options)
        batch = build_bucket_batch(optimizer, options, entries)
        # Autograd must reject these weights from now on, not only once the worker has run.
        torch.autograd.graph.increment_version(batch.native.written_tensors)
        batch.native.written_tensors.clear()
        return functools.partial(self._run_update, batch, len(entries), executor)

    def _run_update(
        self, batch: Batch, param_count: int, executor: Executor, thread_count: int
    ) -> None:
        try:
            grad_norms = step_parameters(batch, executor, thread_count).grad_norms
        finally:
            if batch.is_committed:
                self._updated_counts.append(param_count)
        if grad_norms is not None:
            self.grad_norms.append(grad_norms)


def snapshot_options(optimizer: Optimizer, options: StepOptions) -> list[dict[str, Any]]:
    """Returns all options of an update, in a form that later edits do not affect."""

    def freeze_value(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), get_version(value)
        return tuple(map(freeze_value, value)) if isinstance(value, list | tuple) else value

    keys = {"bias_correction", "maximize", *optimizer.defaults}
    groups = [{key: freeze_value(g.get(key)) for key in keys} for g in optimizer.param_groups]
    return [{"max_tensor_norm": options.max_tensor_norm, "seed": options.seed}, *groups]
