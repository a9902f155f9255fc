"""What the engine's tests share."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from xtrain import backend, ops, tensor
from xtrain.config import config_from_dict
from xtrain.data import Corpus, Split, Tokenizer
from xtrain.forward_pass import ForwardPass, Generator

# The relative error of one rounding. An op may be a few of these from the truth: a bf16 op rounds
# its result and what it saves; fp32 sums and approximate exponentials lose a few more places.
ROUNDING = {xtrain.float32: 2.0**-24, xtrain.bfloat16: 2.0**-8, xtrain.float16: 2.0**-11}
ROUNDINGS = {xtrain.float32: 64, xtrain.bfloat16: 2, xtrain.float16: 2}
# For a test of the fixture `cuda` that the emulator cannot run.
only_on_a_gpu = pytest.mark.parametrize(
    "cuda", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def slow(*values):
    """One case of a test, left to `make test-full`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def switched(**changes):
    return xtrain.use(dataclasses.replace(backend.current(), **changes))


def precision_of(dtype):
    return switched(precision={xtrain.bfloat16: "bf16", xtrain.float16: "fp16"}.get(dtype, "fp32"))


def assert_close(got, expected, tolerance, what=""):
    """Every element, relative to the largest that was expected."""
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    assert got.shape == expected.shape, what
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=what)
    assert np.isfinite(got).all(), what


def check(shapes, ours, theirs=None, dtype=xtrain.float32, positive=False, ops=1, masters=()):
    """The value and every gradient of `ours`, against `theirs` in PyTorch's float64.

    `ops` is how many roundings to `dtype` lie in a chain. `masters` lists inputs kept in float32.
    """
    rng = np.random.default_rng(0)
    draw = (lambda s: rng.uniform(0.5, 2, s)) if positive else rng.standard_normal
    values = [np.asarray(draw(shape)).astype(dtype) for shape in shapes]
    types = [xtrain.float32 if i in masters else dtype for i in range(len(values))]
    inputs = [xtrain.tensor(x, t, requires_grad=True) for x, t in zip(values, types, strict=True)]
    references = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in values]
    with precision_of(dtype):
        got, expected = ours(*inputs), (theirs or ours)(*references)
        grad = np.asarray(rng.standard_normal(tuple(expected.shape))).astype(dtype)
        value = got.numpy()
        got.backward(xtrain.tensor(grad, got.dtype))
    expected.backward(torch.tensor(grad.astype(np.float64)))

    tolerance = ROUNDING[dtype] * ROUNDINGS[dtype] * ops
    assert_close(value, expected.detach(), tolerance, "value")
    for i, (x, reference) in enumerate(zip(inputs, references, strict=True)):
        assert x.grad.dtype == x.dtype
        assert_close(x.grad.numpy(), reference.grad, tolerance, f"gradient {i}")


def toy_corpus(vocab=65):
    """Tokens that follow each other by a rule, most of the time: something to learn."""
    rng = np.random.default_rng(0)
    ids = np.cumsum(rng.choice([1, 1, 1, 7], 6000)) % vocab
    tokenizer = Tokenizer.from_characters(map(chr, range(48, 48 + vocab)))
    return Corpus(tokenizer, Split(ids[:5700]), Split(ids[5700:]), "toy", None)


def toy_config(device, **sections):
    base = {
        "model": dict(layers=1, heads=2, width=16, context=8),
        "optim": dict(warmup=2, lr=3e-3),
        "train": dict(steps=20, batch=4, eval_tokens=64, sample_tokens=0),
        "compute": dict(device=device, precision="fp32"),
    }
    return config_from_dict(
        {name: base.get(name, {}) | sections.get(name, {}) for name in base | sections}
    )


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name


def dropout_pass(key, first_sequence):
    """A forward pass whose dropout has this key, from this sequence of a batch on."""
    random = Generator(np.random.SeedSequence(0), backend.array(key), first_sequence)
    return ForwardPass(random=random)


def check_cross_entropy(width, vocab, fused, dtype):
    """With ignored targets, and with columns past `vocab` that only pad."""
    targets = np.array([[0, vocab - 1, -1], [-1, 17, 17]])

    def theirs(x):
        return F.cross_entropy(
            x[..., :vocab].reshape(-1, vocab), torch.tensor(targets).ravel(), ignore_index=-1
        )

    with switched(fused=fused):
        check(
            [(2, 3, width)],
            lambda x: ops.cross_entropy(x * 1, tensor(targets), vocab=vocab, overwrite=True),
            theirs,
            dtype,
        )
