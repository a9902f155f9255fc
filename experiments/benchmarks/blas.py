"""xtrain.blas: against torch.matmul, on the host, grouped against a loop, and each plan.

    python -m experiments.benchmarks blas

It needs a GPU, and PyTorch for the comparison, the arrays and the CUDA graphs.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import ml_dtypes
import torch

from experiments.benchmarks.harness import Contestant, Json, race, timed
from xtrain import XtrainError, blas

Call = Callable[[], object]


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def view(x):
    stream = torch.cuda.current_stream().cuda_stream
    return blas.View(x.data_ptr(), tuple(x.shape), x.stride(), ml_dtypes.bfloat16, 0, stream)


def check(actual, expected):
    """A guard against timing the wrong thing. The tests hold the tight bounds."""
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < 2 * torch.finfo(torch.bfloat16).eps, f"relative error {error:.2g}"


def on_device(call: Call, calls: int) -> Contestant:
    """A turn is timed on the GPU's clock."""

    def turn() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # so that the GPU is already busy when the clock starts
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    return Contestant(turn)


def in_a_graph(call: Call, calls: int) -> Contestant:
    """A turn replays a CUDA graph, which costs the host nothing."""
    call()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()
    replay = on_device(graph.replay, 1)
    return Contestant(lambda: replay.turn() / calls)


def on_host(call: Call) -> Contestant:
    """A turn does not wait for the GPU, so it times only the queueing of the work."""

    def turn() -> float:
        torch.cuda.synchronize()
        return timed(call, 200)()

    return Contestant(turn)


def rows_for(shape: str, contestants: dict[str, Contestant], rounds: int) -> list[Json]:
    results = race({shape: contestants}, rounds)[shape]
    return [{"shape": shape, "contestant": name} | results[name].row() for name in results]


def against_torch(rounds: int, n: int = 4096) -> Iterator[Json]:
    for name, dtype, calls in ("fp32", torch.float32, 4), ("bf16", torch.bfloat16, 20):
        a, b, ours, theirs = (random(n, n, dtype=dtype) for _ in range(4))
        contestants = {
            "blas.gemm": on_device(partial(blas.gemm, a, b, ours), calls),
            "torch.matmul": on_device(partial(torch.matmul, a, b, out=theirs), calls),
        }
        for row in rows_for(f"{n}x{n}x{n} {name}", contestants, rounds):
            yield row | {"tflops": 2 * n**3 / row["ms"] / 1e9}
        check(ours, theirs)


def host_cost(rounds: int) -> list[Json]:
    tensors = random(64, 64), random(64, 64), random(64, 64)
    views = [view(x) for x in tensors]
    calls = {
        "gemm on Views": partial(blas.gemm, *views),
        "gemm on tensors": partial(blas.gemm, *tensors),
        "plan.execute on Views": partial(blas.MatmulPlan.like(*views).execute, *views),
        "MatmulPlan.like": partial(blas.MatmulPlan.like, *views),
        "torch.matmul": partial(torch.matmul, *tensors[:2], out=tensors[2]),
    }
    return rows_for("64x64x64", {name: on_host(call) for name, call in calls.items()}, rounds)


def loop(a, b, c):
    for problem in zip(a, b, c, strict=True):
        blas.gemm(*problem)


def grouped_against_loop(rounds: int) -> Iterator[Json]:
    for count, m, n, k in (8, 4096, 3072, 768), (64, 128, 512, 256), (256, 32, 64, 64):
        heights = [m + 8 * (i % 5 - 2) for i in range(count)]  # no two neighbours form a group
        a = [random(height, k) for height in heights]
        b = [random(n, k).T for _ in heights]
        c = [random(height, n) for height in heights]
        views = [[view(x) for x in operands] for operands in (a, b, c)]
        grouped, looped = partial(blas.gemm_grouped, *views), partial(loop, *views)
        grouped()
        check(c[-1], a[-1] @ b[-1])
        contestants = {
            "grouped": on_device(grouped, 2),
            "a loop": on_device(looped, 2),
            "grouped, in a graph": in_a_graph(grouped, 2),
            "a loop, in a graph": in_a_graph(looped, 2),
        }
        yield from rows_for(f"{count} of about {m}x{n}x{k}", contestants, rounds)


# The operands that each epilogue takes beside the matrices.
EPILOGUES = {
    None: [],
    "bias": ["bias"],
    "gelu_aux": ["aux"],
    "gelu_aux_bias": ["bias", "aux"],
    "dgelu": ["aux"],
}


def plan_candidates(rounds: int, m: int = 16384) -> Iterator[Json]:
    for n, k in (3072, 768), (1536, 384):
        a, weight, c = random(m, k), random(n, k) * 0.02, random(m, n)
        extras = {"bias": random(n), "aux": random(m, n)}
        for epilogue, names in EPILOGUES.items():
            b = weight.T.contiguous() if epilogue == "dgelu" else weight.T
            options = {name: extras[name] for name in names}
            build = partial(blas.MatmulPlan.like, a, b, c, epilogue=epilogue)
            plans = [build(algorithm=i) for i in range(build().candidates)]
            contestants = {
                f"algorithm {i}": in_a_graph(partial(plan.execute, a, b, c, **options), 5)
                for i, plan in enumerate(plans)
            }
            yield from rows_for(f"{m}x{n}x{k} {epilogue or 'plain'}", contestants, rounds)


CASES = {
    "torch": against_torch,
    "host": host_cost,
    "plans": plan_candidates,
    "grouped": grouped_against_loop,
}
ROUNDS = 10
COLUMNS = {"case": "", "shape": "", "contestant": "", "ms": ".4f", "tflops": ".1f"}


def measure(args: argparse.Namespace) -> Json:
    if not torch.cuda.is_available():
        raise XtrainError("this needs a GPU, and PyTorch sees none")
    torch.manual_seed(0)
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        rows = [{"case": case} | row for case in args.cases for row in CASES[case](args.rounds)]
    return {"torch": torch.__version__, "rows": rows}
