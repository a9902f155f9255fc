"""Data parallelism: every process holds the whole model, and learns from its share of each batch.

Each divides its loss by the whole batch's count of targets, so the batch's gradient is the plain
sum of theirs. After one all-reduce they all hold that sum, make the same update, and so stay equal.
`mpiexec` or `srun` starts the processes, MPI introduces them, and NCCL carries sums between GPUs.
`sharding.py` lets them share the update too.
"""

import contextlib
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from xtrain import backend, nn, ops
from xtrain.backend import hardware, writes
from xtrain.backend.cpu import measuring
from xtrain.backend.types import Array, Destination, is_integer
from xtrain.errors import XtrainError, quoted
from xtrain.nn.parameter import Buffer, Parameter
from xtrain.tensor import Tensor

T = TypeVar("T")
Cuts = Sequence[Sequence[slice]]  # stretches of an array, each cut into one part for each rank
# How Open MPI, MPICH and srun say how many processes they started.
_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
_GRACE = 2.0  # seconds that a failing rank waits to see whether the others fail too


@functools.cache
def world() -> "World":
    """This process and those that were started with it. The first call joins them."""
    names = [name for name in _LAUNCHERS if os.environ.get(name)]
    names = [name for name in names if not (name.startswith("SLURM") and _in_sruns_shell())]
    started = int(os.environ[names[0]]) if names else 1
    _refuse_torchrun(started)
    if started == 1:
        return World()
    alone = f"To run one process alone, unset {' and '.join(names)}"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the second, if it finds no MPI library
        raise XtrainError(
            f"{started} processes were started, but MPI does not load ({error}). "
            f'In xtrain\'s folder, run: pip install ".[mpi]". {alone}'
        ) from None
    if MPI.COMM_WORLD.size != started:
        raise XtrainError(
            f"{started} processes were started, but MPI joined {MPI.COMM_WORLD.size}. Use the "
            f"mpiexec of the MPI library that mpi4py loads, or give srun its --mpi option. {alone}"
        )
    joined = World(MPI)
    measuring.local_ranks = joined.local_size
    return joined


def _refuse_torchrun(started: int) -> None:
    """MPI cannot join the processes of PyTorch's launchers, so each would train on its own."""
    count = os.environ.get("WORLD_SIZE", "")
    if "LOCAL_RANK" in os.environ and count.isdecimal() and int(count) > started:
        command = quoted([sys.executable, *sys.orig_argv[1:]])
        raise XtrainError(
            f"torchrun or a launcher like it started {count} processes, which would be {count} "
            f"separate runs. Start them with MPI instead: {launcher(int(count))} {command}"
        )


def _in_sruns_shell() -> bool:
    """In `srun -n2 --pty bash` the task is the shell, and what is typed there runs once."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    first = os.environ.get("SLURM_PROCID", "0") == "0"  # the others have no terminal
    return "SLURM_PTY_PORT" in os.environ and first and not is_the_task


def launcher(ranks: int) -> str:
    """The start of a command that runs as these processes were run."""
    by_mpiexec = {"OMPI_COMM_WORLD_SIZE", "MPI_LOCALNRANKS"} & os.environ.keys()
    if by_mpiexec or "SLURM_STEP_NUM_TASKS" not in os.environ:
        return f"mpiexec -n {ranks}"
    kind = os.environ.get("SLURM_MPI_TYPE") or ("pmix" if "PMIX_RANK" in os.environ else "pmi2")
    return f"srun --mpi={kind} --kill-on-bad-exit=1 -n {ranks}"


class RankFailed(XtrainError):
    """Another rank has raised an error, and is waiting for this one."""


class World:
    """The processes of a run. Each is called a rank, and all must make the same calls in order."""

    def __init__(self, mpi: Any = None) -> None:
        self.mpi, self.rank, self.size, self.local_rank, self.local_size = mpi, 0, 1, 0, 1
        if mpi:
            self.comm, self._failures = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
            machine = self.comm.Split_type(mpi.COMM_TYPE_SHARED)
            self.rank, self.size = self.comm.rank, self.comm.size
            self.local_rank, self.local_size = machine.rank, machine.size

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. The parts differ by one at most."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks."""
        values = self.comm.allgather(value) if self.mpi else [value]
        for other in values:
            if isinstance(other, RankFailed):  # see `sharing_errors`
                raise other
        return values

    def require_same(self, what: str, value: object) -> None:
        first, *others = self.gather(value)
        for rank, other in enumerate(others, start=1):
            if other != first:
                raise XtrainError(f"ranks 0 and {rank} differ in their {what}: {first} and {other}")

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all, and they can go on together.

        The error takes the place of that rank's value in the others' next `gather`, which is one
        inside the block or the one at its end.
        """
        try:
            yield
        except RankFailed:
            raise
        except Exception as error:
            if self.mpi:
                self.comm.allgather(RankFailed(f"rank {self.rank} raised {error!r}"))
            raise
        self.gather(None)

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work` while the others wait. All get its result, or its refusal."""
        if not self.mpi:
            return work()
        result: Any = None
        try:
            result = work() if self.rank == 0 else None
        except XtrainError as error:
            result = error
        _all_arrive(self.comm, patience=float("inf"))
        if isinstance(result := self.comm.bcast(result), XtrainError):
            raise result
        return result

    def in_turn(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, and then the others do, who find what it left in the cache."""
        done: list[T] = []
        self.first(lambda: done.append(work()))
        return done[0] if done else work()

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """A rank that failed alone would leave the others waiting for it, so it ends them all."""
        try:
            yield
        except BaseException as error:
            if self.mpi and not _all_arrive(self._failures, _GRACE):
                cause = str(error) if isinstance(error, XtrainError) else traceback.format_exc()
                print(f"xtrain: rank {self.rank}: {cause}", file=sys.stderr, flush=True)
                time.sleep(0.2)  # the launcher drops whatever it has not yet passed on
                self.comm.Abort(1)
            raise

    # ---- Gradients ----

    def choose_gpu(self) -> None:
        """The ranks of a machine take its GPUs in turn. Call it before any GPU is used."""
        if self.mpi and (gpu := hardware.ask_driver()[0]):
            hardware.ordinal = self.local_rank % gpu.visible

    def sharers(self) -> int:
        """The most ranks that work in one memory: a machine's, or a GPU's."""
        if not self.mpi or backend.current().device == "cpu":
            return self.local_size
        from cuda.core import Device

        # Ordinals cannot tell: a launcher may show each rank another GPU as its GPU 0.
        gpus = self.gather(Device(hardware.ordinal).uuid)
        return max(map(gpus.count, gpus))

    def all_reduce(self, x: Array, by: str) -> None:
        """Replace `x`, a flat float32 array, with its sum over the ranks."""
        if by == "nccl":  # work on the engine's stream like any other, so a graph captures it
            nccl, comm = self.nccl
            dtype, add = int(nccl.DataType.Float32), int(nccl.RedOp.Sum)
            nccl.all_reduce(x.ptr, x.ptr, x.size, dtype, add, comm, x.stream)
        else:
            with _on_host(x) as values:
                self.comm.Allreduce(self.mpi.IN_PLACE, values)

    def reduce_scatter(self, x: Array, cuts: Cuts, by: str) -> None:
        """Replace this rank's parts of `x` with their sums over the ranks, and leave the rest."""
        if by == "nccl":
            self._nccl_reduce_scatter(x, cuts)
            return
        with _on_host(x) as values:
            for parts in cuts:
                whole, sizes = values[parts[0].start : parts[-1].stop], _sizes(parts)
                own = np.empty(sizes[self.rank], np.float32)  # in place, MPI would spoil the rest
                self.comm.Reduce_scatter(whole, own, sizes)
                values[parts[self.rank]] = own

    def all_gather(self, x: Array, cuts: Cuts, by: str) -> None:
        """Copy every rank's parts of `x` to all the others."""
        writes.announce(x)
        if by == "nccl":
            self._nccl_all_gather(x, cuts)
            return
        with _on_host(x) as values:
            for parts in cuts:
                whole = values[parts[0].start : parts[-1].stop]
                self.comm.Allgatherv(self.mpi.IN_PLACE, (whole, _sizes(parts)))

    # NCCL's reduce-scatter and all-gather need equal parts. Others are sent one by one, and a
    # group lets NCCL start all the calls together.

    def _nccl_reduce_scatter(self, x: Array, cuts: Cuts) -> None:
        nccl, comm = self.nccl
        dtype, add = int(nccl.DataType.Float32), int(nccl.RedOp.Sum)
        nccl.group_start()
        for parts in cuts:
            if len(set(_sizes(parts))) == 1:
                first, own = x[parts[0]], x[parts[self.rank]]
                nccl.reduce_scatter(first.ptr, own.ptr, own.size, dtype, add, comm, x.stream)
            else:
                for owner, part in _nonempty(x, parts):
                    nccl.reduce(part.ptr, part.ptr, part.size, dtype, add, owner, comm, x.stream)
        nccl.group_end()

    def _nccl_all_gather(self, x: Array, cuts: Cuts) -> None:
        nccl, comm = self.nccl
        dtype = int(nccl.DataType.Float32)
        nccl.group_start()
        for parts in cuts:
            if len(set(_sizes(parts))) == 1:
                first, own = x[parts[0]], x[parts[self.rank]]
                nccl.all_gather(own.ptr, first.ptr, own.size, dtype, comm, x.stream)
            else:
                for owner, part in _nonempty(x, parts):
                    nccl.broadcast(part.ptr, part.ptr, part.size, dtype, owner, comm, x.stream)
        nccl.group_end()

    def copy_weights_of_first(self, model: nn.Module) -> None:
        """A model may draw its initial values from a generator that we have not seeded."""
        tensors: dict[str, Parameter | Buffer] = dict(model.named_parameters())
        tensors.update(model.named_buffers())
        for x in tensors.values():
            values = self.comm.bcast(x.numpy() if self.rank == 0 else None)
            if self.rank > 0:
                x.assign(values)

    def copy_buffers_of_first(self, model: nn.Module, by: str) -> None:
        """After a step, as PyTorch's DDP does. A running mean has followed each rank's own data,
        and only rank 0's is saved. It is a sum with zeros, so that a graph can capture it."""
        for _, buffer in model.named_buffers():
            if not buffer.persistent:
                continue
            if is_integer(buffer.dtype):  # the sum is in float32, which holds 22 bits exactly
                shifts = ops.arange(0, 64, 22)
                parts = self._of_first((buffer[..., None] >> shifts) % 2**22, by)
                buffer.assign((parts.long() << shifts).sum(-1))
            else:
                buffer.assign(self._of_first(buffer, by))

    def _of_first(self, x: Tensor, by: str) -> Tensor:
        first = backend.full((x.numel(),), 0)
        if self.rank == 0:
            backend.deposit(x.reshape(-1).array, Destination(first))
        self.all_reduce(first, by)
        return Tensor(first).reshape(x.shape)

    @functools.cached_property
    def nccl(self) -> tuple[Any, Any]:
        """The library and a communicator. The ranks find each other by an id that MPI hands on."""
        from xtrain.backend.cuda import driver

        driver.stream()  # NCCL takes the GPU whose context is current
        try:
            from nccl.bindings import nccl  # nccl.core would import torch to look at each buffer

            name = self.gather(bytes(nccl.get_unique_id()) if self.rank == 0 else b"")[0]
            return nccl, nccl.comm_init_rank_scalable(self.size, self.rank, 1, bytearray(name), 0)
        except Exception as error:  # a missing package, a missing library and NCCL's own all differ
            raise XtrainError(
                f"NCCL does not start ({str(error).strip()}). Install the extra nccl-cu12 or "
                'nccl-cu13, find the cause with NCCL_DEBUG=WARN, or set compute.all_reduce = "mpi"'
            ) from None


def choose_all_reduce(asked: str, sharers: int) -> str:
    """Settle `compute.all_reduce`: "nccl", "mpi", or "" where there is nothing to add."""
    own_gpu = backend.current().device == "cuda" and sharers == 1
    if asked == "nccl" and not own_gpu:
        raise XtrainError('compute.all_reduce = "nccl" needs a GPU for each process')
    if asked != "nccl" and world().size == 1:
        return ""
    if asked == "mpi" or not own_gpu:
        return "mpi"
    _ = world().nccl  # now, so that a refusal comes before step 1
    return "nccl"


@contextlib.contextmanager
def _on_host(x: Array) -> Iterator[Array]:
    """For MPI to change in place. A GPU's array is copied to the host, and back afterwards."""
    if backend.current().device == "cpu":
        backend.sync()
        yield x
    else:
        values = backend.to_numpy(x)
        yield values
        backend.write(x, values)


def _sizes(parts: Sequence[slice]) -> list[int]:
    return [part.stop - part.start for part in parts]


def _nonempty(x: Array, parts: Sequence[slice]) -> list[tuple[int, Array]]:
    return [(rank, x[part]) for rank, part in enumerate(parts) if part.stop > part.start]


def _all_arrive(comm: Any, patience: float) -> bool:
    """A barrier that sleeps. MPI's own spins, and takes a core from the rank that is working."""
    barrier, deadline = comm.Ibarrier(), time.monotonic() + patience
    while not (arrived := barrier.Test()) and time.monotonic() < deadline:
        time.sleep(0.002)
    return arrived
