"""Random call sequences. No call may crash, modify another tensor's state, or apply partially."""

import copy
from random import Random

import pytest
import torch

from placements import DTYPES, MOMENT_FORMATS, OPTIMIZER_CLASSES, SHAPES, Placement
from snapshots import take_snapshot
from support import get_params, roundtrip_pickle, roundtrip_state, set_grads

OPTIONS = {
    "lr": [0.1, 0, -1e-4, float("nan"), "fast"],
    "betas": [(0.5, 0.9), [0.9, 0.99], (1, 1), (0.9,)],
    "weight_decay": [0, 0.1],
    "amsgrad": [False, True],
    "moments": [*MOMENT_FORMATS, torch.bfloat16, "int4"],
    "master_weights": [False, True],
    "offload": [False, True, "mapped"],
}
EDITS = [
    torch.zeros_like,
    torch.Tensor.cpu,
    torch.Tensor.double,
    torch.Tensor.flatten,
    torch.Tensor.tolist,
    lambda tensor: tensor.cpu().clone().share_memory_(),
    lambda tensor: tensor.neg()._neg_view(),
    lambda tensor: tensor.new_zeros(7),
    lambda tensor: None,
]


class Fuzzer:
    """An optimizer, and the operations from which a sequence is sampled."""

    def __init__(self, device, seed):
        self.placement, self.rng, self.step_count = Placement(device), Random(seed), 0
        max_norm = self.rng.choice([None, 1.0])
        self.optimizer = OPTIMIZER_CLASSES[seed % 4](self.sample_params(), max_grad_norm=max_norm)

    def sample_params(self):
        return self.placement.make_random(self.rng.choice(DTYPES), self.rng.sample(SHAPES, 2))

    def sample_option(self):
        key = self.rng.choice(list(OPTIONS))
        return {key: self.rng.choice(OPTIONS[key])}

    def capture_state(self):
        groups = [repr(group | {"params": None}) for group in self.optimizer.param_groups]
        return take_snapshot(self.optimizer), groups

    def try_call(self, call):
        """Returns whether `call` succeeded. If it raised, asserts that it changed nothing."""
        before = self.capture_state()
        try:
            call()
        except (TypeError, ValueError):
            assert self.capture_state() == before
            return False
        return True

    def get_step_counts(self):
        entries = (self.optimizer.state.get(param, {}) for param in get_params(self.optimizer))
        return [torch.as_tensor(entry.get("step", 0)).sum().item() for entry in entries]

    def step(self):
        params = get_params(self.optimizer)
        self.optimizer.zero_grad()
        set_grads([param for param in params if self.rng.random() < 0.7], self.step_count)
        before, counts = take_snapshot(self.optimizer), self.get_step_counts()
        if not self.try_call(self.optimizer.step):
            return False
        self.step_count += 1
        for param, old, new in zip(params, before, take_snapshot(self.optimizer), strict=True):
            assert param.grad is not None or new == old
        pairs = zip(counts, params, strict=True)
        assert self.get_step_counts() == [count + (p.grad is not None) for count, p in pairs]
        return True

    def set_option(self):
        group = self.rng.choice(self.optimizer.param_groups)
        before = dict(group)
        group.update(self.sample_option())
        if not self.step():
            group.clear()
            group.update(before)

    def add_group(self):
        group = {"params": self.sample_params(), **self.sample_option()}
        self.try_call(lambda: self.optimizer.add_param_group(group))

    def mutate_entry(self, entry):
        """Removes or replaces one key. `EDITS` apply to tensors, so other values are removed."""
        key = self.rng.choice(sorted(entry))
        value = entry.pop(key)
        if isinstance(value, torch.Tensor) and (new := self.rng.choice(EDITS)(value)) is not None:
            entry[key] = new

    def edit_state(self):
        entry = self.optimizer.state[self.rng.choice(get_params(self.optimizer))]
        entry["mask"] = 1
        self.mutate_entry(entry)
        if not self.step():
            self.optimizer.state.clear()

    def load_mutated_state(self):
        state = roundtrip_state(self.optimizer)
        self.rng.choice(state["param_groups"]).update(self.sample_option())
        if entries := [entry for entry in state["state"].values() if entry]:
            self.mutate_entry(self.rng.choice(entries))
        if self.try_call(lambda: self.optimizer.load_state_dict(state)):
            assert self.step(), "step rejected a state that load_state_dict accepted"

    def clone_optimizer(self):
        before = self.capture_state()
        clone = self.rng.choice([copy.deepcopy, roundtrip_pickle])
        self.optimizer = clone(self.optimizer)
        assert self.capture_state() == before


# A mutated second moment may be negative, in which case the step skips that element.
@pytest.mark.filterwarnings("ignore::fused_adam.NonFiniteWarning")
@pytest.mark.parametrize("seed", range(12))
def test_random_call_sequence(device, seed):
    fuzzer = Fuzzer(device, seed)
    calls = [fuzzer.step, fuzzer.set_option, fuzzer.edit_state, fuzzer.load_mutated_state] * 3
    for call in fuzzer.rng.choices([*calls, fuzzer.add_group, fuzzer.clone_optimizer], k=50):
        call()
    assert fuzzer.step_count >= 10
