"""A traced formula as the Python source of a kernel.

Rows are cut into pieces of one width, so that splits and joins only rename pieces. A value is a
list of the names of its pieces, or a single name if it is the same all along the row. Each sum
along the row needs a loop before anything can use it, and the last loop stores the results.
"""

import math
from typing import Any

FUNCTIONS = {
    "add": "{0} + {1}", "subtract": "{0} - {1}", "multiply": "{0} * {1}", "divide": "{0} / {1}",
    "less": "{0} < {1}", "less_equal": "{0} <= {1}", "equal": "{0} == {1}",
    "greater": "{0} > {1}", "greater_equal": "{0} >= {1}", "not_equal": "{0} != {1}",
    "negative": "{0} * -1.0", "square": "{0} * {0}", "reciprocal": "1.0 / {0}",
    "maximum": "where({0} < {1}, {1}, where({1} == {1}, {0}, {1}))",  # NaN wins, as in NumPy
    "minimum": "where({0} > {1}, {1}, where({1} == {1}, {0}, {1}))",
    "sign": "where({0} > 0.0, 1.0, where({0} < 0.0, -1.0, {0}))", "isfinite": "{0} - {0} == 0.0",
    "bitwise_and": "{0} * {1}", "bitwise_or": "{0} + {1} > 0.0", "invert": "{0} == 0.0",
    "where": "where({0}, {1}, {2})",
    **{name: name + "({0})" for name in ["sqrt", "absolute", "exp", "tanh"]},
    "round_to_bf16": "round_to_bf16({0})", "round_to_fp16": "round_to_fp16({0})",
}  # fmt: skip
MOST_PIECES = 32


def piece_width(steps: Any, widths: list[int]) -> int:
    """The widest piece that no split or join cuts through, or 0 if there would be too many."""
    cuts = [n for n in widths if n > 1] + [n for _, _, sizes in steps for n in sizes]
    piece = math.gcd(*cuts)
    return piece if piece > 1 and max(cuts) <= MOST_PIECES * piece else 0


class Source:
    """`widths` are those of the inputs and then the results, of which the last `sums` are summed.

    The kernel's arguments are the layout, those arrays, the constants, and for each input among
    `masks` its threshold and scale. Such an input holds dropout's key for each row.
    """

    def __init__(self, trace: Any, widths: list[int], masks: list[int], sums: int, piece: int):
        self.piece, self.inputs = piece, len(trace.inputs)
        self.lines: dict[
            str, tuple[str, list[str]]
        ] = {}  # by name: its expression, what that reads
        self.stage: dict[str, int] = {}  # how many loops must come before it is known
        self.in_loop: set[str] = set()
        self.sums: dict[str, list[str]] = {}  # the pieces that each row sum adds up
        values = [self._input(n, widths[n], n in masks) for n in range(self.inputs)]
        values += [self._define(f"spread(c{n})") for n in range(len(trace.constants))]
        for name, operands, sizes in trace.steps:
            values.append(self._step(name, [values[n] for n in operands], sizes))

        stores: list[
            tuple[str, str, bool]
        ] = []  # the line, what it reads, and if it is in the loop
        for n, result in enumerate(trace.results, self.inputs):
            wide = widths[n] > 1
            for p, x in enumerate(
                self._pieces(values[result], widths[n]) if wide else [values[result]]
            ):
                at, count = (f"p{n} + ({p} * piece + j)", "left") if wide else (f"p{n}", "1")
                value = (
                    f"load({at}, {count} * (row > first_row)) + {x}"
                    if n >= len(widths) - sums
                    else x
                )
                stores.append((f"store({at}, {value}, {count})", x, wide))

        names = [f"x{n}" for n in range(len(widths))] + [
            f"c{n}" for n in range(len(trace.constants))
        ]
        names += [f"{what}{n}" for n in masks for what in ("threshold", "scale")]
        self.numbers = "f" * len(trace.constants) + "if" * len(masks)
        places = [
            f"p{n} = data(x{n}) + "
            + (
                f"task * stride(x{n}, 0)"
                if n >= len(widths) - sums
                else f"offset(layout, {n}, place)"
            )
            for n in range(len(widths))
        ]
        self.text = "\n".join([
            "from xtrain.backend.compiled.kernels.layout import offset, place_of, share_of",
            "@inline",
            f"def kernel(task, scratch, layout, {', '.join(names)}):",
            "    first_row, last_row, start, stop, piece = share_of(layout, task)",
            "    for row in range(first_row, last_row):",
            *_indented(_indented(["place = place_of(layout, row)", *places, *self._row(stores)])),
        ])  # fmt: skip

    def _define(self, expression: str, reads: Any = (), in_loop: bool = False) -> str:
        name = f"v{len(self.stage)}"
        self.lines[name] = expression, list(reads)
        self.stage[name] = max([self.stage[x] for x in reads], default=0)
        if in_loop or self.in_loop.intersection(reads):
            self.in_loop.add(name)
        return name

    def _input(self, n: int, width: int, mask: bool) -> Any:
        noise = f"kept(p{n}[0], {{}}, 1, threshold{n}) * scale{n}"
        if width == 1:
            return self._define(noise.format(0) if mask else f"spread(p{n}[0])")
        form = noise if mask else f"load(p{n} + ({{}}), left)"
        places = [f"{p} * piece + j" for p in range(width // self.piece)]
        return [self._define(form.format(place), in_loop=True) for place in places]

    def _pieces(self, value: Any, width: int) -> list[str]:
        pieces = value if isinstance(value, list) else [value] * (width // self.piece)
        if len(pieces) * self.piece != width:
            raise ValueError(f"rows of {len(pieces) * self.piece} do not fit rows of {width}")
        return pieces

    def _step(self, name: str, operands: list[Any], sizes: tuple[int, ...]) -> Any:
        count = max([len(x) for x in operands if isinstance(x, list)], default=0)
        if name == "columns":
            return (
                operands[0][sizes[0] // self.piece : sizes[1] // self.piece]
                if count
                else operands[0]
            )
        if name == "join":
            return [x for pair in zip(operands, sizes, strict=True) for x in self._pieces(*pair)]
        if name == "row_sum":
            terms = self._step("multiply", operands, ()) if len(operands) > 1 else operands[0]
            if not count:
                return terms
            result = self._define("")
            self.sums[result], self.stage[result] = terms, 1 + max(self.stage[x] for x in terms)
            return result
        if not count:
            return self._define(FUNCTIONS[name].format(*operands), operands)
        each = zip(*[self._pieces(x, count * self.piece) for x in operands], strict=True)
        return [self._step(name, list(pieces), ()) for pieces in each]

    def _row(self, stores: list[tuple[str, str, bool]]) -> list[str]:
        lines, last = [], max(self.stage.values())
        for stage in range(last + 1):
            known = [x for x in self.lines if self.stage[x] == stage and x not in self.in_loop]
            lines += [f"{x} = {self.lines[x][0] or f'spread(total(sum_{x}))'}" for x in known]
            sums = {x: terms for x, terms in self.sums.items() if self.stage[x] == stage + 1}
            lines += [f"sum_{x} = spread(0.0)" for x in sums]
            work = [(f"sum_{x} += first(left, {y}, 0.0)", y) for x in sums for y in sums[x]]
            lines += self._loop(work if stage < last else [x[:2] for x in stores if x[2]])
        return lines + [line for line, _, wide in stores if not wide]

    def _loop(self, work: list[tuple[str, str]]) -> list[str]:
        """Work out again whatever it needs: the row is in the cache, and registers are free."""
        needed = {x for _, x in work}
        for x in reversed(self.lines):
            needed.update(self.lines[x][1] if x in needed else ())
        body = [f"{x} = {self.lines[x][0]}" for x in self.lines if x in needed & self.in_loop]
        body = ["left = stop - j", *body, *[line for line, _ in work]]
        return ["for j in range(start, stop, LANES):", *_indented(body)] if work else []


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
