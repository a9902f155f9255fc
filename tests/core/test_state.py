"""Nothing leaks: not from one thread to another, and not from a kept result to later steps."""

import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xtrain
from tests.support.helpers import assert_same_bits, switched
from xtrain import backend, nn, optim, tensor
from xtrain.config import ModelConfig
from xtrain.forward_pass import Batch
from xtrain.models import GPT2
from xtrain.step import train_step


@pytest.fixture
def eager_switching():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def test_two_loops_in_two_threads_give_what_they_give_in_turn(real_device, eager_switching):
    def learn(seed, precision):
        with xtrain.use(device=real_device, precision=precision):
            xtrain.manual_seed(seed)
            model = GPT2(ModelConfig(layers=1, width=16, context=8, vocab_size=11, dropout=0.2))
            optimizer = optim.AdamW(model)
            ids = tensor(np.random.default_rng(seed).integers(0, 11, (4, 9)))
            for _ in range(10):
                train_step(model, optimizer, Batch(ids[:, :-1], ids[:, 1:]).split(2))
                with xtrain.no_grad():
                    model(ids[:, :-1]).numpy()
            return model.state_dict()

    jobs = [1, 2], ["fp32", "bf16"]
    in_turn = list(map(learn, *jobs))
    with ThreadPoolExecutor(2) as threads:
        for got, expected in zip(threads.map(learn, *jobs), in_turn, strict=True):
            assert_same_bits(got, expected)
    assert (nn.Parameter(1.0) * 2).requires_grad


def test_a_thread_follows_the_main_threads_choice_until_it_makes_its_own():
    def in_a_thread(work):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(work).result()

    def precision():
        return backend.current().precision

    assert threading.current_thread() is threading.main_thread()
    with xtrain.use(device="cpu", precision="bf16"), xtrain.no_grad():
        assert in_a_thread(precision) == "bf16"
        assert in_a_thread(lambda: (nn.Parameter(1.0) * 2).requires_grad)
        assert (
            in_a_thread(lambda: xtrain.use(device="cpu", precision="fp16") and precision())
            == "fp16"
        )
        assert precision() == in_a_thread(precision) == "bf16"
        with backend.using(backend.Settings()):  # as a trainer does in its step
            assert in_a_thread(precision) == "bf16"


@pytest.mark.parametrize("fused", [False, True])
def test_kept_results_add_no_work_to_later_steps(fused):
    def calls_in_a_step():
        calls = []
        sys.setprofile(lambda *event: calls.append(None))
        try:
            step()
        finally:
            sys.setprofile(None)
        return len(calls)

    def step():
        optimizer.zero_grad()
        loss = (layer(x) ** 2).mean()
        loss.backward()
        optimizer.step()
        kept.extend([loss, loss.detach() * 2, (layer(x) ** 2).mean()])  # done, lazy, and on a tape

    with switched(fused=fused):
        layer, x, kept = nn.Linear(4, 4), xtrain.ones(8, 4), []
        optimizer = optim.AdamW(layer)
        for _ in range(3):
            step()
        early = calls_in_a_step()
        for _ in range(100):
            step()
        assert calls_in_a_step() < 1.1 * early


def test_kept_predictions_hold_no_copy_of_the_weights():
    layer, x, kept, expected = nn.Linear(256, 256, bias=False), xtrain.ones(1, 256), [], []
    optimizer = optim.AdamW(layer)
    tracemalloc.start()
    try:
        for _ in range(20):
            with xtrain.no_grad():
                kept.append(layer(x))
            expected.append(layer.weight.numpy().sum(1))
            optimizer.zero_grad()
            (layer(x) ** 2).mean().backward()
            optimizer.step()
        assert tracemalloc.get_traced_memory()[0] < 2 * layer.weight.array.nbytes
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose([y.numpy()[0] for y in kept], expected, atol=1e-5)


def test_a_lazy_op_sees_no_later_write_to_the_result_of_another():
    buffer = nn.Buffer(backend.full((2,), 0))
    first = tensor([1.0, 2]) * 2
    second = first + 1
    buffer.assign(1)  # an unrelated write, while neither has run
    first.data[...] = 0
    assert second.tolist() == [3, 5]
