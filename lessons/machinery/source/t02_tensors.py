# %% [markdown]
"""
# 2. Tensors: shape, strides and views

**How long does it take to transpose a matrix of a billion numbers?**

After lesson 1 you would count the bytes: four billion in, four billion out. But the right answer is
a few microseconds, the same as for a 2 × 3 matrix. This lesson shows how that is done, and where
the bill turns up later.
"""

# %%
import sys

sys.path += [".", ".."]  # finds the course from the repository's root, or from lessons/

import numpy as np
from numba import cuda

import xtrain
from lessons import check, experiment, recorded, show, yours
from lessons.pictures import t02 as pictures
from xtrain import backend

# %% [markdown]
"""
## Memory has no rows

A **tensor** is an array with any number of directions, called **axes**. A vector has one, a matrix
two, a stack of matrices three. Its **shape** lists their lengths.

Memory, though, is one long line. To keep a matrix in it we have to choose an order, and the usual
choice is row after row, which is called **row-major**.
"""

# %%
pictures.layout(shape=(3, 4), strides=(4, 1))

# %% [markdown]
"""
Put a finger on any element of the matrix, and another on the same number in memory. Move one column
to the right: the finger in memory moves by 1. Move one row down: it moves by 4, wherever you began.

Those two numbers, (4, 1), are the **strides**: for each axis, how far one step along it takes you
in memory. They are all we need to find an element. Let us also note where the first element lies,
and we have a complete tensor library in five lines.
"""

# %%
memory = np.arange(12)  # each number is its own address, so we can see where it came from


def view(shape, strides, start=0):
    found = np.empty(shape, int)
    for index in np.ndindex(shape):
        found[index] = memory[
            start + sum(i * stride for i, stride in zip(index, strides, strict=True))
        ]
    return found


view(shape=(3, 4), strides=(4, 1))

# %% [markdown]
"""
Element [2, 1] is at 2 × 4 + 1 × 1 = 9. (Our `view` gathers the elements so that we can print them.
A real one only remembers the three arguments, and does the sum when an element is asked for.)

### Exercise 1: row_major

The same twelve numbers could be a stack of two 3 × 2 matrices, of shape (2, 3, 2). Write the
function that gives the row-major strides for any shape, as a tuple. For each axis, ask: how many
elements do I pass over when this index goes up by one?
"""


# %%
def row_major(shape):
    raise NotImplementedError


# %%
check("t02.row_major", row_major)

# %% [markdown]
"""
## Change the description, not the numbers

A transpose turns "one row down" into "one column right", and the other way round. So exchange the
two strides, and the two lengths with them.
"""

# %%
pictures.layout(shape=(4, 3), strides=(1, 4))

# %% [markdown]
"""
The matrix is transposed, and the line of memory is exactly as it was. We changed four integers, and
it would be four for a billion elements too. A tensor that describes another's memory in a new way
is a **view**.

Strides can say a surprising number of things. Work out what each of these will print before you run
it.
"""

# %%
print(view(shape=(3,), strides=(4,), start=1), end="\n\n")
print(view(shape=(3,), strides=(5,)), end="\n\n")
print(view(shape=(3, 4), strides=(0, 1)))

# %% [markdown]
"""
A column; the diagonal; and one row, three times. That last trick deserves a second look. A stride
of 0 means "stepping along this axis goes nowhere", so four numbers pose as twelve.

This is how **broadcasting** works. When you add a row of shape (4,) to a matrix of shape (3, 4),
the shapes are lined up from the right, and an axis that is missing, or of length 1, is stretched to
fit by giving it stride 0. Nothing is copied. Remember that each of the four numbers is then *used
three times*: it will matter in lesson 4.

### Exercise 2: sliced

Slices are views as well. Given a matrix's `strides` and `start`, return the
`(shape, strides, start)` of `x[top:bottom, left:right:step]`. The bounds lie inside the matrix, and
`step` is positive. The matrix may itself be a view, so assume nothing about its strides.
"""


# %%
def sliced(strides, start, top, bottom, left, right, step):
    raise NotImplementedError  # len(range(left, right, step)) is handy


# %%
check("t02.sliced", sliced)

# %%
pictures.layout(*yours("t02.sliced")((4, 1), 0, 1, 3, 1, 4, 2))  # x[1:3, 1:4:2]

# %% [markdown]
"""
## When strides are not enough

xtrain's `Tensor` has views like these. It keeps its numbers in an array called `.data`, `.numpy()`
gives them to you as a NumPy array, and `.T` is the transpose. Because a view shares its memory, a
write through one shows in all the others, and that gives us a way to tell a view from a copy. We
make three tensors from `x`, and *then* overwrite `x` with zeros.
"""

# %%
x = xtrain.tensor(np.arange(12.0).reshape(3, 4))
made = {"x.T": x.T, "x.reshape(12)": x.reshape(12), "x.T.reshape(12)": x.T.reshape(12)}
backend.write(x.data, 0)

for name, y in made.items():
    print(f"{name:16}", y.numpy().ravel())

# %% [markdown]
"""
The last one kept the old numbers, so it is a copy. Its numbers tell you why. To read the transpose
row by row, you visit addresses 0, 4, 8, 1, 5, 9: forward by 4, forward by 4, *back by 7*. A vector
has only one stride, and no one stride does that.

A tensor whose strides are the row-major ones for its shape is called **contiguous**. It can take
any other shape for free. With other tensors, `reshape` may have to copy, and it does so without a
word.

## The kernel that pays the bill

That copy is a kernel, and for a matrix it is natural to lay the threads out in two dimensions. Give
`launch` pairs for its two counts, and each of lesson 1's four questions has a `.y` beside its `.x`.
It is only a way of numbering: warps are still formed along `x` first, so *`x` is the direction in
which threads are neighbours*.
"""


# %%
def sign_in(out):
    row = cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y
    column = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if row < out.shape[0] and column < out.shape[1]:
        out[row, column] = 10 * cuda.blockIdx.y + cuda.blockIdx.x


out = np.zeros((3, 5), np.int32)
backend.launch(sign_in, (3, 2), (2, 2), out)  # 3 blocks across and 2 down, each of 2 x 2 threads
out

# %% [markdown]
"""
Each element shows which block wrote it. The blocks on the right and at the bottom hang over the
edge, so the guard now has two halves.

### Exercise 3: pack

Write the kernel that copies any view of a matrix into the contiguous matrix `out`. The view is
given as flat `memory`, a `start` and two strides, and has the shape of `out`. One thread takes one
element.
"""


# %%
def pack(memory, start, row_stride, column_stride, out):
    raise NotImplementedError


# %%
check("t02.pack", pack)

# %%
out = np.zeros((4, 3), np.float32)
backend.launch(yours("t02.pack"), (2, 2), (2, 2), memory.astype(np.float32), 0, 1, 4, out)
out

# %% [markdown]
"""
Now think like lesson 1. Neighbouring threads have neighbouring columns, so their writes are
coalesced. Their reads lie `column_stride` apart. For a large transposed matrix that is thousands of
elements, and every thread pulls in a sector of its own.

## The real thing

On the CPU, a `Tensor` keeps its numbers in a NumPy array, which works just as above (except that
NumPy counts strides in bytes). On a GPU there is no NumPy, and xtrain has its own array. `ptr` is
our `start`: an **address**, the number of a byte in the GPU's memory. `itemsize` is the bytes in
one element, and `block` is the stretch of memory that all the views share (no relation to a block
of threads). None of these methods talks to the GPU at all.
"""

# %%
arrays = "xtrain/backend/cuda/arrays.py"
show(f"{arrays}:DeviceArray._view", f"{arrays}:DeviceArray.transpose")

# %% [markdown]
"""
`self` is the array, and what follows a colon or an arrow only names a type. `axes` lists the old
axes in their new order, so for a matrix it is (1, 0): the lengths and the strides change places.

The next excerpt is from the method that Python calls for `x[...]`. `key` has an item for each axis,
and `axes` gives each axis's length and stride in turn. An item is a `slice`, such as `1:4:2`, or a
single index, or `None`, which adds an axis of length 1.
"""

# %%
show(f"{arrays}:DeviceArray.__getitem__", start="for item in key:")

# %% [markdown]
"""
It is exercise 2, for any number of axes. Slicing a `range` gives the indices that are `kept`. Find
your three answers: their number, the stride times their step, and the stride times the first.

## Predict, then measure

The experiment times making the view `x.T`, copying `x`, and copying `x.T`, for larger and larger
matrices. Then it copies four different views of the largest, and counts the useful GB/s.

1. Sketch the three lines of time against size. Which is flat?
2. `x[::2]` keeps every other row, and `x[:, ::2]` every other column. They hold equally many
   elements. Which is copied faster?
"""

# %%
experiment("t02")

# %%
recorded("t02")

# %% [markdown]
"""
The view's line is flat at every size, because no element moves. On a GPU the copies begin flat as
well, which is the fixed price of lesson 1's launch, and climb once their bytes take longer than
that.

For the second question, think in sectors. Skipping a row skips whole sectors, which are never
fetched. Skipping every other column fetches every sector, and throws half of each away. A CPU also
fetches memory in pieces, though one core may be too slow for the waste to show much.

And `x.T`? Count sectors and you expect the worst, but both machines keep recently fetched sectors
in a small, fast memory called a **cache**. If another thread wants the rest of a sector soon
enough, it is still there. The bar shows how much of the waste that recovers.

## What to keep

- A tensor is flat memory, and a description: a start, a shape and strides.
- Transposing, slicing and broadcasting change only the description, so they cost the same at any
  size.
- The kernel that reads a view pays for its strides. So does a `reshape` that has to copy.

[Lesson 3](t03_tiled_gemm.ipynb) turns to the one kernel that need *not* wait for memory.

## Papers

- van der Walt, Colbert and Varoquaux, *The NumPy Array: A Structure for Efficient Numerical
  Computation* (2011). Strides, views and broadcasting.
- Harris and others, *Array programming with NumPy* (2020).
"""
