"""How threads share a queue of jobs. The board is an array of int64 that all of them see.

Nobody is given tasks: each takes the next that is left. So a thread that has lost its core to
another process holds up at most one task, and with no worker at all the jobs still get done.
Whoever finishes a job's last task opens the next job.
"""

from xtrain.backend.compiled.kernels.vectors import (
    Pointer, atomic_add, atomic_read, atomic_write, call, function, pause, words_at,
)  # fmt: skip
from xtrain.backend.compiled.pool import GIVE_WAY, LONGEST, QUEUE, SCRATCH

LEFT, FRONT, BACK, JOB, OPENED = 0, 1, 2, 3, 4
UNDONE, WAITING, POSTED = 8, 16, 17  # tasks, jobs and jobs. Each group has a cache line to itself
SPINS, ROUNDS = 2000, 100  # a round of spins takes some 40 µs


@function
def open_next(board: Pointer) -> None:
    at = QUEUE + 2 * (board[OPENED] % LONGEST)
    board[JOB], tasks = board[at], board[at + 1]
    board[FRONT], board[BACK], board[UNDONE], board[OPENED] = 0, tasks - 1, tasks, board[OPENED] + 1
    atomic_write(board, LEFT, tasks)


@function
def take_task(board: Pointer, thread: int) -> bool:
    if not (atomic_read(board, LEFT) > 0 and atomic_add(board, LEFT, -1) > 0):
        return False
    # From opposite ends, two threads meet the same rows in each job, still in their caches.
    task = atomic_add(board, BACK, -1) if thread % 2 else atomic_add(board, FRONT, 1)
    job = board[JOB]  # the kernel's address, and then its arguments
    call(words_at(job)[0], job + 8, task, board[SCRATCH + thread])
    if atomic_add(board, UNDONE, -1) == 1 and atomic_add(board, WAITING, -1) > 1:
        open_next(board)
    return True


@function
def post(address: int, job: int, tasks: int) -> None:
    board = words_at(address)
    at = QUEUE + 2 * (board[POSTED] % LONGEST)
    board[at], board[at + 1], board[POSTED] = job, tasks, board[POSTED] + 1
    if atomic_add(board, WAITING, 1) == 0:
        open_next(board)


@function
def work(address: int, thread: int, jobs_left: int) -> None:
    """Thread 0 returns when at most `jobs_left` are in the queue. A worker stays until it has been
    empty for a few milliseconds, since waking takes longer than many jobs do."""
    board, spins = words_at(address), 0
    while spins < SPINS * ROUNDS if thread else atomic_read(board, WAITING) > jobs_left:
        if take_task(board, thread):
            spins = 0
            continue
        pause()
        spins += 1
        if spins % (SPINS if thread else 8 * SPINS) == 0:  # another may be waiting for this core
            call(board[GIVE_WAY], 0, 0, 0)
