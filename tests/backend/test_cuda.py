"""Device arrays, the pool, uploads and capture."""

import inspect

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import xtrain
from tests.support.helpers import assert_close, switched, toy_config, toy_corpus
from xtrain import backend, bfloat16, ops, tensor
from xtrain.backend import cpu
from xtrain.backend.settings import package
from xtrain.backend.types import CaptureError, Destination
from xtrain.diagnostics.profiler import profile
from xtrain.trainer import Trainer


def test_both_backends_have_the_same_primitives(cuda):
    other = package("cuda")
    assert other.__all__ == cpu.__all__
    for name in set(cpu.__all__) - {"seconds_between"}:  # the emulator has its own of that
        ours, theirs = (list(inspect.signature(getattr(x, name)).parameters) for x in (other, cpu))
        assert ours == theirs, name


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_views_agree_with_numpy(cuda, data):
    shape = data.draw(npst.array_shapes(max_dims=3, max_side=6))
    host = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) + 2**30  # beyond float32
    order = data.draw(st.permutations(range(host.ndim)))
    key = data.draw(npst.basic_indices(host.transpose(order).shape, allow_newaxis=True))
    ours, theirs = backend.array(host).transpose(order)[key], np.asarray(host.transpose(order)[key])
    first = data.draw(st.sampled_from([n for n in range(1, 7) if theirs.size % n == 0]))
    new_shape = first, 1, theirs.size // first
    assert np.array_equal(backend.to_numpy(ours), theirs)
    assert np.array_equal(backend.to_numpy(ours.reshape(new_shape)), theirs.reshape(new_shape))


def test_every_function_that_a_formula_may_use(cuda):
    from xtrain_kernels.elementwise import FUNCTIONS

    def formula(x, y):
        inputs = {
            "where": (x > 1, x, y),
            "invert": (x > 1,),
            "bitwise_and": (x > 1, y > 1),
            "bitwise_or": (x > 1, y > 1),
        }
        return tuple(
            getattr(np, n)(*inputs.get(n, (x, y)[: getattr(getattr(np, n), "nin", 0)]))
            for n in FUNCTIONS
        )

    x, y = np.random.default_rng(0).uniform(0.1, 3, (2, 33)).astype(np.float32)
    outs = tuple(backend.empty(x.shape, np.float32) for _ in FUNCTIONS)
    backend.elementwise(formula, backend.array(x), backend.array(y), out=outs)
    for name, got, expected in zip(
        FUNCTIONS, outs, formula(x.astype(float), y.astype(float)), strict=True
    ):
        assert_close(backend.to_numpy(got), expected, 1e-6, name)


def test_what_a_formula_cannot_do_is_named(cuda):
    x = backend.full((4,), 1)
    with pytest.raises(TypeError, match="cannot use arctan"):
        backend.elementwise(np.arctan, x)
    with pytest.raises(TypeError, match="np.where"):
        backend.elementwise(lambda x: x if x > 0 else 0, x)
    with pytest.raises(TypeError, match="on the CPU"):
        backend.elementwise(np.add, x, np.ones(4, np.float32))


def test_a_bad_id_gives_nan_and_not_a_dead_gpu(cuda):
    rows = ops.embedding(tensor([1, 10**9, -5]), tensor(np.ones((2, 4)))).numpy()
    assert np.isnan(rows).all(1).tolist() == [False, True, True]
    assert np.isnan(ops.cross_entropy(tensor(np.ones((1, 4))), tensor([4])).item())


def test_a_queued_upload_is_not_overwritten(cuda):
    slot, total, host = (
        backend.full((1024,), 0),
        backend.full((1024,), 0),
        np.empty(1024, np.float32),
    )
    for value in range(200):
        host[:] = value
        backend.write(slot, host)
        backend.deposit(slot, Destination(total, add=True))
    assert (backend.to_numpy(total) == sum(range(200))).all()


def test_reading_on_the_host_stops_a_capture(cuda):
    count = backend.full((), 0)

    def step():
        backend.elementwise(lambda n: n + 1, count, out=count)
        backend.to_numpy(count)

    with switched(graph=True):
        strict = backend.replay(step)
        strict()
        with pytest.raises(CaptureError, match="reads a tensor on the host"):
            strict()
    lenient = backend.replay(step)
    with pytest.warns(UserWarning, match="without graph replay"):
        for _ in range(3):
            lenient()
    assert backend.to_numpy(count) == 4  # a capture that is given up has done nothing


@pytest.mark.parametrize("size", [3000, 17000])  # the pool lends only a graph's large blocks
def test_a_replay_does_not_overwrite_arrays_made_after_its_capture(cuda, size):
    total = backend.full((size,), 0)
    replay = backend.replay(
        lambda: backend.deposit(backend.full((size,), 1), Destination(total, True))
    )
    replay(), replay()
    kept = backend.full((size,), 7)  # may take the block that the graph uses for its ones
    replay()
    backend.trim()
    replay()
    assert (backend.to_numpy(kept) == 7).all()
    assert (backend.to_numpy(total) == 4).all()


def test_steps_neither_grow_the_pool_nor_wait_for_the_gpu(cuda, monkeypatch):
    from xtrain.backend.cuda import driver, memory

    trainer = Trainer(toy_config(cuda), corpus=toy_corpus())
    trainer.step(), trainer.step()
    reserved = memory.pool.reserved
    for name in ("synchronize", "download", "allocate"):
        monkeypatch.setattr(driver, name, None)
    for _ in range(3):
        trainer.step()
    assert memory.pool.reserved == reserved


def test_two_streams_never_share_a_temporary(cuda):
    from xtrain.backend.cuda.memory import pool

    with backend.overlap() as alongside:
        first = backend.full((777,), 1).ptr
        assert alongside(backend.full, (777,), 2).ptr != first
    assert first not in pool.live


@pytest.mark.gpu
def test_work_alongside_comes_after_what_went_before_and_before_what_follows():
    """The arrays are large, so that a stream which did not wait would read stale values."""
    with xtrain.use(device="cuda"):
        x, copy, total = (
            backend.full((1 << 27,), 0),
            backend.full((1 << 27,), 0),
            backend.full((), 0),
        )

        def step():
            backend.elementwise(lambda x: x + 1, x, out=x)
            with backend.overlap() as alongside:
                alongside(backend.deposit, x[::-1], Destination(copy))
            backend.elementwise(lambda t, a, b: t + a + b, total, copy[0], copy[-1], out=total)

        for run in [step] * 3 + [backend.replay(step)] * 4:
            run()
        assert backend.to_numpy(total) == 2 * sum(range(1, 8))


def test_running_out_of_memory_says_how_much(cuda):
    with pytest.raises(MemoryError, match="4096.00 GiB more are needed"):
        backend.empty((1 << 40,), np.float32)


def test_the_profile_counts_every_matmul(device):
    trainer = Trainer(toy_config(device), corpus=toy_corpus())
    entries = profile(trainer, repeats=1)
    tokens, weights = 4 * 8, 12 * 16 * 16 + 128 * 16
    assert sum(entry.flops for entry in entries) == 6 * tokens * (weights + 2 * 8 * 16)
    assert all(entry.seconds >= 0 for entry in entries)
    assert any(
        entry.name.startswith("Fused.backward") and "norm" in entry.fused for entry in entries
    )


@pytest.mark.gpu
def test_past_two_to_the_31_logits_the_last_row_is_right():
    rng, rows, vocab = np.random.default_rng(0), 43 * 1024, 50304
    x, head = (rng.standard_normal((n, 64), np.float32).astype(bfloat16) / 2 for n in (rows, vocab))
    targets = np.full(rows, -1)
    targets[-1] = vocab - 2
    with xtrain.use(device="cuda", precision="bf16"):
        hidden = tensor(x, np.float32, requires_grad=True)
        logits = ops.linear(hidden, tensor(head))
        last = logits[-1].numpy().astype(np.float64)
        assert_close((logits * 2)[-1].numpy(), 2 * last, 0)
        loss = ops.cross_entropy(logits, tensor(targets), overwrite=True)
        loss.backward()
        assert_close(last, head.astype(np.float64) @ x[-1].astype(np.float64), 2.0**-8)
        probabilities = np.exp(last) / np.exp(last).sum()
        assert loss.item() == pytest.approx(-np.log(probabilities[-2]), rel=1e-5)
        assert_close(
            hidden.grad.numpy()[-1],
            probabilities @ head.astype(np.float64) - head[-2].astype(np.float64),
            2.0**-7,
        )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape, axes", [((9000, 776), (0,)), ((1 << 23,), (0,)), ((3, 1 << 20), (1,))]
)
def test_reductions_that_take_two_launches(shape, axes):
    host = np.random.default_rng(0).standard_normal(shape, np.float32)
    wide = host.astype(np.float64)
    with xtrain.use(device="cuda"):
        for kind, expected in [
            ("sum", wide.sum(axes)),
            ("max", wide.max(axes)),
            ("squares", (wide**2).sum(axes)),
        ]:
            assert_close(
                backend.to_numpy(backend.reduce(kind, backend.array(host), axes)),
                expected,
                1e-5,
                kind,
            )


@pytest.mark.parametrize("beta", [0, 1])
def test_a_float32_matmul_can_be_written_as_bfloat16(cuda, beta):
    """As when a float32 router sends its gradient back to a bfloat16 input."""
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones((3, 4), np.float32)
    out = backend.full((2, 4), 5 if beta else np.nan, xtrain.bfloat16)
    backend.matmul(backend.array(a), backend.array(b), out, alpha=2, beta=beta)
    np.testing.assert_array_equal(backend.to_numpy(out).astype(np.float32), 2 * a @ b + 5 * beta)


@pytest.mark.parametrize("size", [4, 17000])
def test_a_replay_reserves_the_place_of_an_array_that_its_step_once_kept(cuda, size):
    """As when a module keeps an activation on `self`, and an evaluation replaces it."""
    kept = []

    def step():
        kept[:] = [backend.full((size,), 1)]

    with switched(graph=True):
        replay = backend.replay(step)
        replay()
        replay()
        kept.clear()
        mine = backend.full((size,), 7)
        replay()
    assert backend.to_numpy(mine).tolist() == [7] * size


def test_a_model_made_before_the_gpu_was_chosen_is_named(cuda):
    with xtrain.use(device="cpu"):
        layer = xtrain.nn.Linear(2, 2)
    for mistake in lambda: layer(tensor([[1.0, 2]])), layer.state_dict:
        with pytest.raises(TypeError, match="on the CPU"):
            mistake()


def test_a_tensor_on_the_gpu_is_read_while_the_cpu_is_in_use(cuda):
    """As after `train`, which leaves the caller's device as it was."""
    x = xtrain.tensor([[1.0, 2.0], [3.0, 4.0]]).T
    with xtrain.use(device="cpu"):
        assert x.numpy().tolist() == [[1, 3], [2, 4]]
