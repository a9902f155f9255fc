"""The simulator's counts, against ones worked out by hand, and the faults that it must find."""

import _thread
import threading

import numpy as np
import pytest

cuda = pytest.importorskip("numba.cuda")

from lessons.simulator import Fault, launch, threads  # noqa: E402


@pytest.mark.parametrize(
    ("stride", "first", "transactions", "conflicts"),
    [(0, 0, 1, 0), (1, 0, 4, 0), (1, 3, 5, 0), (2, 0, 8, 1), (32, 0, 32, 31), (33, 0, 32, 0)],
)
def test_cost_of_one_request(stride, first, transactions, conflicts):
    def kernel(x):
        shared, at = cuda.shared.array(2048, np.float32), first + stride * cuda.laneid
        shared[at] = x[at]

    counts = launch(kernel, 3, 64, np.ones(2048, np.float32))  # six warps
    assert (counts.loads, counts.requests, counts.work) == (192, 6, 2)
    assert (counts.transactions, counts.conflicts) == (6 * transactions, 6 * conflicts)


def test_a_view_is_counted_by_where_it_lies():
    x = np.ones((32, 32), np.float32)
    along, down = (launch(lambda x: x[0, cuda.laneid], 1, 32, view) for view in (x, x.T))
    assert (along.transactions, down.transactions) == (4, 32)


@pytest.mark.parametrize(
    ("wait", "partner", "races"),
    [(None, 1, True), ("syncwarp", 1, False), ("syncwarp", 32, True), ("syncthreads", 32, False)],
)
@pytest.mark.parametrize("reader", [0, 1], ids=["reader runs first", "writer runs first"])
def test_race_is_found_whichever_thread_runs_first(reader, wait, partner, races):
    def kernel():
        shared = cuda.shared.array(1, np.float32)
        if cuda.threadIdx.x == partner * (1 - reader):
            shared[0] = 1
        if wait:
            getattr(cuda, wait)()
        if cuda.threadIdx.x == partner * reader:
            assert shared[0] == 1 or races

    if races:
        with pytest.raises(Fault, match="there is a race"):
            launch(kernel, 1, 64)
    else:
        assert launch(kernel, 1, 64).shared_loads == 1


def test_no_barrier_orders_two_blocks():
    def kernel(x):
        cuda.syncthreads()
        x[0] += 1

    with pytest.raises(Fault, match="global memory"):
        launch(kernel, 2, 1, np.zeros(1))


def test_threads_at_different_barriers_are_named():
    def kernel():
        if cuda.threadIdx.x:
            cuda.syncthreads()
        else:
            cuda.syncthreads()  # another

    with pytest.raises(Fault, match="thread 0 of block 0 waits .* thread 1 .* is at another"):
        launch(kernel, 1, 2)


def test_two_shared_arrays_on_one_line_are_two():
    def kernel(out):
        a, b = cuda.shared.array(1, np.float32), cuda.shared.array(1, np.float32)
        a[0], b[0] = 1, 2
        out[0] = a[0]

    launch(kernel, 1, 1, out := np.zeros(1))
    assert out[0] == 1


def test_endless_loop_is_stopped_and_leaves_nothing_behind(monkeypatch):
    def kernel():
        while True:
            cuda.syncthreads()

    monkeypatch.setattr(threads, "ENDLESS", 50)
    real, before = cuda.threadIdx, set(threading.enumerate())
    with pytest.raises(Fault, match="endless loop"):
        launch(kernel, 1, 8)
    assert cuda.threadIdx is real
    for worker in set(threading.enumerate()) - before - set(threads.Worker.idle):
        worker.join(10)
        assert not worker.is_alive()
    assert launch(lambda: cuda.syncthreads(), 1, 8).barriers == 1


def test_an_interrupt_ends_a_loop_that_touches_no_array_and_names_its_line():
    workers = []

    def kernel():
        workers.append(threading.current_thread())
        threading.Timer(0.1, _thread.interrupt_main).start()
        while True: pass  # fmt: skip  # noqa: E701

    with pytest.raises(KeyboardInterrupt, match="thread 0 of block 0 at `while True: pass`"):
        launch(kernel, 1, 2)
    assert not workers[0].is_alive()
    assert launch(lambda: cuda.syncthreads(), 1, 8).barriers == 1
