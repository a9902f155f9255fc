"""The interpreter against NumPy and Python's integers, and the faults that it has to catch."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.ptx import Kernel, KernelError

rng = np.random.default_rng(0)


def handwritten(body, *arrays, threads=32, blocks=1, shared=0):
    """Run PTX in which %a0, %a1, ... point at the arrays, %t is the thread and `s` is shared."""
    count = len(arrays)
    parameters = ", ".join(f".param .u64 p{i}" for i in range(count))
    loads = "".join(f"ld.param.u64 %a{i}, [p{i}];" for i in range(count))
    kernel = Kernel(f"""
        .extern .shared .align 16 .b8 s[];
        .visible .entry test({parameters}) {{
        .reg .b64 %a<8>, %d<8>; .reg .b32 %t, %r<16>; .reg .pred %p<4>;
        mov.u32 %t, %tid.x; {loads} {body} ret; }}""")
    allocations = [(array.ctypes.data, array.nbytes) for array in arrays]
    params = np.array([address for address, _ in allocations], np.uint64).tobytes()
    kernel.run((blocks, 1, 1), (threads, 1, 1), shared, params, allocations)


def compiled(function, grid, block, *arrays, **options):
    """Compile a numba kernel of one-dimensional arrays, and run it."""
    cuda = pytest.importorskip("numba.cuda")
    signature = tuple(pytest.importorskip("numba").typeof(array) for array in arrays)
    ptx, _ = cuda.compile_ptx(function, signature, **{"cc": (9, 0), "abi": "numba"} | options)
    fields = [(0, 0, x.size, x.itemsize, x.ctypes.data, x.size, x.itemsize) for x in arrays]
    allocations = [(x.ctypes.data, x.nbytes) for x in arrays]
    Kernel(ptx).run(grid, block, 0, np.array(fields, np.uint64).tobytes(), allocations)


@pytest.fixture
def cuda():
    return pytest.importorskip("numba.cuda")


@pytest.mark.parametrize(
    ("dtype", "options", "largest", "tolerance"),
    [
        ("f4", {}, 1e9, 1e-6),
        ("f8", {}, 1e15, 2e-15),
        ("f4", {"cc": (7, 5), "fastmath": 1}, 9, 1e-5),
    ],
)
def test_libdevice(cuda, dtype, options, largest, tolerance):
    def kernel(x, angle, out):
        i = cuda.grid(1)
        if i < x.size:
            v, w = x[i], angle[i]
            results = math.exp(v), math.log(v), math.tanh(v), v**v, math.sin(w), math.cos(w)
            for j in range(6):
                out[6 * i + j] = results[j]

    x, angle = rng.uniform(0.01, 9, 300).astype(dtype), np.geomspace(0.1, largest, 300, dtype=dtype)
    out = np.zeros(6 * 300, dtype)
    compiled(kernel, (5, 1, 1), (70, 1, 1), x, angle, out, **options)
    x, angle = x.astype("f8"), angle.astype("f8")
    expected = np.stack([np.exp(x), np.log(x), np.tanh(x), x**x, np.sin(angle), np.cos(angle)], 1)
    np.testing.assert_allclose(out, expected.ravel(), rtol=tolerance)


def test_divergent_loops_tables_and_atomics(cuda):
    table = np.arange(8, dtype=np.int32) ** 2

    def collatz(n):
        steps = 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return steps

    def kernel(x, out, histogram):
        i = cuda.grid(1)
        squares, scratch = cuda.const.array_like(table), cuda.local.array(8, np.int64)
        n, steps = x[i], 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        for j in range(8):
            scratch[j] = -x[i] // (j + 3) + squares[(i + j) % 8]
        out[i] = scratch[steps % 8]
        cuda.atomic.add(histogram, steps % 8, 1)

    x, out, histogram = rng.integers(1, 99, 9000), np.zeros(9000, int), np.zeros(8, np.int32)
    compiled(kernel, (90, 1, 1), (100, 1, 1), x, out, histogram)
    j = np.array([collatz(n) for n in x.tolist()]) % 8
    np.testing.assert_array_equal(out, -x // (j + 3) + table[(np.arange(9000) + j) % 8])
    np.testing.assert_array_equal(histogram, np.bincount(j))


def test_barriers_and_shuffles_in_blocks_that_loop_unequally(cuda):
    def kernel(x, out):
        partial = cuda.shared.array(4, np.float32)
        row, warp = cuda.blockIdx.y * 3 + cuda.blockIdx.x, cuda.threadIdx.y
        if warp == 3:
            return
        for chunk in range(row + 1):
            value = x[chunk * 96 + warp * 32 + cuda.threadIdx.x]
            for step in (16, 8, 4, 2, 1):
                value += cuda.shfl_down_sync(-1, value, step)
            if cuda.laneid == 0:
                partial[warp] = value
            cuda.syncthreads()
            if warp == 1 and cuda.laneid == 5:
                out[row] += partial[0] + partial[1] + partial[2]
            cuda.syncthreads()

    x, out = rng.integers(-9, 9, 6 * 96).astype("f4"), np.zeros(6, "f4")
    compiled(kernel, (3, 2, 1), (32, 4, 1), x, out)
    np.testing.assert_array_equal(out, x.reshape(6, 96).sum(1).cumsum())


def signed(value, bits=32):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


INTEGER_CASES = {
    "mul.hi.s32 %r0, %r1, %r2": lambda a, b: signed(a) * signed(b) >> 32,
    "div.s32 %r0, %r1, -7": lambda a, b: int(signed(a) / -7),
    "rem.s32 %r0, %r1, 7": lambda a, b: int(math.fmod(signed(a), 7)),
    "shr.s32 %r0, %r1, 40": lambda a, b: signed(a) >> 40,
    "bfe.s32 %r0, %r1, 5, 9": lambda a, b: signed(a >> 5, 9),
    "bfe.u32 %r0, %r1, 28, 9": lambda a, b: a >> 28,
    "bfi.b32 %r0, %r1, %r2, 8, 4": lambda a, b: b & ~0xF00 | (a & 15) << 8,
    "prmt.b32 %r0, %r1, %r2, 0x7632": lambda a, b: b & 0xFFFF0000 | a >> 16,
    "lop3.b32 %r0, %r1, %r2, 255, 0x6A": lambda a, b: a & b ^ 255,
    "shf.l.wrap.b32 %r0, %r1, %r2, 37": lambda a, b: b << 5 | a >> 27,
    "popc.b32 %r0, %r1": lambda a, b: a.bit_count(),
    "clz.b32 %r0, %r1": lambda a, b: 32 - a.bit_length(),
    "brev.b32 %r0, %r1": lambda a, b: int(f"{a:032b}"[::-1], 2),
    "cvt.s32.s8 %r0, %r1": lambda a, b: signed(a, 8),
    "sub.cc.u32 %r0, %r1, %r2; subc.u32 %r0, 5, 0": lambda a, b: 5 - (a < b),
    "cvt.rz.f32.u32 %r0, %r1; cvt.rzi.s32.f32 %r0, %r0": lambda a, b: min(
        a & -1 << max(a.bit_length() - 24, 0), 2**31 - 1
    ),
    "mov.b64 %d1, {%r1, %r2}; mul.hi.s64 %d1, %d1, -77777777777; mov.b64 {%r0, _}, %d1": (
        lambda a, b: signed(b << 32 | a, 64) * -77777777777 >> 64
    ),
    "mov.b64 %d1, {%r1, %r2}; mul.hi.u64 %d1, %d1, %d1; cvt.u32.u64 %r0, %d1": (
        lambda a, b: (b << 32 | a) ** 2 >> 64
    ),
    """and.b32 %r3, %r1, 1; $to: .branchtargets $even, $odd; brx.idx %r3, $to;
    $odd: mov.b32 %r0, %r2; bra $end; $even: mov.b32 %r0, 3; $end:""": (
        lambda a, b: b if a & 1 else 3
    ),
}


@pytest.mark.parametrize("code", INTEGER_CASES)
def test_integer_instructions(code):
    x = rng.integers(0, 2**32, (32, 2), np.uint32)
    expected = [INTEGER_CASES[code](a, b) % 2**32 for a, b in x.tolist()]
    load = "mad.wide.u32 %d0, %t, 8, %a0; ld.global.nc.v2.u32 {%r1, %r2}, [%d0];"
    handwritten(f"{load} {code}; st.u32 [%d0], %r0;", x)
    assert x[:, 0].tolist() == expected


def test_warp_instructions_wait_for_lanes_in_later_code():
    out = np.zeros((32, 4), np.uint32)
    body = """
        mov.b32 %r0, %t; setp.lt.u32 %p0, %t, 8; @%p0 bra $late;
        $meet: shfl.sync.bfly.b32 %r1, %r0, 8, 31, -1; shfl.sync.up.b32 %r2, %r0, 1, 0, -1;
        shfl.sync.idx.b32 %r3, %r0, 2, 0x101f, -1; vote.sync.ballot.b32 %r4, !%p0, -1;
        mad.wide.u32 %d0, %t, 16, %a0; st.global.v4.b32 [%d0], {%r1, %r2, %r3, %r4}; ret;
        $late: add.s32 %r0, %r0, 100; bra $meet;"""
    handwritten(body, out)
    t = np.arange(32)
    value = t + 100 * (t < 8)
    expected = value[t ^ 8], value[np.maximum(t - 1, 0)], value[t & 16 | 2], [0xFFFFFF00] * 32
    np.testing.assert_array_equal(out.T, expected)


@pytest.mark.parametrize("wait", ["cp.async.wait_group 0", "cp.async.wait_group 1"])
def test_tensor_core_matmul_needs_its_wait(wait):
    a, b = (rng.integers(-9, 9, shape).astype(ml_dtypes.bfloat16) for shape in ((16, 16), (16, 8)))
    out = np.zeros((32, 4), np.float32)
    body = f"""
        shl.b32 %r0, %t, 4; mad.wide.u32 %d0, %t, 16, %a0; mad.wide.u32 %d1, %t, 16, %a1;
        cp.async.cg.shared.global [%r0], [%d0], 16; cp.async.commit_group;
        setp.lt.u32 %p0, %t, 15; selp.b32 %r1, 16, 0, %p0;
        cp.async.cg.shared.global [%r0+512], [%d1], 16, %r1; cp.async.commit_group; {wait};
        and.b32 %r1, %t, 15; and.b32 %r2, %t, 16; mad.lo.s32 %r1, %r1, 32, %r2;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r2, %r3, %r4, %r5}}, [%r1];
        ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {{%r6, %r7}}, [%r0+512];
        mov.f32 %r8, 0f3F800000;
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {{%r8, %r9, %r10, %r11}},
            {{%r2, %r3, %r4, %r5}}, {{%r6, %r7}}, {{%r8, %r8, %r8, %r8}};
        mad.wide.u32 %d2, %t, 16, %a2; st.global.v4.f32 [%d2], {{%r8, %r9, %r10, %r11}};"""
    handwritten(body, a, b, out, shared=1024)
    expected = a[:, :15].astype("f8") @ b[:15].astype("f8") + 1  # the last row of b is zero-filled
    t, i = np.ogrid[:32, :4]
    expected = expected[t // 4 + 8 * (i // 2), t % 4 * 2 + i % 2]
    np.testing.assert_array_equal(out, expected if wait.endswith("0") else np.nan)


def test_bf16_pairs_round_to_even():
    x = np.array([1 + 2**-8, 1 + 3 * 2**-8], np.float32)
    body = "ld.v2.f32 {%r0, %r1}, [%a0]; cvt.rn.bf16x2.f32 %r0, %r1, %r0; st.b32 [%a0], %r0;"
    handwritten(body, x)
    assert x.view(ml_dtypes.bfloat16)[:2].tolist() == [1, 1 + 2**-6]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "mad.wide.u32 %d0, %t, 4, %a0; st.global.u32 [%d0], %t;",
            r"global .* out of range: `st.global.u32 .* block \(0, 0, 0\), thread \(40, 0, 0\)",
        ),
        ("ld.global.u32 %r0, [%a0+-4];", "out of range"),
        ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a0+8];", "misaligned"),
        ("mov.u64 %d0, s; cvta.shared.u64 %d0, %d0; ld.u32 %r0, [%d0+256];", "shared .* range"),
        (
            "shl.b32 %r0, %t, 2; st.shared.u32 [%r0], %t; ld.shared.u32 %r1, [s];",
            r"race .* `ld.shared.u32 .* thread \(32, 0, 0\)",
        ),
        ("ld.shared.u32 %r1, [s]; setp.eq.u32 %p0, %t, 0; @%p0 st.shared.u32 [s], 1;", "race"),
        ("setp.eq.u32 %p0, %t, 0; @%p0 bar.sync 0; bar.warp.sync -1;", "deadlock"),
    ],
)
def test_faults_are_named(body, message):
    with pytest.raises(KernelError, match=message):
        handwritten(body, np.zeros(40, np.uint32), threads=64, blocks=2, shared=256)


@pytest.mark.parametrize("opcode", ["dp4a.u32.u32", "prmt.b32.f4e", "add.rn.bf16x2"])
def test_unknown_instructions_are_refused_even_if_never_run(opcode):
    with pytest.raises(NotImplementedError, match=opcode):
        handwritten(f"ret; {opcode} %r0, %r1, %r2, %r3;")
