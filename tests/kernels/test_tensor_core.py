"""Our own bfloat16 matmuls against float64: every layout, epilogue and grouping, at odd sizes.

The emulated GPU runs the `mma.sync` kernel. A Hopper runs its own, and that one too.
"""

import numpy as np
import pytest
import torch

from tests.support.helpers import only_on_a_gpu, slow, switched
from xtrain import backend, bfloat16, float32
from xtrain.backend import formulas, matmuls
from xtrain.backend.matmuls import PendingMatmul
from xtrain.backend.program import INPUT, Operation, Program, Step
from xtrain.backend.types import Destination

pytest.importorskip("numba_cuda")
from xtrain.backend.cuda import launcher, tensor_core
from xtrain_kernels import compiler
from xtrain_kernels.gemm import ampere

rng = np.random.default_rng(0)


@pytest.fixture(params=["its own kernel", pytest.param("mma.sync", marks=pytest.mark.gpu)])
def ours(cuda, request, monkeypatch):
    if request.param == "mma.sync":
        monkeypatch.setattr(tensor_core, "is_hopper", lambda: False)
    with switched(gemm="tensor_core", precision="bf16"):
        yield


def draw(*shape, dtype=bfloat16, transposed=False):
    """The same values in float64 and on the device."""
    values = rng.standard_normal(shape).astype(dtype)
    x = (
        backend.array(values.swapaxes(-1, -2).copy()).swapaxes(-1, -2)
        if transposed
        else backend.array(values)
    )
    return values.astype("f8"), x


def assert_within_bound(got, a, b, alpha=1.0, rest=0.0):
    """k + 3 float32 additions, which tensor cores truncate, and the result's one rounding."""
    expected, size = alpha * (a @ b) + rest, abs(alpha) * (abs(a) @ abs(b)) + abs(rest)
    bound = (a.shape[-1] + 3) * 2.0**-23 * size + 2.0**-8 * abs(expected) * (got.dtype == bfloat16)
    assert (abs(backend.to_numpy(got).astype("f8") - expected) <= bound).all()


def check(m, n, k, layouts="NT", dtype=bfloat16, alpha=1.0, beta=0.0, bias=False, stack=()):
    a64, a = draw(*stack, m, k, transposed=layouts[0] == "T")
    b64, b = draw(*stack, k, n, transposed=layouts[1] == "T")
    old, whole = draw(*stack, m + 1, n + 8, dtype=dtype)  # the margin must stay as it is
    bias64, vector = draw(n) if bias else (0.0, None)
    out = backend.matmul(a, b, whole[..., :m, :n], alpha, beta, vector)
    assert_within_bound(out, a64, b64, alpha, beta * old[..., :m, :n] + bias64)
    after = backend.to_numpy(whole).astype("f8")
    assert (after[..., m:, :] == old[..., m:, :]).all() and (after[..., n:] == old[..., n:]).all()


@pytest.mark.parametrize(
    "case",
    [
        dict(layouts="NT", bias=True),
        dict(layouts="NN", alpha=0.5, beta=-2.0, stack=(2,)),
        dict(layouts="TN", dtype=float32, beta=1.0),
    ],
    ids=["forward", "an input's gradient", "a weight's gradient"],
)
def test_the_three_layouts(ours, case):
    check(131, 13, 203, **case)


@only_on_a_gpu
@pytest.mark.parametrize("layouts", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("dtype", [bfloat16, float32])
def test_any_size(ours, layouts, dtype):
    for size in (1, 1, 1), (257, 263, 67), (3000, 2824, 328), (136, 72, 20_000):
        check(*size, layouts, dtype, beta=float(dtype == float32))


@only_on_a_gpu
@pytest.mark.parametrize("width", tensor_core.SPEEDS)
def test_every_tile(cuda, width, monkeypatch):
    if not tensor_core.is_hopper():
        pytest.skip("other GPUs have one tile")
    monkeypatch.setattr(tensor_core, "choose_tiling", lambda *problem: (width, 1))
    with switched(gemm="tensor_core", precision="bf16"):
        check(2600, 3336, 456, "NT", bias=True, beta=1.0)
        check(1000, 200, 1000, "TN", float32, beta=0.5, stack=(30,))


def test_a_long_sum_is_cut_into_parts(ours, monkeypatch):
    monkeypatch.setattr(tensor_core, "choose_tiling", lambda *problem: (128, 3))
    check(24, 40, 200, "TN", float32, beta=1.0)


def program(inputs, *steps, results):
    """Each step is a function and the numbers of its operands."""
    computed = [Step(Operation(f.__name__, f), tuple(operands)) for f, *operands in steps]
    return Program([Step(INPUT)] * inputs + computed, results)


def check_epilogue(m, n, k, extras, results):
    """Each result has its own formula, which tells the extras apart. The arrays lie side by side,
    as the halves of a gated layer do, and whatever lies between them must stay as it is."""
    (a64, a), (b64, b), (bias64, bias) = draw(m, k), draw(k, n), draw(n)
    old, whole = draw(m + 1, 4 * (n + 8))
    parts = [slice(i * (n + 8), i * (n + 8) + n) for i in range(4)]
    given, written = parts[:extras], parts[2 : 2 + results]
    steps = [(np.add, extras, 0), (np.subtract, extras, max(extras - 1, 0))]
    formula = program(extras + 1, *steps, results=range(extras + 1, extras + 1 + results))
    args = [*(whole[:m, part] for part in given), PendingMatmul(a, b, bias)]
    matmuls.with_epilogue(formula, args, [whole[:m, part] for part in written])
    if extras:
        expected = [(1, bias64 + old[:m, given[0]]), (1, bias64 - old[:m, given[-1]])]
    else:
        expected = [(2, 2 * bias64), (0, 0)]
    after = backend.to_numpy(whole).astype("f8")
    for part, (alpha, rest) in zip(written, expected, strict=False):
        assert_within_bound(whole[:m, part], a64, b64, alpha, rest)
        old[:m, part] = after[:m, part]
    assert (after == old).all()


@pytest.mark.slow_to_emulate
def test_an_epilogue_with_two_extras_and_two_results(ours):
    check_epilogue(131, 13, 24, extras=2, results=2)


@only_on_a_gpu
@pytest.mark.parametrize("extras, results", [slow(0, 2), slow(1, 1), (1, 2), slow(2, 1), (2, 2)])
def test_every_tile_with_extras(cuda, extras, results, monkeypatch):
    with switched(gemm="tensor_core", precision="bf16"):
        for width in tensor_core.tile_widths(extras):
            monkeypatch.setattr(tensor_core, "choose_tiling", lambda *_, width=width: (width, 1))
            check_epilogue(1300, 3336, 456, extras, results)
            check_epilogue(1300, 3336, 40, extras, results)


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("stages, blocks", [(2, 2), (3, 1), (3, 2)])
def test_the_stages_of_other_gpus(cuda, stages, blocks, monkeypatch):
    monkeypatch.setattr(tensor_core, "is_hopper", lambda: False)
    monkeypatch.setattr(ampere, "stages_and_blocks", lambda capability: (stages, blocks))
    with switched(gemm="tensor_core", precision="bf16"):
        check(24, 13, 264)


def test_resident_blocks_fit_each_gpu():
    found = [ampere.stages_and_blocks(gpu) for gpu in [(8, 0), (8, 6), (8, 9), (10, 0), (12, 0)]]
    assert found == [(2, 2), (3, 1), (3, 1), (3, 2), (3, 1)]


def test_gelu_and_its_slope_as_epilogues(ours):
    (a64, a), (b64, b), (bias64, bias) = draw(130, 8), draw(8, 72, transposed=True), draw(72)
    before, after, slope = (backend.empty((130, 72), bfloat16) for _ in range(3))
    forward = program(1, (formulas.gelu, 0), results=[1, 0])
    matmuls.with_epilogue(forward, [PendingMatmul(a, b, bias)], [after, before])
    assert_within_bound(before, a64, b64, rest=bias64)
    gelu = torch.nn.GELU("tanh")
    exact = torch.tensor(a64 @ b64 + bias64)
    # The GPU's tanh is good to 2**-11, and x / 2 multiplies it.
    error = abs(backend.to_numpy(after).astype("f8") - gelu(exact).numpy())
    assert (error <= 2.0**-8 * abs(gelu(exact).numpy()) + 2.0**-11 * abs(exact.numpy())).all()

    x = torch.tensor(backend.to_numpy(before).astype("f8"), requires_grad=True)
    gelu(x).backward(torch.tensor(a64 @ b64))
    backward = program(2, (formulas.gelu_backward, 1, 0), results=[2])
    matmuls.with_epilogue(backward, [before, PendingMatmul(a, b)], [slope])
    got = backend.to_numpy(slope).astype("f8")
    assert (abs(got - x.grad.numpy()) <= 2.0**-8 * (abs(x.grad.numpy()) + abs(a64 @ b64))).all()


def test_hoppers_kernel_compiles_with_its_sums_in_registers(cuda, monkeypatch):
    launches = []
    monkeypatch.setattr(tensor_core, "is_hopper", lambda: True)
    monkeypatch.setattr(tensor_core.Stack, "tensor_map", lambda *args: b"")
    monkeypatch.setattr(tensor_core, "run", lambda *args, **maps: launches.append(args))
    (_, a), (_, bias), sizes = draw(8, 8), draw(8), backend.array(np.array([8], np.int32))
    tensor_core.gemm(a, a, a.copy(), 2, 1, bias)
    tensor_core.gemm_by_depth(a.T, a, Destination(backend.full((1, 8, 8), 0), add=True), sizes)
    for kernel, _, *args in launches:
        ptx = compiler.to_ptx(kernel, launcher.flatten(tuple(args), True, []), (9, 0))
        assert "wgmma" in ptx and not any(word in ptx for word in (".local", ".f64", "call."))
        assert kernel.shared_bytes <= 227 << 10 and compiler.to_cubin(ptx, (9, 0))


def check_groups(sizes, inputs, outputs):
    rows, counts = sum(sizes), backend.array(np.array(sizes, np.int32))
    (x64, x), (dy64, dy) = draw(rows, inputs), draw(rows, outputs)
    w64, w = draw(len(sizes), outputs, inputs)
    old, dw = draw(*w.shape, dtype=float32)
    y, dx = backend.empty(dy.shape, bfloat16), backend.empty(x.shape, bfloat16)
    tensor_core.gemm_by_rows(x, w.swapaxes(1, 2), y, counts)
    tensor_core.gemm_by_rows(dy, w, dx, counts)
    tensor_core.gemm_by_depth(dy.T, x, Destination(dw, add=True), counts)
    for g, end in enumerate(np.cumsum(sizes)):
        own = slice(end - sizes[g], end)
        assert_within_bound(y[own], x64[own], w64[g].T)
        assert_within_bound(dx[own], dy64[own], w64[g])
        assert_within_bound(dw[g], dy64[own].T, x64[own], rest=old[g])


def test_groups_whose_sizes_are_on_the_device(ours):
    check_groups([0, 131, 1, 0, 9], 16, 12)


@only_on_a_gpu
def test_many_uneven_groups(ours):
    check_groups([0, 0, 9000, *rng.integers(0, 600, 40), 256, 1, 0], 392, 520)
    check_groups([0, 0, 1], 3, 5)


@only_on_a_gpu
def test_the_bits_repeat(ours):
    (_, a), (_, b) = draw(768, 16384, transposed=True), draw(16384, 2304)
    results = {
        backend.to_numpy(backend.matmul(a, b, backend.empty((768, 2304), float32))).tobytes()
        for _ in range(10)
    }
    assert len(results) == 1
