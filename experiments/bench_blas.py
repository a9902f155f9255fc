"""Time xtrain.blas: against torch.matmul, on the host, grouped against a loop, and each plan.

    python -m experiments.bench_blas [--json PATH]

Needs a CUDA card, and PyTorch for the comparison, the arrays and the graphs.
"""

import argparse
import json
import statistics
import time
from functools import partial
from pathlib import Path

import ml_dtypes
import torch

from xtrain import blas


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def view(x):
    stream = torch.cuda.current_stream().cuda_stream
    return blas.View(x.data_ptr(), tuple(x.shape), x.stride(), ml_dtypes.bfloat16, 0, stream)


def check(actual, expected):
    """A guard against timing the wrong thing. The tests hold the tight bounds."""
    error = (actual.float() - expected.float()).norm() / expected.float().norm()
    assert error < 2 * torch.finfo(torch.bfloat16).eps, f"relative error {error:.2g}"


def captured(work, repeats):
    """`work` as a graph, whose replay costs the host nothing."""
    work()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(repeats):
        work()
    graph.capture_end()
    return graph.replay


def in_turns(works, rounds, repeats, graph=False):
    """Median milliseconds per call. Taking turns lets clocks and heat affect all alike."""
    if graph:
        return [ms / repeats for ms in in_turns([captured(w, repeats) for w in works], rounds, 1)]
    times = [[] for _ in works]
    for turn in range(rounds + 1):
        for i in range(len(works))[:: 1 if turn % 2 else -1]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            works[i]()  # so that the card is already busy when the clock starts
            start.record()
            for _ in range(repeats):
                works[i]()
            end.record()
            end.synchronize()
            times[i].append(start.elapsed_time(end) / repeats)
    return [statistics.median(each[1:]) for each in times]


def against_torch(n=4096):
    for name, dtype, repeats in (("fp32", torch.float32, 4), ("bf16", torch.bfloat16, 20)):
        a, b, ours, theirs = (random(n, n, dtype=dtype) for _ in range(4))
        works = [partial(blas.gemm, a, b, ours), partial(torch.matmul, a, b, out=theirs)]
        blas_ms, torch_ms = in_turns(works, 20, repeats)
        check(ours, theirs)
        yield {
            "dtype": name,
            "blas_tflops": 2 * n**3 / blas_ms / 1e9,
            "torch_tflops": 2 * n**3 / torch_ms / 1e9,
            "ratio": torch_ms / blas_ms,
        }


def host_cost():
    tensors = random(64, 64), random(64, 64), random(64, 64)
    views = [view(x) for x in tensors]
    works = {
        "gemm on Views": partial(blas.gemm, *views),
        "gemm on tensors": partial(blas.gemm, *tensors),
        "plan.execute on Views": partial(blas.MatmulPlan.like(*views).execute, *views),
        "MatmulPlan.like": partial(blas.MatmulPlan.like, *views),
        "torch.matmul": partial(torch.matmul, *tensors[:2], out=tensors[2]),
    }
    for name, work in works.items():
        seconds = []
        for _ in range(7):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(200):
                work()
            seconds.append((time.perf_counter() - start) / 200)
        yield {"call": name, "microseconds": 1e6 * statistics.median(seconds)}


def loop(a, b, c):
    for problem in zip(a, b, c, strict=True):
        blas.gemm(*problem)


def grouped_against_loop():
    for count, m, n, k in ((8, 4096, 3072, 768), (64, 128, 512, 256), (256, 32, 64, 64)):
        rows = [m + 8 * (i % 5 - 2) for i in range(count)]  # no two neighbours form a group
        a, b = [random(r, k) for r in rows], [random(n, k).T for _ in rows]
        c = [random(r, n) for r in rows]
        lists = [[view(x) for x in xs] for xs in (a, b, c)]
        works = [partial(blas.gemm_grouped, *lists), partial(loop, *lists)]
        works[0]()
        check(c[-1], a[-1] @ b[-1])
        eager, replayed = in_turns(works, 5, 2), in_turns(works, 7, 2, graph=True)
        yield {
            "groups": count,
            "about": f"{m}x{n}x{k}",
            "grouped_ms": eager[0],
            "loop_ms": eager[1],
            "grouped_graph_ms": replayed[0],
            "loop_graph_ms": replayed[1],
        }


def plan_candidates(m=16384):
    for n, k in ((3072, 768), (1536, 384)):
        a, weight, c = random(m, k), random(n, k) * 0.02, random(m, n)
        extras = {"bias": random(n), "aux": random(m, n)}
        for epilogue in (None, "bias", "gelu_aux", "gelu_aux_bias", "dgelu"):
            b = weight.T.contiguous() if epilogue == "dgelu" else weight.T
            used = ["aux"] if epilogue == "dgelu" else [x for x in extras if x in (epilogue or "")]
            options = {name: extras[name] for name in used}
            build = partial(blas.MatmulPlan.like, a, b, c, epilogue=epilogue)
            plans = [build(algorithm=i) for i in range(build().candidates)]
            works = [partial(plan.execute, a, b, c, **options) for plan in plans]
            yield {
                "shape": f"{m}x{n}x{k}",
                "epilogue": epilogue or "none",
                "candidates_ms": in_turns(works, 5, 5, graph=True),
            }


def show(value):
    if isinstance(value, list):
        return " ".join(map(show, value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    path = parser.parse_args().json
    torch.manual_seed(0)
    results = {"card": torch.cuda.get_device_name(), "torch": torch.__version__}
    print(results["card"])
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        for part in (against_torch, host_cost, plan_candidates, grouped_against_loop):
            print(f"\n{part.__name__}")
            results[part.__name__] = []
            for row in part():
                results[part.__name__].append(row)
                print("  " + "  ".join(f"{key}={show(value)}" for key, value in row.items()))
            if path:
                path.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
