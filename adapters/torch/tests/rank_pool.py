"""A gloo process group on loopback, whose processes run the functions that tests submit."""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import fused_adam

WORLD_SIZE = 2
# conftest.py runs a test with one of these marks on every rank, and compares its return values.
on_two_ranks = pytest.mark.usefixtures("ranks")
on_three_ranks = pytest.mark.usefixtures("three_ranks")


def _init_rank(rank, world_size, store_path, with_gpus):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), OMP_NUM_THREADS="1")
    # Use gloo even on a machine with a GPU, because NCCL needs one GPU per rank.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    if not with_gpus:
        os.environ.update(CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    warnings.simplefilter("error", fused_adam.NonFiniteWarning)
    dist.init_process_group(
        "gloo", store_path.as_uri(), timeout=timedelta(seconds=60), rank=rank, world_size=world_size
    )


class RankPool(AbstractContextManager):
    """One process per rank, reused across tests because importing torch takes seconds."""

    def __init__(self, store_path, world_size=WORLD_SIZE, with_gpus=False):
        spawn = multiprocessing.get_context("spawn")
        self._pools = [
            ProcessPoolExecutor(1, spawn, _init_rank, (rank, world_size, store_path, with_gpus))
            for rank in range(world_size)
        ]

    def run(self, function, *arguments):
        """Returns each rank's result of `function`, or re-raises the exception of a failed rank."""
        futures = [pool.submit(function, *arguments) for pool in self._pools]
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            # When one rank fails the others time out, with an uninformative RuntimeError.
            raise min(errors, key=lambda error: isinstance(error, RuntimeError))
        return [future.result() for future in futures]

    def __exit__(self, *_):
        self.run(dist.destroy_process_group)
        for pool in self._pools:
            pool.shutdown()
