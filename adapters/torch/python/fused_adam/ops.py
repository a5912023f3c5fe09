"""DeepSpeed's Adam operators, for callers that own the moments.

Moments are updated in place, so they must be f32 or bf16, on their parameter's device or all in
host memory, and have the parameter's layout. `step` counts from 1 and includes the current step.
There is no remainder, so 16-bit parameters are rounded stochastically. The random bits depend on
`optimizer_id`, `step` and the order of the calls within a step, so replicas must agree on those.
Calls from several threads are serialized.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import validate_initial_group
from ._step.batch import Batch, Operands
from ._step.diagnostics import NonFiniteMonitor
from ._step.executor import Executor
from ._step.options import StepOptions
from ._step.step import step_parameters
from ._utils.call_stack import disable_compile
from ._utils.params import prefix_errors
from ._utils.storage import check_storage
from ._utils.validation import check_writable

__all__ = ["adam_update", "adam_update_copy", "create_adam", "destroy_adam", "multi_tensor_adam"]

_MOMENT_FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16"}
# Bounds the call counts of a caller whose `step` values are not consecutive.
_MAX_TRACKED_STEPS = 1024


class _OperatorContext:
    """The executor of one `optimizer_id`, and the call counts that seed stochastic rounding.

    A tensor has no name, and its address differs among replicas. So it is identified by the number
    of earlier calls with the same `step`.
    """

    def __init__(self, optimizer_id: int) -> None:
        self._optimizer_id = int(optimizer_id)
        self._executor, self._monitor = Executor(), NonFiniteMonitor()
        self._call_counts: dict[int, int] = {}
        self._lock = threading.RLock()

    def run_batch(self, batch: Batch, step: int) -> None:
        with self._lock:
            call_count = self._call_counts.get(step, 0)
            batch.options = StepOptions(seed=((self._optimizer_id << 32) + call_count) % 2**64)
            # The caller owns the state, and has seen the error of any partial update.
            self._executor.clear_poison()
            step_parameters(batch, self._executor)
            if len(self._call_counts) > _MAX_TRACKED_STEPS:
                self._call_counts.clear()
            self._call_counts[step] = call_count + 1
            # The neighboring steps restart at 0, so that a resumed run gets the same seeds.
            self._call_counts.pop(step - 1, None)
            self._call_counts.pop(step + 1, None)
            self._monitor.update(self._executor.poll_status(), batch.native.describe_param)


# Each optimizer's `adamw_mode` and context.
_optimizers: dict[int, tuple[bool, _OperatorContext]] = {}
_multi_tensor_context = _OperatorContext(-1)


def create_adam(
    optimizer_id: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0,
    adamw_mode: bool = True,
    should_log: bool = False,
) -> int:
    """Registers `optimizer_id`. Only `adamw_mode` is stored: each update has the other options."""
    validate_initial_group(_make_group(lr, beta1, beta2, eps, weight_decay, True), {})
    _optimizers[optimizer_id] = bool(adamw_mode), _OperatorContext(optimizer_id)
    if should_log:
        print(f"fused_adam: optimizer {optimizer_id} is {'AdamW' if adamw_mode else 'Adam'}")
    return 0


def destroy_adam(optimizer_id: int) -> int:
    """Unregisters `optimizer_id`, if it is registered."""
    _optimizers.pop(optimizer_id, None)
    return 0


def adam_update(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
) -> int:
    """Takes one step on one tensor."""
    options = _make_group(lr, beta1, beta2, eps, weight_decay, bias_correction)
    _update_tensors(
        *_get_optimizer(optimizer_id), options, step, [(grads, params, exp_avg, exp_avg_sq)]
    )
    return 0


def adam_update_copy(
    optimizer_id: int,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    bias_correction: bool,
    params: Tensor,
    grads: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    device_copy: Tensor,
) -> int:
    """As `adam_update`, and writes the new f32 `params` to an f16 or bf16 tensor in the same pass.

    `device_copy` may be on any accelerator, where work queued later on the current stream sees it.
    """
    options = _make_group(lr, beta1, beta2, eps, weight_decay, bias_correction)
    tensors = [(grads, params, exp_avg, exp_avg_sq)]
    _update_tensors(*_get_optimizer(optimizer_id), options, step, tensors, device_copy)
    return 0


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Takes one step on lists of gradients, parameters, first moments and second moments.

    `mode` is 0 for Adam and 1 for AdamW. `chunk_size` has no effect; nor has `noop_flag`, which
    DeepSpeed's kernel does not read either.
    """
    if mode not in (0, 1):
        raise ValueError(f"mode must be 0 for Adam or 1 for AdamW, not {mode!r}")
    lengths = [len(tensors) for tensors in tensor_lists]
    if len(lengths) != 4 or len(set(lengths)) != 1:
        raise ValueError(f"tensor_lists must be 4 lists of one length, not of lengths {lengths}")
    options = _make_group(lr, beta1, beta2, eps, weight_decay, bool(bias_correction))
    _update_tensors(
        bool(mode), _multi_tensor_context, options, step, list(zip(*tensor_lists, strict=True))
    )


def _make_group(
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, bias_correction: bool
) -> dict[str, Any]:
    return {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": weight_decay,
        "bias_correction": bias_correction,
    }


def _get_optimizer(optimizer_id: int) -> tuple[bool, _OperatorContext]:
    if optimizer_id not in _optimizers:
        raise ValueError(f"there is no optimizer {optimizer_id}; call create_adam first")
    return _optimizers[optimizer_id]


@disable_compile
@torch.no_grad()
def _update_tensors(
    adamw_mode: bool,
    context: _OperatorContext,
    options: dict[str, Any],
    step: int,
    tensors: Sequence[Sequence[Tensor]],
    copy: Tensor | None = None,
) -> None:
    """Each item of `tensors` is a gradient, a parameter and its two moments."""
    if step < 1 or step != int(step):
        raise ValueError(f"step must be a positive integer, not {step!r}")
    if not tensors:
        return
    moment_dtypes = {moment.dtype for item in tensors for moment in item[2:]}
    if unsupported := moment_dtypes - _MOMENT_FORMATS.keys():
        raise TypeError(f"moments must be float32 or bfloat16, not {unsupported.pop()}")
    first_moment = tensors[0][2]
    dtype, device, is_offloaded = first_moment.dtype, first_moment.device, first_moment.is_cpu
    group = options | {
        "params": [param for _, param, *_ in tensors],
        "decoupled_weight_decay": adamw_mode,
        "moments": _MOMENT_FORMATS[dtype],
        "master_weights": False,
        "offload": is_offloaded,
    }
    batch = Batch([group], {}, {}, StepOptions())
    counters = torch.full((len(tensors),), int(step) - 1, dtype=torch.int64, device=device).unbind()
    for index, (grad, param, exp_avg, exp_avg_sq) in enumerate(tensors):
        entry = {"step": counters[index], "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        with prefix_errors(batch.groups, (0, index)):
            if batch.add(Operands((0, index), param, grad, copy, is_offloaded), entry):
                continue
            for key in ("exp_avg", "exp_avg_sq"):
                check_storage(entry[key], key)
                check_writable(entry[key], key)
            actual = " and ".join(
                f"{m.dtype} with shape {tuple(m.shape)} and strides {m.stride()} on {m.device}"
                for m in (exp_avg, exp_avg_sq)
            )
            raise ValueError(
                f"both moments must be {dtype}, with the parameter's shape and strides, and on "
                f"{device}, which must be the parameter's device or the CPU; they are {actual}"
            )
    context.run_batch(batch, int(step))
