"""The bfloat16 matmul of the experts, of epilogues, and of `compute.gemm = "tensor_core"`.

Climb the ladder first: this is its top rung, made general. `jobs.py` cuts a matmul into tiles,
and `hopper.py` or `ampere.py` computes them. `loss.py` is the epilogue of a model's head.
"""
