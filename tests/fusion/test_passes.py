"""Fusion leaves out passes over memory, and the results stay those of PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from tests.support.helpers import check, precision_of, toy_config, toy_corpus
from xtrain import bfloat16, float16, float32, nn, optim, tensor
from xtrain.config import ModelConfig
from xtrain.diagnostics.profiler import profile
from xtrain.models import build_model
from xtrain.trainer import Trainer


def library_of(x):
    return (torch, F) if isinstance(x, torch.Tensor) else (xtrain, nn.functional)


def convolution(x, weight):
    """Causal and depthwise, from shifted slices."""
    taps, length = weight.shape[0], x.shape[1]
    padded = library_of(x)[1].pad(x, (0, 0, taps - 1, 0))
    return x + sum(padded[:, i : i + length] * weight[i] for i in range(taps))


@pytest.mark.parametrize("taps", [3, 11])
def test_shifted_slices(real_device, taps):
    def model(x, weight):
        return convolution(library_of(x)[1].rms_norm(x, (6,), eps=0.1), weight)

    check([(2, 13, 6), (taps, 6)], model)


@pytest.mark.parametrize("slice_first", [True, False])
def test_a_slice_adds_to_the_gradient_that_a_matmul_wrote(device, slice_first):
    def model(x, wide, narrow):
        linear = library_of(x)[1].linear
        x = x.tanh()
        layers = [lambda: linear(x, wide).sum(0), lambda: linear(x[..., 2:5], narrow).sum(0)]
        first, second = [layer() for layer in layers[:: -1 if slice_first else 1]]
        return first * second

    check([(3, 7), (4, 7), (4, 3)], model)


def test_a_slice_leaves_a_shared_gradient_alone(device):
    def model(x, y):
        x, y = x.softmax(-1), y.softmax(-1)
        part = x[:, 1:3].sum(0).sum()
        return (x + y) * part  # x and y are sent the same array

    check([(3, 5), (3, 5)], model)


@pytest.mark.parametrize("uses", [1, 2])
def test_a_gradient_that_passes_through_a_sum_is_written_where_it_belongs(real_device, uses):
    def model(x, gate, other):
        first, second = x.softmax(-1).split([2, 1], 1)
        mixed = second + gate * other
        mixed.tolist()  # which ends the chain
        y = (mixed * first).tanh().exp()
        return y + second if uses == 2 else y

    check([(3, 3, 8), (3, 1, 1), (3, 1, 8)], model)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_norm_of_a_stream_in_16_bits(device, weighted):
    def model(x, branch, x0, a, weight):
        stream = a * (x + branch) + x0
        normed = library_of(x)[1].rms_norm(stream, (24,), weight if weighted else None, 1e-5)
        return library_of(x)[0].stack([normed, stream]) * weight

    check([(5, 24), (5, 24), (5, 24), (), (24,)], model, dtype=bfloat16, masters=[3, 4], ops=2)


def test_rows_that_are_cast_come_from_the_16_bit_copy(cuda):
    ids, values = np.array([[3, 0, 3]]), np.linspace(-1, 1, 32).reshape(4, 8).astype(np.float32)
    with precision_of(bfloat16):
        table = nn.Embedding(4, 8)
        table.weight.assign(values)
        optim.SGD(table)
        wide, late = table(tensor(ids)), table(tensor(ids))
        rows = wide.reshape(3, 8).to(bfloat16)
        assert rows.edge.dtype == bfloat16
        (rows.sum() + 2 * wide.sum()).backward()
        table.weight.assign(0)
        np.testing.assert_array_equal(rows.numpy(), values[ids[0]].astype(bfloat16))
        np.testing.assert_array_equal(late.to(bfloat16).numpy(), values[ids].astype(bfloat16))
    np.testing.assert_array_equal(wide.numpy(), values[ids])
    np.testing.assert_array_equal(table.weight.grad.numpy(), np.outer([3, 0, 0, 6], np.ones(8)))


@pytest.mark.parametrize("dtype", [float32, bfloat16, float16])
def test_the_speedruns_stream_has_16_bits_in_bf16_alone(dtype):
    with xtrain.use(device="cpu"), precision_of(dtype):
        model = build_model(ModelConfig(family="speedrun", layers=2, width=24, vocab_size=8))
        streams = []
        for block in model.blocks:
            block.register_forward_hook(lambda block, inputs, x: streams.append(x.dtype))
        model(tensor([[1, 2]]))
    assert streams == 2 * [bfloat16 if dtype == bfloat16 else float32]


def test_the_speedruns_stream_crosses_the_bus_22_times_in_a_layer():
    def crossings(layers):
        sizes = dict(family="speedrun", layers=layers, width=256)
        config = toy_config("cpu", model=sizes, compute=dict(precision="bf16"))
        entries = profile(Trainer(config, corpus=toy_corpus()), repeats=1)
        of_stream = [x for x in entries if "norm" in x.fused and "split" not in x.fused]
        return sum(x.bytes for x in of_stream) / (4 * 8 * 256 * 2)

    assert crossings(4) - crossings(3) < 22.5
