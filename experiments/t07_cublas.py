"""T7: what does handing the matmuls to cuBLAS buy?

cuBLAS reads matrices by columns, and ours lie by rows. Read by columns, a row-major matrix is its
own transpose, and (a @ b).T = b.T @ a.T: so swapping the operands is all that it takes.
"""

import numpy as np

from experiments import drawing, lab, loops
from experiments.__main__ import main
from xtrain import backend

COMPUTE = lab.named(precision="fp32", gemm="cublas", attention="batched", fused=False, graph=False)
SIZES = {
    "smoke": {"model": lab.TINY, "steps": 2},
    "quick": {"model": lab.SMALL, "steps": 20},
    "quick on a GPU": {"model": lab.LARGE | {"batch": 16}, "steps": 20},
    "full": {"model": lab.LARGE, "steps": 10},
}


def column_major_gemm(m, n, k, a, b):
    """What BLAS means by a matmul. It is given flat memory, and returns flat memory."""
    return (a.reshape((m, k), order="F") @ b.reshape((k, n), order="F")).ravel(order="F")


def check_swap(m=5, n=3, k=7):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    expected = a.astype(np.float64) @ b
    swapped = column_major_gemm(n, m, k, b.ravel(), a.ravel()).reshape(m, n)
    ours = backend.to_numpy(backend.matmul(backend.array(a), backend.array(b)))
    lab.check("the engine's matmul", ours, expected, tolerance=1e-6)
    return lab.check("the swapped matmul", swapped, expected, tolerance=1e-6)


def measure(compute, model, steps):
    error = check_swap()
    if lab.gpu():
        variants, left_out = {"tiled": compute | {"gemm": "tiled"}, "cuBLAS": compute}, []
    else:
        variants = {
            "our own loops": compute | {"gemm": loops.compiled_loops},
            "NumPy's BLAS": compute,
        }
        left_out = [
            "the tiled kernel and cuBLAS, which need a GPU. These are their CPU counterparts."
        ]
    return {"swap_error": error, "runs": lab.compare(variants, model, steps), "left_out": left_out}


def report(results):
    swap = f"The swap gives a @ b to within {results['swap_error']:.1e}."
    return [swap, *lab.comparison(results["runs"])]


def draw(results, figure):
    drawing.comparison(figure, results["runs"])


if __name__ == "__main__":
    main("t07")
