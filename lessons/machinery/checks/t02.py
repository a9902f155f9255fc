import numpy as np

from lessons.judge import compare, compare_counts, require, simulate, unwritten
from lessons.solutions import t02 as best

_MEMORY = np.arange(64, dtype=np.float32)
_MATRIX = _MEMORY[:48].reshape(6, 8)


def _described(view):
    """NumPy's own view is the reference. Each number in it is its address."""
    return view.shape, tuple(stride // 4 for stride in view.strides), int(view[0, 0])


def check_row_major(row_major):
    for shape in [(3, 4), (2, 3, 5), (7,), (5, 2, 4, 3)]:
        causes = {
            "these are column-major strides. It is the last axis that steps by 1": np.empty(
                shape, np.int8, order="F"
            ).strides,
            "a stride is the product of all the lengths to its right, not the next length alone": (
                *shape[1:],
                1,
            ),
            "these strides count bytes, and ours count elements": np.empty(shape, "f4").strides,
        }
        hint = "start from the last axis, whose stride is 1, and multiply your way leftwards"
        expected = np.empty(shape, np.int8).strides
        compare(row_major(shape), expected, f"shape {shape}", causes, hint, "the tuple of strides")


def check_sliced(sliced):
    cuts = [(0, 2, 0, 4, 1), (1, 4, 2, 6, 1), (2, 4, 1, 6, 2)]
    for x in [_MATRIX, _MATRIX.T, _MATRIX[1:, 2:]]:
        _, strides, start = _described(x)
        for top, bottom, left, right, step in cuts:
            given = f"strides {strides}, start {start} and x[{top}:{bottom}, {left}:{right}:{step}]"
            found = sliced(strides, start, top, bottom, left, right, step)
            whole = isinstance(found, tuple | list) and len(found) == 3
            require(whole, f"With {given}, the result is {found}, not (shape, strides, start).")
            shape, steps, first = _described(x[top:bottom, left:right:step])
            down = {"the count was rounded down": (shape[0], (right - left) // step)}
            compare(found[0], shape, given, down, "count the indices that are kept", "the shape")
            causes = {
                "the step was left out: one column of the slice is `step` of the matrix's": strides,
                "these are the strides of a packed copy, but the rows lie as far apart in memory "
                "as they did before": (shape[1], 1),
            }
            compare(found[1], steps, given, causes, "only `step` changes one", "the strides")
            causes = {
                "the matrix's own start was left out": first - start,
                "`left` was not multiplied by its stride": start + top * strides[0] + left,
            }
            compare(found[2], first, given, causes, "find the address of x[top, left]", "the start")


def check_pack(pack):
    for view in [_MATRIX[:4, :4], _MATRIX[1:3, 2:], _MATRIX[:5, 1:4].T]:
        shape, strides, start = _described(view)
        grid, out = (-(-shape[1] // 2), -(-shape[0] // 2)), unwritten(*shape)
        given = f"shape {shape}, strides {strides}, start {start} and memory[i] = i"
        cause = "the guard needs both the row and the column, each against its own length"
        launch = grid, (2, 2), _MEMORY, start, *strides
        counts = simulate(pack, *launch, out, given=given, cause=cause)
        causes = {
            "`start` was left out": view - start,
            "transposed: the row goes with row_stride, and the column with column_stride": view.T,
            "no thread wrote the elements that are nan. Columns go with .x and rows with .y, and "
            "each needs its block's offset": lambda out: np.isnan(out).any(),
        }
        compare(out, view, given, causes, "use the sum from `view`, with two axes", "out")
    least = simulate(best.pack, *launch, out, given=given)
    compare_counts(counts, least, given, work=(1.5, "a thread copies more than its one element"))
