"""The compiled CPU's renderer: a lowered program as the Python source of a kernel.

The kernel goes through its rows one at a time. Each sum along the row needs a loop over the columns
before anything can use it, and one last loop stores the results.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from xtrain.backend.program import Operation, Program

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
    "isnan": "{0} != {0}", "isinf": "absolute({0}) > 3.4028234663852886e38",
    **{name: name + "({0})" for name in ["sqrt", "absolute", "exp", "expm1", "tanh"]},
    **{name: name + "({0})" for name in ["floor", "ceil", "rint", "trunc"]},
    "round_to_bf16": "round_to_bf16({0})", "round_to_fp16": "round_to_fp16({0})",
}  # fmt: skip

# A step's value: a variable for each segment, or one variable if it is the same all along the row.
Row = list[str] | str


class Variable(NamedTuple):
    expression: str
    reads: Sequence[str]
    stage: int  # how many loops must come before it is known
    in_loop: bool  # whether it differs from column to column


def can_render(program: Program) -> bool:
    operations = [operation for operation, operands, _ in program.steps if operands]
    return all(op.along_rows or op.name in FUNCTIONS for op in operations)


class Source:
    """`widths` are those of the kernel's arrays: the inputs, and then the results, of which the
    last `sums` are summed over the rows. An input among `masks` holds each row's dropout key.

    The kernel takes the layout, those arrays, the constants, and each mask's threshold and scale.
    """

    def __init__(
        self, program: Program, widths: list[int], masks: Collection[int], sums: int, segment: int
    ) -> None:
        self.widths, self.masks, self.segment = widths, masks, segment
        self.first_result = len(widths) - len(program.results)
        self.first_sum = len(widths) - sums
        self.constants = len(program.inputs) - self.first_result
        self.variables: dict[str, Variable] = {}
        self.terms: dict[str, list[str]] = {}  # for each sum along the row, what it adds up

        values = {n: self._input(index) for index, n in enumerate(program.inputs)}
        for n, (operation, operands, _) in enumerate(program.steps):
            if n not in values:
                values[n] = self._step(operation, [values[m] for m in operands])
        self.results = [values[n] for n in program.results]

    def number_kinds(self) -> str:
        """As `pool.Kernel` wants them."""
        return "f" * self.constants + "if" * len(self.masks)

    # ---- From steps to variables ----

    def _define(self, expression: str, reads: Sequence[str] = (), in_loop: bool = False) -> str:
        name = f"v{len(self.variables)}"
        stage = max([self.variables[x].stage for x in reads], default=0)
        in_loop = in_loop or any(self.variables[x].in_loop for x in reads)
        self.variables[name] = Variable(expression, reads, stage, in_loop)
        return name

    def _by_column(self, template: str, width: int) -> Row:
        """`template` is an expression, with `{}` in the place of the column."""
        columns = [f"{i} * segment + j" for i in range(width // self.segment)]
        return [self._define(template.format(column), in_loop=True) for column in columns]

    def _input(self, n: int) -> Row:
        if n >= self.first_result:
            return self._define(f"spread(c{n - self.first_result})")
        if n in self.masks:  # only `dropout_factors` reads it, and fills in the column
            return f"kept(p{n}[0], {{}}, 1, threshold{n}) * scale{n}"
        if self.widths[n] == 1:
            return self._define(f"spread(p{n}[0])")
        return self._by_column(f"load(p{n} + ({{}}), left)", self.widths[n])

    def _step(self, operation: Operation, operands: list[Row]) -> Row:
        name, sizes, x = operation.name, operation.sizes, operands[0]
        if name == "dropout_factors":
            assert isinstance(x, str)
            return self._by_column(x, sizes[0]) if sizes[0] > 1 else self._define(x.format(0))
        if name == "columns":
            start, stop = (column // self.segment for column in sizes)
            return x[start:stop] if isinstance(x, list) else x
        if name == "join":
            parts = zip(operands, sizes, strict=True)
            return [each for part, width in parts for each in self._segments(part, width)]
        if name == "row_sum":
            return self._row_sum(self._pointwise("multiply", operands) if operands[1:] else x)
        return self._pointwise(name, operands)

    def _pointwise(self, name: str, operands: list[Row]) -> Row:
        def define(variables: Sequence[str]) -> str:
            return self._define(FUNCTIONS[name].format(*variables), variables)

        counts = [len(x) for x in operands if isinstance(x, list)]
        if not counts:
            return define([str(x) for x in operands])
        rows = [self._segments(x, max(counts) * self.segment) for x in operands]
        return [define(variables) for variables in zip(*rows, strict=True)]

    def _row_sum(self, terms: Row) -> Row:
        if isinstance(terms, str):
            return terms
        name = f"v{len(self.variables)}"
        stage = 1 + max(self.variables[x].stage for x in terms)
        self.variables[name] = Variable(f"spread(total(sum_{name}))", (), stage, False)
        self.terms[name] = terms
        return name

    def _segments(self, x: Row, width: int) -> list[str]:
        segments = x if isinstance(x, list) else [x] * (width // self.segment)
        if len(segments) * self.segment != width:
            raise ValueError(f"rows of {len(segments) * self.segment} do not fit rows of {width}")
        return segments

    # ---- From variables to text ----

    def text(self) -> str:
        arrays = range(len(self.widths))
        parameters = [f"x{n}" for n in arrays] + [f"c{n}" for n in range(self.constants)]
        parameters += [f"threshold{n}, scale{n}" for n in self.masks]
        row = ["place = place_of(layout, row)"]
        for n in arrays:
            if n < self.first_sum:
                row.append(f"p{n} = data(x{n}) + offset(layout, {n}, place)")
            else:  # each task keeps a sum of its own rows
                row.append(f"p{n} = data(x{n}) + task * stride(x{n}, 0)")
        return "\n".join([
            "from xtrain.backend.compiled.kernels.layout import offset, place_of, share_of",
            "@inline",
            f"def kernel(task, scratch, layout, {', '.join(parameters)}):",
            "    first_row, last_row, start, stop, segment = share_of(layout, task)",
            "    for row in range(first_row, last_row):",
            *_indented(_indented(row + self._stages() + self._stores())),
        ])  # fmt: skip

    def _stages(self) -> list[str]:
        """Each stage computes what is the same all along the row, and then the next one's sums."""
        lines = []
        for stage in range(1 + max(x.stage for x in self.variables.values())):
            for name, x in self.variables.items():
                if x.stage == stage and not x.in_loop:
                    lines.append(f"{name} = {x.expression}")
            sums = [name for name in self.terms if self.variables[name].stage == stage + 1]
            lines += [f"sum_{name} = spread(0.0)" for name in sums]
            lines += self._loop(
                [(f"sum_{y} += first(left, {x}, 0.0)", x) for y in sums for x in self.terms[y]]
            )
        return lines

    def _stores(self) -> list[str]:
        in_loop, after_loop = [], []
        for n, result in enumerate(self.results, self.first_result):
            if self.widths[n] == 1:
                after_loop.append(self._store(n, f"p{n}", str(result), "1"))
                continue
            for i, x in enumerate(self._segments(result, self.widths[n])):
                in_loop.append((self._store(n, f"p{n} + ({i} * segment + j)", x, "left"), x))
        return self._loop(in_loop) + after_loop

    def _store(self, n: int, address: str, value: str, count: str) -> str:
        if n >= self.first_sum:  # loading no elements gives 0, which starts the sum
            value = f"load({address}, {count} * (row > first_row)) + {value}"
        return f"store({address}, {value}, {count})"

    def _loop(self, statements: list[tuple[str, str]]) -> list[str]:
        """A loop over the columns. Each statement comes with the variable that it reads, which is
        computed again here: the row is in the cache, and registers are free."""
        if not statements:
            return []
        needed = {name for _, name in statements}
        for name, x in reversed(self.variables.items()):
            if name in needed:
                needed.update(x.reads)
        body = ["left = stop - j"]
        for name, x in self.variables.items():
            if name in needed and x.in_loop:
                body.append(f"{name} = {x.expression}")
        body += [line for line, _ in statements]
        return ["for j in range(start, stop, LANES):", *_indented(body)]


def _indented(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]
