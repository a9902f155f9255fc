"""A CUDA context belongs to a thread, and any thread may use the GPU."""

import enum
import gc
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import MagicMock

import numpy as np
import pytest

import xtrain
from tests.support.helpers import toy_config, toy_corpus
from xtrain import backend, tensor
from xtrain.trainer import Trainer

Status = enum.IntEnum("Status", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_CONTEXT": 201})


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class StrictDriver(threading.local):
    """Each thread has a stack of contexts. A call fails unless the primary one is on top."""

    def __init__(self, calls):
        self.calls, self.contexts = calls, [None]

    def cuDevicePrimaryCtxRetain(self, ordinal):
        return Status.CUDA_SUCCESS, "primary"

    def cuCtxSetCurrent(self, context):
        self.calls.append("cuCtxSetCurrent")
        self.contexts[-1] = context
        return (Status.CUDA_SUCCESS,)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent(self):
        self.contexts.pop()

    def __getattr__(self, name):
        def call(*args):
            if self.contexts[-1] != "primary":
                return (Status.CUDA_ERROR_INVALID_CONTEXT,)
            self.calls.append(name)
            return Status.CUDA_SUCCESS, 1

        return call


@pytest.fixture
def driver():
    """A copy of the module for this test alone, over the strict driver."""
    pytest.importorskip("numba_cuda")
    spec = importlib.util.find_spec("xtrain.backend.cuda.driver")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.cu, module.Device = StrictDriver([]), MagicMock()
    return module


def test_whichever_call_a_thread_makes_first_finds_the_context(driver):
    event = driver.Event()
    assert in_a_new_thread(driver.allocate, 8) == 1
    assert in_a_new_thread(driver.allocate_pinned, 8) == 1
    assert in_a_new_thread(event.is_done)
    assert in_a_new_thread(lambda: (driver.stream(), driver.cu.contexts))[1] == ["primary"]


def test_a_thread_sets_its_context_once(driver):
    for _ in range(3):
        driver.upload(1, 2, 8)
    assert driver.cu.calls.count("cuCtxSetCurrent") == 1


def test_a_thread_that_only_collects_an_event_keeps_its_own_context(driver):
    events = [driver.Event()]

    def collect():
        driver.cu.contexts[-1] = "another library's"
        events.clear()
        return driver.cu.contexts

    assert in_a_new_thread(collect) == ["another library's"]
    assert driver.cu.calls.count("cuEventDestroy") == 1


@pytest.mark.gpu
def test_a_new_thread_makes_multiplies_and_reads_tensors():
    host = np.arange(12, dtype=np.float32).reshape(3, 4)

    def work():
        with xtrain.use(device="cuda", precision="fp32"):
            x = tensor(host)
            return (x @ x.transpose(0, 1) + 1).numpy()

    for result in work(), in_a_new_thread(work):
        np.testing.assert_array_equal(result, host @ host.T + 1)


@pytest.mark.gpu
def test_steps_that_each_run_in_a_new_thread_give_the_same_losses():
    """One thread runs the step eagerly, another captures it, and others replay it."""

    def losses(call):
        compute = dict(precision="bf16", graph=True)
        config = toy_config("cuda", model=dict(width=128, heads=2), compute=compute)
        trainer = Trainer(config, corpus=toy_corpus())

        def step():
            trainer.step()
            return trainer.metrics()["loss"]

        return [call(step) for _ in range(4)]

    with xtrain.use(device="cuda"):
        assert losses(in_a_new_thread) == losses(lambda step: step())


@pytest.mark.gpu
def test_a_capture_survives_garbage_collection_in_another_thread():
    from xtrain.backend.cuda import driver

    with xtrain.use(device="cuda"):
        count = backend.full((), 0)

        def add_one():
            backend.elementwise(lambda n: n + 1, count, out=count)

        add_one()
        garbage = [backend.full((1000,), 7), driver.Event(), driver.Graph(add_one)]

        def collect():
            garbage.clear()
            gc.collect()

        def step():
            add_one()
            in_a_new_thread(collect)
            add_one()

        driver.Graph(step).launch()
        assert backend.to_numpy(count) == 3
