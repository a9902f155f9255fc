"""Random tensors: what they depend on, and whether they pass for random."""

import math

import numpy as np
import pytest
from scipy import stats

import xtrain
from tests.support.helpers import dropout_pass
from xtrain import backend, nn, ops
from xtrain.forward_pass import Batch, ForwardPass, dropout_key, seeded

COUNT = 1 << 16
NOISE = 4.5 / math.sqrt(COUNT)  # a bound on a mean or a correlation of so many, in standard units


def draws():
    return [xtrain.rand(3, 5), xtrain.randint(-3, 2**35, (4,)), xtrain.randn(7)]


def test_the_hash_is_splitmix64(device):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # its first number from the seed 0
    with dropout_pass(np.int32([-7]), 0):
        found = xtrain.rand(5).tolist()
    stream = mix(((-7 << 32) + 1) % 2**64)
    assert found == [
        (mix((stream + i * 0x9E3779B97F4A7C15) % 2**64) >> 40) / 2**24 for i in range(5)
    ]


@pytest.mark.slow_to_emulate
def test_the_gpu_draws_what_the_cpu_does(cuda):
    with seeded(3):
        found = [x.numpy() for x in draws()]
    with xtrain.use(device="cpu"), seeded(3):
        uniform, whole, normal = (x.numpy() for x in draws())
    np.testing.assert_array_equal(found[0], uniform)
    np.testing.assert_array_equal(found[1], whole)
    np.testing.assert_allclose(found[2], normal, atol=1e-5)


def test_the_distributions(real_device):
    with seeded(0):
        uniform, normal = xtrain.rand(COUNT).numpy(), xtrain.randn(COUNT).numpy()
        dice = xtrain.randint(1, 7, (COUNT,)).numpy()
        huge = xtrain.randint(3 * 2**61, (COUNT // 16,)).numpy()
        coins = xtrain.bernoulli(xtrain.ones(COUNT) * 0.2).numpy()
        halves = xtrain.rand(COUNT, dtype=xtrain.bfloat16).float().numpy()
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3
    assert stats.kstest(normal, "norm").pvalue > 1e-3
    for power, moment, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs((normal**power).mean() - moment) < NOISE * math.sqrt(variance)
    bits = (uniform * 2**24).astype(int)[:, None] >> np.arange(24) & 1
    assert abs(bits.mean(0) - 0.5).max() < NOISE / 2
    assert (dice.dtype, dice.min(), dice.max()) == (np.int64, 1, 6)
    assert stats.chisquare(np.bincount(dice)[1:]).pvalue > 1e-3
    assert stats.kstest(huge / (3 * 2.0**61), "uniform").pvalue > 1e-3  # `%` alone would fail
    assert abs(coins.mean() - 0.2) < NOISE * 0.4
    assert (halves.min(), halves.max()) == (0, 255 / 256)


def test_rows_columns_calls_and_steps_are_independent(real_device):
    samples = []
    for step in range(3):
        with dropout_pass(dropout_key(0, step), 0):
            samples += [xtrain.rand(16, COUNT // 16).numpy() for _ in range(3)]
    samples += [np.roll(samples[0], shift, axis) for shift in (1, 2) for axis in (0, 1)]
    correlations = np.corrcoef([x.ravel() for x in samples])
    assert abs(correlations - np.eye(len(samples))).max() < NOISE
    pairs, _, _ = np.histogram2d(*samples[0].reshape(-1, 2).T, bins=16)
    assert stats.chisquare(pairs.ravel()).pvalue > 1e-3


@pytest.mark.parametrize("parts", [2, 3, 6])
def test_a_split_of_the_batch_changes_nothing(real_device, parts):
    pairs = xtrain.zeros(6, 2, 5, dtype=xtrain.int32)
    batch = Batch(pairs, pairs, dropout_key=backend.array(dropout_key(1, 2)))

    def drawn(batch):
        B = len(batch.inputs)
        with ForwardPass(batch):
            by_sequence = [
                xtrain.rand(B),
                xtrain.randn(B, 1),
                xtrain.randint(9, (2 * B, 5)),
                xtrain.rand(10 * B, 3),
                ops.dropout(xtrain.ones(2 * B, 5, 4), 0.5),
            ]
            shared = [xtrain.rand(()), xtrain.randn(12 * 7)]
        return [x.numpy() for x in by_sequence], [x.tolist() for x in shared]

    by_sequence, shared = drawn(batch)
    split = [drawn(part) for part in batch.split(parts)]
    for i, whole in enumerate(by_sequence):
        np.testing.assert_array_equal(np.concatenate([part[0][i] for part in split]), whole)
    assert all(part[1] == shared for part in split)


def test_a_replay_draws_afresh_for_a_new_key(device):
    ids = xtrain.zeros(2, 3, dtype=xtrain.int32)

    def step(key):
        with ForwardPass(Batch(ids, ids, dropout_key=key)):
            return xtrain.rand(2, 3).array

    replayed = backend.replay(step)
    found = [backend.to_numpy(replayed(dropout_key(0, n))).tobytes() for n in (0, 1, 2, 0)]
    assert len(set(found)) == 3 and found[3] == found[0]
    assert replayed.captured == (device == "cuda")


class Noisy(nn.Module):
    def __init__(self):
        self.weight = nn.Parameter(xtrain.randn(4) * 0.1)

    def forward(self, x):
        return (x * self.weight * xtrain.randn_like(x)).tanh() * xtrain.rand_like(x)


def test_activation_checkpointing_draws_the_same_again(real_device):
    def run(wrap):
        with seeded(5):
            model = Noisy()
            wrap(model)(xtrain.ones(3, 4)).sum().backward()
            return model.weight.grad.tolist(), xtrain.rand(2).tolist()

    assert run(xtrain.recompute) == run(lambda model: model)


def test_outside_a_step_they_follow_the_seed(real_device):
    def twice(seed):
        with seeded(99):  # so that the seed does not outlast the test
            xtrain.manual_seed(seed)
            return Noisy().weight.tolist(), Noisy().weight.tolist()

    first, second = twice(1)
    assert first != second and twice(1) == (first, second) and twice(2)[0] != first


def test_pytorchs_arguments(real_device):
    x = xtrain.ones(2, 3, dtype=xtrain.float16)
    assert xtrain.rand((2, 3)).shape == xtrain.randint(5, size=(2, 3)).shape == (2, 3)
    assert xtrain.randint(low=4, high=5, size=()).item() == xtrain.randint(4, 5, [1]).item() == 4
    assert xtrain.randint(high=1, size=(2,), dtype=xtrain.int32).tolist() == [0, 0]
    assert xtrain.randn(0, 3).shape == (0, 3) and xtrain.randn(2, requires_grad=True).requires_grad
    for like in xtrain.rand_like(x), xtrain.randint_like(x, 7), xtrain.bernoulli(x):
        assert (like.shape, like.dtype) == (x.shape, x.dtype)


@pytest.mark.parametrize(
    "expression, words",
    [
        ("rand(-1)", "negative"),
        ("randn(2, dtype=int64)", "floats"),
        ("randint(3, 3, (2,))", "cannot draw"),
        ("randint(2**40, (2,), dtype=int32)", "cannot draw"),
        ("randint(0, 5)", "size"),
    ],
)
def test_a_mistake_is_named(expression, words):
    with pytest.raises((TypeError, ValueError), match=words):
        eval(expression, {name: getattr(xtrain, name) for name in xtrain.__all__})
