"""State that a user or a wrapper puts into `optimizer.state`, and may keep references to."""

import numpy as np
import pytest
import torch

from assertions import assert_all_close, assert_state
from placements import CPU, OPTIMIZER_CLASSES, Placement
from snapshots import assert_rejected, assert_step_rejected, take_snapshot
from support import roundtrip_pickle, roundtrip_state, run_python, run_steps

HOGWILD_PROGRAM = """
import multiprocessing, torch, fused_adam
torch.set_num_threads(1)
for name in ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam"):
    param = torch.ones(3).share_memory_().requires_grad_()
    optimizer = getattr(fused_adam, name)([param], lr=0.01, weight_decay=0)
    for key, shape in [("step", 1), ("exp_avg", 3), ("exp_avg_sq", 3)]:
        optimizer.state[param][key] = torch.zeros(shape).share_memory_()
    context = multiprocessing.get_context("fork")
    lock = context.Lock()  # Hogwild can lose updates, in torch too, and the count must be exact.

    def run_steps():
        param.grad = torch.ones(3)
        for _ in range(5):
            with lock:
                optimizer.step()

    workers = [context.Process(target=run_steps) for _ in range(2)]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    print(optimizer.state[param]["step"].item(), round(param[0].item(), 5))
"""


def test_forked_workers_share_the_step_count():
    assert run_python("-c", HOGWILD_PROGRAM, device="cpu").splitlines() == ["10.0 0.9"] * 4


def make_zero_state(param, **tensor_options):
    moments = {key: torch.zeros(param.shape, **tensor_options) for key in ("exp_avg", "exp_avg_sq")}
    return {"step": torch.zeros(1), **moments}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_user_tensor_is_updated_in_place(placement, dtype):
    param = placement.make_ones(3)
    optimizer, user_state = placement.make_adamw([param]), make_zero_state(param, dtype=dtype)
    optimizer.state[param].update(user_state)
    optimizer.step()
    optimizer.step()
    assert all(optimizer.state[param][key] is tensor for key, tensor in user_state.items())
    assert user_state["step"].tolist() == [2]
    assert_state(optimizer, param, 0.8, 0.095, 0.00049975)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_buffer_behind_state_views_is_updated(placement, dtype):
    param, step_count = placement.make_ones(3), np.zeros(1)
    optimizer, buffer = placement.make_adamw([param]), torch.zeros(3, 2, dtype=dtype)
    views = {"exp_avg": buffer[:, 0], "exp_avg_sq": buffer[:, 1]}
    optimizer.state[param].update(views, step=torch.from_numpy(step_count))
    optimizer.step()
    optimizer.step()
    assert step_count == 2
    assert_all_close(buffer[:, 0], 0.095)
    buffer.zero_()
    step_count.fill(0)
    optimizer.step()
    assert_state(optimizer, param, p=0.7)


def test_shared_step_count_survives_state_initialization(placement):
    param, optimizer = placement.make_param_and_adamw(3, dtype=torch.bfloat16)
    step_count = torch.zeros((), dtype=torch.int64).share_memory_()
    optimizer.state[param]["step"] = step_count
    run_steps(optimizer, range(2))
    assert step_count.is_shared()
    assert step_count == 2


@pytest.mark.parametrize("dtype, moments", [(torch.bfloat16, "f32"), (torch.float32, "int8")])
def test_shared_state_that_needs_conversion_is_rejected(placement, dtype, moments):
    param = placement.make_ones(3)
    optimizer = placement.make_adamw([placement.make_ones(3), param], moments=moments)
    entry = make_zero_state(param, dtype=dtype)
    optimizer.state[param] = {key: tensor.share_memory_() for key, tensor in entry.items()}
    pattern = r"parameter 1 .* exp_avg is .* shares its memory.*clone"
    assert_step_rejected(optimizer, ValueError, pattern)


def test_unaliased_view_is_converted():
    param, optimizer = CPU.make_param_and_adamw(2, 3)
    optimizer.state[param] = make_zero_state(param)
    optimizer.state[param]["exp_avg"] = torch.zeros(6).bfloat16().view(2, 3)
    optimizer.step()
    assert_state(optimizer, param)


def test_one_tensor_can_initialize_several_step_counts(placement):
    params = [placement.make_ones(3), placement.make_ones(3, grad=None)]
    step_count = torch.zeros(())
    optimizer = placement.make_adamw(params)
    optimizer.state.update({param: {"step": step_count} for param in params})
    optimizer.step()
    run_steps(optimizer, range(2))
    assert [optimizer.state[param]["step"] for param in params] == [3, 2]


@pytest.mark.parametrize("wrapper_state", [{"mask": "custom"}, {"mask": "custom", "step": 0}])
@pytest.mark.parametrize("cls", OPTIMIZER_CLASSES)
def test_entry_with_only_wrapper_keys_is_initialized(device, cls, wrapper_state):
    param = Placement(device).make_ones(3)
    optimizer = cls([param], lr=0.1, weight_decay=0)
    optimizer.state[param].update(wrapper_state)
    optimizer.load_state_dict(roundtrip_state(roundtrip_pickle(optimizer)))
    optimizer.step()
    assert_state(optimizer, param)
    assert optimizer.state[param]["mask"] == "custom"


def test_sgd_state_is_not_mistaken_for_wrapper_keys():
    state = roundtrip_state(run_steps(torch.optim.SGD([CPU.make_ones(3)], momentum=0.9), range(1)))
    optimizer = CPU.make_adamw([CPU.make_ones(3)])
    with assert_rejected(optimizer, ValueError, "momentum_buffer.* another optimizer's"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("key", ["step", "exp_avg", "remainder_bf16"])
def test_state_on_meta_is_rejected(placement, key):
    param = placement.make_ones(3, dtype=torch.bfloat16)
    optimizer = run_steps(placement.make_adamw([("head", param)]), range(1))
    before = take_snapshot(optimizer)
    state = roundtrip_state(optimizer)
    entry = optimizer.state[param]
    state["state"][0][key] = entry[key].to("meta")
    with pytest.raises(ValueError, match=f"`head`: {key} is on meta.* materialize it"):
        optimizer.load_state_dict(state)
    optimizer.state[param] = state["state"][0]
    with pytest.raises(ValueError, match=f"`head`: {key} is on meta"):
        optimizer.step()
    optimizer.state[param] = entry
    assert take_snapshot(optimizer) == before


def test_state_is_not_loaded_for_a_weight_on_meta():
    state = roundtrip_state(run_steps(CPU.make_adamw([CPU.make_ones(3)]), range(1)))
    with pytest.raises(ValueError, match=r"parameter 0 .* weight is on meta"):
        CPU.make_adamw([Placement("meta").make_ones(3)]).load_state_dict(state)
