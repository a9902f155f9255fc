"""What the libraries' failures become. A bad argument is a plain TypeError or ValueError."""


class BlasError(RuntimeError):
    """A cuBLAS, cuBLASLt or driver call failed."""

    def __init__(self, routine: str, status: int, reason: str) -> None:
        super().__init__(routine, status, reason)
        self.routine, self.status = routine, status

    def __str__(self) -> str:
        return f"{self.routine} failed with status {self.status}: {self.args[2]}"


class NoAlgorithmError(BlasError):
    """cuBLASLt has no kernel for this plan. `gemm` can still compute the matmul."""
