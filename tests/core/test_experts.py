"""Routing against NumPy and float64, and models with experts whose steps are replayed."""

import json

import numpy as np
import pytest
import torch

import xtrain
from tests.support.decoding import cached_logits, random_model
from tests.support.helpers import (
    assert_close,
    assert_same_bits,
    check,
    only_on_a_gpu,
    precision_of,
    switched,
    toy_config,
)
from tests.support.training import state_after, toy_trainer
from xtrain import XtrainError, bfloat16, float32, ops, tensor
from xtrain.forward_pass import Batch, ForwardPass
from xtrain.models.padding import token_weights
from xtrain.ops import grouped
from xtrain.trainer import Trainer

both_types = pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
BF16 = dict(precision="bf16")


def uneven_choices(tokens, picks, experts):
    """A few experts get most of the tokens, and every third gets none."""
    odds = 1 / np.arange(1, experts + 1) * (np.arange(experts) % 3 != 1)
    return np.random.default_rng(0).choice(experts, (tokens, picks), p=odds / odds.sum())


def check_routes(tokens, picks, experts):
    chosen = uneven_choices(tokens, picks, experts)
    places, counts = ops.route(tensor(chosen), experts)
    assert places.shape == chosen.shape
    order = torch.tensor(chosen).flatten().argsort(stable=True).numpy()
    assert np.array_equal(places.numpy().ravel()[order], np.arange(chosen.size))
    assert counts.tolist() == [(chosen == expert).sum() for expert in range(experts)]
    each = ops.count_choices(tensor(chosen), experts).numpy()
    assert np.array_equal(each, (chosen[..., None] == np.arange(experts)).sum(1))


@pytest.mark.parametrize("sizes", [(1, 1, 1), (0, 2, 3), (371, 3, 5), (9, 2, 300)], ids=str)
def test_the_sort_is_stable(device, sizes):
    check_routes(*sizes)


@only_on_a_gpu
@pytest.mark.parametrize("sizes", [(16384, 2, 8), (16384, 8, 64), (20001, 7, 1024)], ids=str)
def test_the_sort_at_size(cuda, sizes):
    check_routes(*sizes)


def check_layer(tokens, picks, experts, inputs, outputs, dtype, masters=(0, 1, 2)):
    chosen = uneven_choices(tokens, picks, experts)

    def ours(x, weights, gates):
        routes = ops.route(tensor(chosen), experts)
        rows = ops.grouped_linear(ops.dispatch(x, routes), weights, routes.counts)
        return ops.combine(rows, routes, gates)

    def theirs(x, weights, gates):
        y = x.new_zeros(tokens, outputs)
        for expert, weight in enumerate(weights.unbind()):
            token, k = map(torch.tensor, np.nonzero(chosen == expert))
            y = y.index_add(0, token, gates[token, k, None] * (x[token] @ weight.T))
        return y

    shapes = [(tokens, inputs), (experts, outputs, inputs), (tokens, picks)]
    check(shapes, ours, theirs, dtype, masters=masters)


@both_types
@pytest.mark.parametrize("widths", [(16, 264), (5, 3)], ids=str)
def test_there_and_back(device, dtype, widths):
    check_layer(11, 2, 4, *widths, dtype)


def test_weights_that_are_bf16_themselves(device):
    check_layer(11, 2, 4, 16, 8, bfloat16, masters=[0, 2])


@only_on_a_gpu
@pytest.mark.parametrize("sizes", [(16384, 2, 8, 768, 256), (4099, 8, 64, 256, 768)], ids=str)
def test_there_and_back_at_size(cuda, sizes):
    check_layer(*sizes, bfloat16)


def test_an_expert_that_does_not_exist(device):
    chosen, x = tensor([[0, 1], [2, 0], [1, -1], [1, 1]]), xtrain.ones(4, 8)
    if device == "cpu":
        with pytest.raises(IndexError, match="from -1 to 2 do not fit 2 experts"):
            ops.route(chosen, 2)
        return
    routes = ops.route(chosen, 2)
    y = ops.combine(ops.dispatch(x, routes), routes, xtrain.ones(4, 2)).numpy()
    assert np.array_equal(y[:, 0], [2, np.nan, np.nan, 2], equal_nan=True)


def test_what_does_not_fit_is_refused():
    x, weights, routes = xtrain.ones(2, 4), xtrain.ones(3, 5, 4), ops.route(tensor([[0], [2]]), 3)
    for words, call in {
        "integer ids": lambda: ops.route(x, 3),
        r"not \(2,\) among 3": lambda: ops.count_choices(tensor([0, 1]), 3),
        "do not fit tokens": lambda: ops.dispatch(x.T, routes),
        r"gates of \(2,\)": lambda: ops.combine(x, routes, xtrain.ones(2)),
        "do not fit weights": lambda: ops.grouped_linear(x, weights[0], routes.counts),
        r"expected integers \(3,\)": lambda: ops.grouped_linear(x, weights, tensor([1, 1])),
        r"counts \[1, 1, 1\]": lambda: ops.grouped_linear(x, weights, tensor([1, 1, 1])),
        r"counts \[3, -1, 0\]": lambda: ops.grouped_linear(x, weights, [3, -1, 0]),
    }.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()


def check_replay(steps, **sections):
    def run(graph):
        trainer = toy_trainer("cuda", compute=BF16 | dict(graph=graph), **sections)
        lines = [trainer.step() or trainer.metrics() for _ in range(steps)]
        lines.append([trainer.evaluate(), trainer.evaluate()])
        if graph:
            assert trainer.replay.captured and trainer.scorer.captured
        return lines, state_after(trainer, 0)

    (eager, first), (replayed, second) = run(False), run(True)
    assert eager == replayed and eager[-2]["expert_load"] != eager[-3]["expert_load"]
    assert_same_bits(first, second)


@pytest.mark.slow_to_emulate
def test_a_replayed_step_equals_an_eager_one(cuda):
    model = dict(width=32, experts=4, active_experts=2, balance=0.5)
    check_replay(3, model=model, train=dict(batch=2, eval_tokens=16))


@only_on_a_gpu
@pytest.mark.parametrize("experts, active, hidden", [(8, 2, 1024), (64, 8, 256)])
def test_a_replayed_step_equals_an_eager_one_at_size(cuda, experts, active, hidden):
    model = dict(family="llama", width=768, heads=12, context=128, hidden=hidden, layers=2)
    model |= dict(experts=experts, active_experts=active)
    check_replay(5, model=model, train=dict(batch=64, accumulate=2, eval_tokens=0))


@only_on_a_gpu
@pytest.mark.parametrize("gemm", ["cublas", "tensor_core"])
def test_the_host_path_gives_the_same_gradients(cuda, gemm, monkeypatch):
    """One layer routes the same both ways, since its router sees the same bits."""

    def gradients():
        model = dict(family="llama", width=256, heads=4, context=128, hidden=136, experts=16)
        compute = BF16 | dict(gemm=gemm, graph=False)
        trainer = toy_trainer(
            cuda, model=model, train=dict(batch=16, accumulate=2), compute=compute
        )
        trainer.step()
        return {name: p.grad.numpy() for name, p in trainer.model.named_parameters()}

    ours = gradients()
    monkeypatch.setattr(grouped, "groups_on_device", lambda dtype: False)
    for name, expected in gradients().items():
        assert_close(ours[name], expected, 4 * 2.0**-8, name)


def test_a_graph_is_refused_where_the_host_reads_the_counts(cuda):
    for compute in dict(precision="fp32"), BF16 | dict(gemm="tiled"):
        with pytest.raises(XtrainError, match="experts are replayed only in bf16"):
            toy_trainer(cuda, model=dict(experts=2), compute=compute | dict(graph=True))


def test_sampling_is_replayed(cuda, monkeypatch):
    from xtrain.backend.cuda import driver

    launches, launch = [], driver.Graph.launch
    monkeypatch.setattr(driver.Graph, "launch", lambda graph: launches.append(launch(graph)))

    def logits(graph):
        with switched(graph=graph, precision="bf16"), xtrain.no_grad():
            predict = cached_logits(random_model("experts", layers=1, width=8, hidden=8).eval(), 5)
            return np.array([predict([3, 1, 4, 1, 5][:end]) for end in range(2, 6)])

    assert np.array_equal(logits("auto"), logits(False)) and len(launches) == 2


@only_on_a_gpu
def test_mixtral_in_bf16(cuda, tmp_path):
    """Rounding tips a few close choices, so the typical position is judged and not the worst."""
    from tests.support import folders

    theirs, ids = (
        folders.their_model(tmp_path, "mixtral"),
        list(range(5, 5 + folders.CONTEXT)),
    )
    expected = folders.their_logits(theirs, ids)
    assert_close(folders.our_logits(tmp_path, ids), expected, 1e-4)
    with precision_of(bfloat16):
        errors = np.abs(folders.our_logits(tmp_path, ids) - expected).max(1)
    assert np.median(errors) < 4 * 2.0**-8 * np.abs(expected).max()


def test_text_ends_with_the_last_target(device):
    targets = tensor([[-1, 7, -1, -1], [0, -1, -1, 0], [-1, -1, -1, -1]])
    with ForwardPass(Batch(targets, targets)):
        assert token_weights(3, 4).tolist() == [[0.5, 0.5, 0, 0], [0.25] * 4, [0] * 4]
        assert token_weights(1, 2).tolist() == [[0.5, 0.5]]
    assert token_weights(3, 4).tolist() == [[0.25] * 4] * 3


def test_padding_is_not_balanced(real_device, tmp_path):
    pairs = [dict(prompt="abc"[: 1 + i % 3], completion="xyz"[i % 2 :]) for i in range(12)]
    (path := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))

    def norms(context, balance=1):
        model = dict(family="llama", context=context, experts=4, balance=balance)
        data = dict(path=str(path), tokenizer="byte")
        trainer = Trainer(toy_config(real_device, model=model, data=data))
        return [trainer.step() or trainer.metrics()["grad_norm"] for _ in range(3)]

    assert norms(8) == pytest.approx(norms(64), rel=1e-4)
    assert norms(8) != pytest.approx(norms(8, balance=0), rel=1e-2)
