"""The bfloat16 matmul that `compute.gemm = "tensor_core"` and the experts use.

Climb the ladder first: this is its top rung, made general. `jobs.py` cuts a matmul into tiles,
and `hopper.py` or `ampere.py` computes them.
"""
