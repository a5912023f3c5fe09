"""fused_adam's classes as the client optimizer of a DeepSpeed engine on two ranks."""

from unittest import mock

import pytest
import torch
from accelerate.utils.deepspeed import map_pytorch_optim_to_deepspeed

import fused_adam
from assertions import assert_near
from distributed_support import LR, MAX_NORM, Model, make_batch, train_reference
from rank_pool import on_two_ranks
from support import get_params


def make_engine(cls, zero_config, bf16=False, **options):
    # Imported here, after the rank has set DS_ACCELERATOR.
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    model = Model()
    groups = [{"params": [model.tall]}, {"params": [model.flat]}]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": MAX_NORM,
        "bf16": {"enabled": bf16},
        "zero_optimization": zero_config,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    # On a CPU, DeepSpeed would compile a shared-memory transport and ask torch to pin memory.
    get_accelerator().pin_memory = lambda tensor, *_, **__: tensor
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        optimizer = cls(groups, lr=LR, weight_decay=0.01, **options)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_engine(engine, steps):
    for step in steps:
        engine.backward(engine(make_batch(step).to(engine.module.tall.dtype)))
        engine.step()


@on_two_ranks
@pytest.mark.parametrize(
    "cls, zero_config",
    [
        (fused_adam.AdamW, {"stage": 0}),
        (fused_adam.AdamW, {"stage": 1}),
        (fused_adam.FusedAdam, {"stage": 2}),
        (fused_adam.AdamW, {"stage": 3}),
        (fused_adam.DeepSpeedCPUAdam, {"stage": 2, "offload_optimizer": {"device": "cpu"}}),
    ],
)
def test_engine_trains_saves_and_resumes(cls, zero_config, tmp_path):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    first = make_engine(cls, zero_config)
    train_engine(first, range(3))
    first.save_checkpoint(tmp_path)
    engine = make_engine(cls, zero_config)
    engine.load_checkpoint(tmp_path)
    train_engine(engine, range(3, 6))

    def get_full_tensor(param, key):
        if zero_config["stage"] == 0:
            return engine.optimizer.state[param][key] if key else param
        return safe_get_full_optimizer_state(param, key) if key else safe_get_full_fp32_param(param)

    reference, _ = train_reference(6)
    params = engine.module.parameters()
    for param, reference_param in zip(params, get_params(reference), strict=True):
        assert_near(get_full_tensor(param, None), reference_param, 2e-6)
        for key in ("exp_avg", "exp_avg_sq"):
            assert_near(get_full_tensor(param, key), reference.state[reference_param][key], 2e-6)


@on_two_ranks
@pytest.mark.parametrize("stage", [1, 3])
def test_bf16_engine_matches_torch(stage):
    def run_variant(cls):
        engine = make_engine(cls, {"stage": stage}, bf16=True)
        train_engine(engine, range(6))
        assert {param.dtype for param in engine.module.parameters()} == {torch.bfloat16}
        # Keyed by this rank's partitions of the engine's f32 master weights.
        state = engine.optimizer.optimizer.state
        assert len(state) == 2
        return [t for p, entry in state.items() for t in (p, entry["exp_avg"], entry["exp_avg_sq"])]

    results = run_variant(fused_adam.AdamW), run_variant(torch.optim.AdamW)
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, 2e-6)


@on_two_ranks
@pytest.mark.parametrize("norm_group", [None, "replicated"])
def test_optimizer_clipping_is_rejected(norm_group):
    with pytest.raises(RuntimeError, match="gradient_clipping"):
        options = {"max_grad_norm": 1, "norm_group": norm_group}
        train_engine(make_engine(fused_adam.AdamW, {"stage": 1}, **options), range(1))


@pytest.mark.parametrize("name, expected", [("AdamW", 0.4995), ("Adam", 0.49)])
def test_accelerate_keeps_the_decay_mode_when_mapping_to_deepspeed(name, expected):
    param = torch.full((3,), 0.5, requires_grad=True)
    param.grad = torch.zeros(3)
    optimizer = getattr(fused_adam, name)([param], lr=0.01, weight_decay=0.1)
    map_pytorch_optim_to_deepspeed(optimizer).step()
    assert param.tolist() == pytest.approx([expected] * 3)
