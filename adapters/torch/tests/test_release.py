"""`release_gradients` is bitwise identical to the standard training loop, or raises an error."""

import copy
import gc
import math
import threading
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_adam
from assertions import assert_all_close
from placements import (
    CPU,
    CPU_OFFLOAD,
    GPU,
    OFFLOAD,
    Placement,
    make_pytest_params,
    require_devices,
)
from release_support import TiedMlp, accumulate_in_f32, make_mlp, set_bucket_bytes, train_mlp
from snapshots import assert_rejected, assert_step_rejected, list_to_bits, take_snapshot, to_bits

OFFLOAD_PLACEMENTS = make_pytest_params(cpu_offload=CPU_OFFLOAD, gpu_offload=OFFLOAD)
ALL_PLACEMENTS = make_pytest_params(cpu=CPU, gpu=GPU) + OFFLOAD_PLACEMENTS
all_placements = pytest.mark.parametrize("placement", ALL_PLACEMENTS)
offload_placements = pytest.mark.parametrize("placement", OFFLOAD_PLACEMENTS)


@pytest.fixture(autouse=True)
def _use_small_buckets():
    with set_bucket_bytes(10_000):
        yield


def run_backward(model, optimizer, accumulate=False, seed=0):
    loss = model(seed)
    with optimizer.release_gradients(accumulate=accumulate):
        loss.backward()


def make_reference(placement, **options):
    model, optimizer = make_mlp(placement, **options)
    if placement.offload:
        accumulate_in_f32(optimizer)
    return model, optimizer


@all_placements
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"moments": "int8", "master_weights": False, "amsgrad": True, "seed": 5},
        {"dtype": torch.float32, "max_tensor_norm": 0.5, "ema": 0.9},
    ],
    ids=["default", "stochastic-rounding", "per-tensor-norms"],
)
def test_bitwise_identical_to_standard_loop(placement, micro_batches, options):
    train = partial(train_mlp, micro_batches=micro_batches)
    expected = train(*make_reference(placement, **options), release=False)
    assert train(*make_mlp(placement, **options), release=True) == expected


@offload_placements
@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("max_tensor_norm", [None, 0.1])
def test_offload_clips_exactly(placement, micro_batches, max_tensor_norm):
    options = {"max_grad_norm": 0.5, "max_tensor_norm": max_tensor_norm}
    model, optimizer = make_mlp(placement, **options)
    train = partial(train_mlp, micro_batches=micro_batches)
    expected = train(*make_reference(placement, **options), release=False)
    assert train(model, optimizer, release=True) == expected
    assert optimizer.grad_norm > 0.5


@all_placements
def test_weights_are_updated_when_backward_ends(placement):
    model, optimizer = make_mlp(placement)
    before = take_snapshot(optimizer)
    run_backward(model, optimizer, accumulate=True)
    assert take_snapshot(optimizer) == before
    assert (model.tied.grad is None) == placement.offload
    run_backward(model, optimizer)
    after = take_snapshot(optimizer)
    changed = [new != old for new, old in zip(after, before, strict=True)]
    assert changed.count(False) == 2, "only the unused and frozen parameters are unchanged"
    assert all(param.grad is None for param in model.parameters())
    optimizer.step()
    assert take_snapshot(optimizer) == after


@all_placements
def test_parameter_unused_in_the_last_micro_batch_is_updated(placement):
    def run_variant(model, optimizer, release):
        for accumulate, model.layer_order in [(True, [0, 1, 2]), (False, [2, 3])]:
            run_backward(model, optimizer, accumulate) if release else model(0).backward()
        optimizer.step()
        return take_snapshot(optimizer)

    actual = run_variant(*make_mlp(placement), release=True)
    assert actual == run_variant(*make_reference(placement), release=False)


@offload_placements
def test_backward_outside_the_context_is_accumulated(placement):
    model, optimizer = make_mlp(placement)
    optimizer.param_groups[0]["lr"] *= 0.9
    run_backward(model, optimizer, accumulate=True)
    model(1).backward()
    optimizer.step()
    expected, _ = train_mlp(*make_reference(placement), release=False, micro_batches=2, steps=1)
    assert take_snapshot(optimizer) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_mapped_group_behaves_like_a_resident_group(micro_batches):
    model, optimizer = make_mlp(GPU, offload="mapped", max_tensor_norm=0.5)
    reference = make_mlp(GPU, max_tensor_norm=0.5)
    expected = train_mlp(*reference, release=False, micro_batches=micro_batches)
    assert train_mlp(model, optimizer, release=True, micro_batches=micro_batches) == expected
    optimizer.max_grad_norm = 1
    with assert_rejected(optimizer, ValueError, "offload=True"):
        run_backward(model, optimizer)


@pytest.mark.gpu
def test_groups_with_mixed_placements():
    require_devices("cuda:1")

    def run_variant(release):
        resident = [CPU, Placement("cuda:0"), Placement("cuda:1")]
        placements = [*resident, OFFLOAD, Placement("cuda:1", offload=True)]
        models = nn.ModuleList(TiedMlp(placement.device) for placement in placements)
        models.append(TiedMlp("cuda", torch.float64))
        models.forward = lambda seed: sum(model(seed).float().cpu() for model in models)
        pairs = zip(models, [*placements, CPU], strict=True)
        groups = [{"params": model.parameters(), "offload": p.offload} for model, p in pairs]
        return train_mlp(models, fused_adam.AdamW(groups, max_tensor_norm=0.5), release, steps=2)

    assert run_variant(release=True) == run_variant(release=False)


@all_placements
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(placement, reentrant):
    model, optimizer = make_mlp(placement)
    model.reentrant = reentrant
    actual = train_mlp(model, optimizer, release=True)
    assert actual == train_mlp(*make_mlp(placement), release=False)


@all_placements
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", [[0, 1, 0], [0, 0]])
def test_layer_checkpointed_twice(placement, reentrant, order):
    def make_checkpointed(factory, **options):
        model, optimizer = factory(placement, **options)
        model.reentrant, model.layer_order = reentrant, order
        return model, optimizer

    if not reentrant:
        actual = train_mlp(*make_checkpointed(make_mlp), release=True)
        assert actual == train_mlp(*make_checkpointed(make_mlp), release=False)
        return
    with pytest.raises(RuntimeError, match=r"`layers\.0\..*second gradient.*use_reentrant=False"):
        train_mlp(*make_checkpointed(make_mlp), release=True)
    if placement.offload:
        expected = train_mlp(*make_checkpointed(make_reference, max_grad_norm=1), release=False)
        with set_bucket_bytes(1 << 20):
            actual = train_mlp(*make_checkpointed(make_mlp, max_grad_norm=1), release=True)
            assert actual == expected


@all_placements
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda p: p.data], ids=["detach", "data"])
def test_update_of_a_weight_saved_for_backward_is_deferred(placement, alias):
    def run_variant(release):
        first, second = placement.make_random(shapes=[(100, 100)] * 2)
        optimizer = placement.make_adamw([first, second])
        loss = ((first @ alias(second)) @ second).sum()
        with optimizer.release_gradients() if release else nullcontext():
            loss.backward()
        assert (first.grad is None) == release
        optimizer.step()
        return take_snapshot(optimizer)

    assert run_variant(release=True) == run_variant(release=False)


@all_placements
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("size", [4, 100], ids=["in-a-bucket", "updated"])
def test_recomputation_that_reads_a_released_weight_is_rejected(placement, reentrant, size):
    first, second = placement.make_random(shapes=[(size, size)] * 2)
    optimizer = placement.make_adamw([("first", first), ("second", second)])
    hidden = checkpoint(lambda x: (x @ second.detach()).tanh(), first, use_reentrant=reentrant)
    loss = (hidden @ second).sum()
    with pytest.raises(RuntimeError, match="`second` is read after"), optimizer.release_gradients():
        loss.backward()
    assert type(second) is nn.Parameter


@all_placements
def test_forward_during_a_partial_update_is_rejected(placement):
    model, optimizer = make_mlp(placement)
    with optimizer.release_gradients():
        model(0).backward()
        with pytest.raises(RuntimeError, match="`tied` is read after"), torch.no_grad():
            model(1)
    optimizer.step()


def test_zero_grad_inside_the_context_removes_read_guards():
    model, optimizer = make_mlp(CPU)
    with optimizer.release_gradients():
        model(0).backward()
        with pytest.warns(RuntimeWarning, match="already been updated"):
            optimizer.zero_grad()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}


def test_two_optimizers_cannot_release_one_parameter():
    model, optimizer = make_mlp(CPU)
    other = CPU.make_adamw([("tied", model.tied)])
    rejection = assert_rejected(other, RuntimeError, "another optimizer.*`tied`")
    with optimizer.release_gradients(), rejection:
        run_backward(model, other)
    run_backward(model, other)


def test_hook_can_read_metadata_of_a_released_weight():
    model, optimizer = make_mlp(CPU)
    weight, reads = model.layers[-1].weight, []
    model.tied.register_hook(lambda _: reads.append((weight.grad, torch.ones_like(weight).shape)))
    run_backward(model, optimizer)
    assert reads == [(None, weight.shape)]


def test_warns_if_aliased_weights_retain_many_gradients():
    model, optimizer = make_mlp(CPU)
    state_dict = model.state_dict()
    with pytest.warns(RuntimeWarning, match="keeps 8 gradients.*state_dict"):
        assert train_mlp(model, optimizer, release=True) == train_mlp(*make_mlp(CPU), release=False)
    raises = pytest.raises(torch.OutOfMemoryError, match="keeps 7 gradients")
    with inject_backward_failure(model.tied), raises:
        run_backward(model, optimizer)
    optimizer.zero_grad()
    del state_dict
    run_backward(model, optimizer)
    assert model.tied.grad is None


@offload_placements
def test_clip_grad_norm_reads_accumulated_gradients(placement):
    def run_variant(release):
        model, optimizer = make_mlp(placement)
        for seed in range(2):
            run_backward(model, optimizer, True, seed) if release else model(seed).backward()
            norm = fused_adam.clip_grad_norm_(optimizer, 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return take_snapshot(optimizer), to_bits(norm)

    assert run_variant(release=True) == run_variant(release=False)


@offload_placements
def test_zero_grad_drops_accumulated_gradients(placement):
    model, optimizer = make_mlp(placement)
    run_backward(model, optimizer, accumulate=True, seed=9)
    optimizer.zero_grad()
    actual = train_mlp(model, optimizer, release=True)
    assert actual == train_mlp(*make_mlp(placement), release=False)


@all_placements
def test_non_finite_values_are_reported(placement):
    finite, non_finite = placement.make_ones(5000, grad=None), placement.make_ones(5000, grad=None)
    optimizer = placement.make_adamw([("good", finite), ("bad", non_finite)])

    with pytest.warns(fused_adam.NonFiniteWarning, match="last in parameter `bad`$"):
        for _ in range(4):
            with optimizer.release_gradients():
                (finite.sum() + math.nan * non_finite.sum()).backward()
            assert_all_close(non_finite, 1)
            optimizer.step()


@offload_placements
def test_non_finite_norm_skips_the_step_and_drops_gradients(placement):
    param, optimizer = placement.make_param_and_adamw(3, grad=None, max_grad_norm=9)

    with pytest.warns(fused_adam.NonFiniteWarning, match="skipped 1 step"):
        for factor in (math.inf, 1, 1):
            with optimizer.release_gradients():
                (factor * param).sum().backward()
            optimizer.step()
            param.cpu()
    assert_all_close(param, 0.8)


@pytest.mark.parametrize("accumulate", [False, True])
def test_resident_group_rejects_max_grad_norm(accumulate):
    model, optimizer = make_mlp(CPU_OFFLOAD, max_grad_norm=1)
    optimizer.param_groups[1]["offload"] = False
    with assert_rejected(optimizer, ValueError, "group 1.*max_tensor_norm.*offload=True"):
        run_backward(model, optimizer, accumulate)
    model(0).backward()
    optimizer.step()


# Keyed by the expected error message.
LATE_CHANGES = {
    "lr changed": lambda model, optimizer: optimizer.param_groups[1].update(lr=0.5),
    "lr changed ": lambda model, optimizer: optimizer.param_groups[0]["lr"].mul_(2),
    "an option": lambda model, optimizer: setattr(optimizer, "max_grad_norm", 1),
    "second gradient": lambda model, optimizer: model(1).backward(),
    "second gradient,": run_backward,
    "grad_scale": lambda model, optimizer: setattr(optimizer, "grad_scale", torch.tensor(2.0)),
    "norm is unknown": lambda model, optimizer: fused_adam.clip_grad_norm_(optimizer, 1),
}


@pytest.mark.parametrize("placement", [CPU, CPU_OFFLOAD], ids=["resident", "offload"])
@pytest.mark.parametrize("message", LATE_CHANGES)
def test_change_after_backward_is_rejected(placement, message):
    model, optimizer = make_mlp(placement, lr=torch.tensor(0.01))
    run_backward(model, optimizer)

    with assert_rejected(optimizer, RuntimeError, message):
        LATE_CHANGES[message](model, optimizer)
        optimizer.step()


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("max_norm, summary", [(None, "8 parameter.s. had"), (1, "no weight had")])
def test_loss_scaling_is_rejected(unscales, max_norm, summary):
    model, optimizer = make_mlp(CPU_OFFLOAD, torch.float32, max_grad_norm=max_norm)
    scaler = torch.GradScaler("cpu")
    with optimizer.release_gradients():
        scaler.scale(model(0)).backward()
    if unscales:
        scaler.unscale_(optimizer)
    with assert_rejected(optimizer, RuntimeError, f"GradScaler.*{summary}"):
        scaler.step(optimizer)


def test_deepspeed_step_arguments():
    def run_variant(accumulate):
        model = TiedMlp("cpu", torch.float32)
        optimizer = fused_adam.DeepSpeedCPUAdam(model.parameters())
        copies = [torch.zeros_like(param).half() for param in model.parameters()]
        model(0).backward() if accumulate is None else run_backward(model, optimizer, accumulate)
        optimizer.step(fp16_param_groups=copies, grad_scale=0.3)
        return take_snapshot(optimizer), list_to_bits(copies)

    assert run_variant(accumulate=True) == run_variant(None)
    with pytest.raises(RuntimeError, match=r"cannot apply.*accumulate=True"):
        run_variant(accumulate=False)


def test_step_is_rejected_inside_the_context_but_accepts_a_closure():
    model, optimizer = make_mlp(CPU)
    with pytest.raises(RuntimeError, match="call step after"), optimizer.release_gradients():
        optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.9
    optimizer.step(lambda: run_backward(model, optimizer))
    assert take_snapshot(optimizer) == train_mlp(*make_mlp(CPU), release=False, steps=1)[0]


def inject_backward_failure(param):
    def fail(_):
        raise torch.OutOfMemoryError("injected failure")

    return param.register_hook(fail)


@all_placements
def test_failed_backward_reports_updated_weights(placement):
    model, optimizer = make_mlp(placement)
    before = take_snapshot(optimizer)
    with inject_backward_failure(model.tied), pytest.raises(torch.OutOfMemoryError) as raised:
        run_backward(model, optimizer)
    after = take_snapshot(optimizer)
    changed_count = sum(new != old for new, old in zip(after, before, strict=True))
    assert changed_count > 0
    summary = f"{changed_count} parameter.s. had already been updated"
    raised.match(summary)
    for call in (optimizer.step, lambda: run_backward(model, optimizer)):
        with assert_rejected(optimizer, RuntimeError, f"{summary}.*zero_grad"):
            call()
    assert optimizer.state_dict()["state"]
    with pytest.warns(RuntimeWarning, match=summary):
        optimizer.zero_grad()
    train_mlp(model, optimizer, release=True, steps=1)


@offload_placements
def test_failed_backward_without_updates_can_be_retried(placement):
    model, optimizer = make_mlp(placement, max_grad_norm=0.5)
    rejection = assert_rejected(optimizer, torch.OutOfMemoryError, "no weight had changed")
    with inject_backward_failure(model.tied), rejection:
        run_backward(model, optimizer, seed=9)
    assert_step_rejected(optimizer, RuntimeError, "zero_grad")
    optimizer.zero_grad()
    actual = train_mlp(model, optimizer, True)
    assert actual == train_mlp(*make_mlp(placement, max_grad_norm=0.5), release=False)


def test_zero_grad_instead_of_step_warns():
    model, optimizer = make_mlp(CPU)
    run_backward(model, optimizer)
    with pytest.warns(RuntimeWarning, match="8 parameter.s. had already been updated"):
        optimizer.zero_grad()


@pytest.mark.parametrize("accumulate", [False, True])
def test_invalid_gradient_is_rejected_by_name(accumulate):
    embedding = nn.Embedding(4, 2, sparse=True)
    optimizer = CPU_OFFLOAD.make_adamw(embedding.named_parameters())
    with assert_rejected(optimizer, TypeError, "`weight`: the gradient is sparse"):
        run_backward(lambda _: embedding(torch.tensor(1)).sum(), optimizer, accumulate)


@all_placements
def test_no_hooks_references_or_threads_are_leaked(placement):
    model, optimizer = make_mlp(placement)
    threads = set(threading.enumerate())
    train_mlp(model, optimizer, release=True, micro_batches=2, steps=1)
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
    assert take_snapshot(copy.deepcopy(optimizer)) == take_snapshot(optimizer)
    optimizer_ref = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert optimizer_ref() is None
    for thread in set(threading.enumerate()) - threads:
        if thread.name.startswith("fused_adam"):
            thread.join(60)
            assert not thread.is_alive()


def test_options_that_are_set_before_backward_apply_inside_the_context():
    (model, optimizer), (reference, expected) = make_mlp(CPU), make_mlp(CPU, max_tensor_norm=0.01)
    with optimizer.release_gradients():
        optimizer.max_tensor_norm = 0.01
        model(0).backward()
    optimizer.step()
    reference(0).backward()
    expected.step()
    assert take_snapshot(optimizer) == take_snapshot(expected)
