"""A Tensor is an array on the current device, and an edge that says where its gradient goes.

Read `Edge`, `Tensor` as far as `item`, and the function `tensor` after the class. The other methods
call the functions of `xtrain.ops`, and so do `_op`, `_in_place` and `to`, which you can skip.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import xtrain  # for `xtrain.ops` and `xtrain.autograd`, which import this file
from xtrain import backend
from xtrain.backend import writes
from xtrain.backend.types import (
    HALVES,
    Array,
    Shape,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    is_integer,
)  # fmt: skip

Axes = int | tuple[int, ...] | None
# In the body of `Tensor`, `bool` and `float` are methods, so its annotations use these.
Bool: TypeAlias = bool
Float: TypeAlias = float


class Edge(NamedTuple):
    """Where a gradient goes: to an output of the op that made a tensor, or to a leaf tensor.

    A leaf is a tensor that no op made, such as a weight. An edge holds no data, so a graph of them
    keeps alive only what each op chose to save for its backward.
    """

    node: Any  # an Op, or the leaf itself
    output: int  # which of the op's outputs
    shape: Shape
    dtype: np.dtype


def _op(name: str) -> Callable[..., Any]:
    """A method that calls the function of this name in `xtrain.ops`."""

    def method(self: Tensor, *args: Any, **options: Any) -> Any:
        return getattr(xtrain.ops, name)(self, *args, **options)

    return method


def _in_place(name: str) -> Callable[..., Tensor]:
    """The method that overwrites a tensor with the result of its method of this name."""

    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        return self.update_(getattr(self, name)(*args, **options))

    return method


class Tensor:
    __slots__ = ("kinship", "__dict__", "__weakref__")  # fusion replaces a tensor's `__dict__`
    __array_ufunc__ = None  # so that `numpy_scalar * tensor` calls our `__rmul__`

    def __init__(self, data: Array, requires_grad: Bool = False, edge: Edge | None = None) -> None:
        if edge is not None and data.dtype.kind in "iub":  # integers have no gradient
            edge = None
        self.array = data
        self.requires_grad = requires_grad or edge is not None
        self.grad: Tensor | None = None
        # Like PyTorch's `grad_fn`: the edge to the op that made it. A cast keeps its source's edge.
        self.origin = edge  # None for a leaf
        self.kinship: Any = None  # an `aliases.Kinship`, once it has views
        # An optimizer points these two into its flat buffers.
        self.grad_buffer: Array = None  # where backward writes this leaf's gradient
        self.half_copy: Array = None  # its values in bf16 or fp16, for mixed precision

    @property
    def edge(self) -> Edge | None:
        """Where its gradient goes: to its origin, or for a leaf to itself. None if it has none."""
        if self.origin is None and self.requires_grad:
            return Edge(self, 0, self.shape, checked_type(self.dtype, requires_grad=True))
        return self.origin

    @property
    def shape(self) -> Shape:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def backward(self, grad: Tensor | None = None) -> None:
        """Add the gradient of this tensor to the `grad` of every leaf that it came from."""
        xtrain.autograd.backward(self, grad)

    def detach(self) -> Tensor:
        """The same values, through which no gradient flows."""
        return xtrain.ops.views.detach(self)

    def to(
        self, *target: Any, dtype: Any = None, device: Any = None, non_blocking: Bool = False
    ) -> Tensor:
        """The same values in another type. A device may be named too, and changes nothing."""
        dtype = requested_type(*target, dtype, device)
        return self if dtype is None else xtrain.ops.views.cast(self, checked_type(dtype, False))

    def numpy(self) -> np.ndarray:
        """A copy on the host. On a GPU this waits for all the work that has been queued."""
        return backend.to_numpy(backend.on_device(self.array))

    def item(self) -> Float:
        return self.numpy().item()

    # ---- Python's and NumPy's conversions ----

    @property
    def data(self) -> Array:
        """The array, for a user's code, which may write to it. The engine itself uses `array`."""
        writes.before_write(writes.memory_in(self.array))
        backend.sync()
        if isinstance(self.array, np.ndarray):  # NumPy announces none of its own writes
            writes.note(self.array, writes.handed_out)
        return xtrain.ops.with_tensor_methods(self.array, self)

    @data.setter
    def data(self, array: Array) -> None:
        # By way of the getter, since the caller can still write to this array.
        self.array = Tensor(getattr(array, "array", array)).data.array
        if self.half_copy is not None and self.half_copy.shape != self.shape:
            self.half_copy = None
        self.after_write()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> Bool:
        return bool(self.item())

    def __float__(self) -> Float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.numel() != 1 or self.dtype.kind not in "ib":
            raise TypeError(f"only one integer is an index, and not {self.dtype} {self.shape}")
        return int(self)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a scalar tensor has no len()")
        return self.shape[0]

    def __repr__(self) -> str:
        on_host = isinstance(self.array, np.ndarray)
        backend.sync()
        shown = self.array if on_host else f"on the GPU, shape={self.shape}"
        trained = ", requires_grad=True" if self.requires_grad else ""
        return f"Tensor({shown}, dtype={self.dtype}{trained})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __array__(self, dtype: DTypeLike | None = None, copy: Bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        """`np.var(x)` works on a host copy. It would otherwise call `x.var` in NumPy's way."""
        if args and args[0] is self and function not in (np.shape, np.ndim):
            args = self.numpy(), *args[1:]
        return np.empty(0).__array_function__(function, (), args, options)

    __hash__ = object.__hash__  # by identity, although `==` compares elements

    # ---- Operators ----

    def __add__(self, other: Tensor | Float) -> Tensor:
        return xtrain.ops.add(self, other)

    def __sub__(self, other: Tensor | Float) -> Tensor:
        return xtrain.ops.subtract(self, other)

    def __rsub__(self, other: Float) -> Tensor:
        return xtrain.ops.subtract(other, self)

    def __mul__(self, other: Tensor | Float) -> Tensor:
        return xtrain.ops.multiply(self, other)

    def __truediv__(self, other: Tensor | Float) -> Tensor:
        return xtrain.ops.divide(self, other)

    def __rtruediv__(self, other: Float) -> Tensor:
        return xtrain.ops.divide(other, self)

    def __floordiv__(self, other: Tensor | Float) -> Tensor:
        return xtrain.ops.floor_divide(self, other)

    def __rfloordiv__(self, other: Float) -> Tensor:
        return xtrain.ops.floor_divide(other, self)

    def __mod__(self, other: Tensor | Float) -> Tensor:
        return xtrain.ops.remainder(self, other)

    def __rmod__(self, other: Float) -> Tensor:
        return xtrain.ops.remainder(other, self)

    def __pow__(self, exponent: Tensor | Float) -> Tensor:
        return xtrain.ops.power(self, exponent)

    def __rpow__(self, base: Float) -> Tensor:
        return xtrain.ops.power(base, self)

    def __matmul__(self, other: Tensor) -> Tensor:
        return xtrain.ops.matmul(self, other)

    def __neg__(self) -> Tensor:
        return xtrain.ops.arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return xtrain.ops.abs(self)

    __radd__ = __add__
    __rmul__ = __mul__

    def __getitem__(self, key: Any) -> Tensor:
        return xtrain.ops.index(self, key)

    # ---- In place. `ops/in_place.py` explains how ----

    def __setitem__(self, key: Any, values: Tensor | ArrayLike) -> None:
        xtrain.ops.in_place.set_item(self, key, values)

    def copy_(self, values: Tensor | ArrayLike) -> Tensor:
        return xtrain.ops.in_place.copy_(self, values)

    def fill_(self, value: Tensor | Float) -> Tensor:
        return self.copy_(value)

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def update_(self, result: Tensor) -> Tensor:
        return xtrain.ops.in_place.update(self, result)

    def after_write(self) -> None:
        """Called when its values have been changed in place. A parameter has more to do then."""

    __iadd__, __isub__ = _in_place("__add__"), _in_place("__sub__")
    __imul__, __itruediv__ = _in_place("__mul__"), _in_place("__truediv__")
    __ifloordiv__, __imod__ = _in_place("__floordiv__"), _in_place("__mod__")
    __iand__, __ior__, __ixor__ = _in_place("__and__"), _in_place("__or__"), _in_place("__xor__")
    __ilshift__, __irshift__ = _in_place("__lshift__"), _in_place("__rshift__")
    __ipow__ = _in_place("__pow__")
    add_, sub_, mul_, div_, pow_ = map(_in_place, ["add", "sub", "mul", "div", "pow"])
    abs_, exp_, log_, sqrt_, rsqrt_ = map(_in_place, ["abs", "exp", "log", "sqrt", "rsqrt"])
    relu_, sigmoid_, tanh_, clamp_ = map(_in_place, ["relu", "sigmoid", "tanh", "clamp"])
    masked_fill_, tril_, triu_ = map(_in_place, ["masked_fill", "tril", "triu"])
    lerp_, neg_, square_, sign_ = map(_in_place, ["lerp", "neg", "square", "sign"])
    addcmul_, addcdiv_ = _in_place("addcmul"), _in_place("addcdiv")
    clamp_min_, clamp_max_ = _in_place("clamp_min"), _in_place("clamp_max")
    index_put_, index_add_ = _in_place("index_put"), _in_place("index_add")
    scatter_, scatter_add_ = _in_place("scatter"), _in_place("scatter_add")

    # ---- Comparisons and bits ----

    def _compare(self, test: np.ufunc, other: object) -> Tensor:
        if not isinstance(other, Tensor | int | float | np.generic | np.ndarray):
            return NotImplemented
        return xtrain.ops.masks.compare(test, self, other)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._compare(np.equal, other)

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return self._compare(np.not_equal, other)

    def __lt__(self, other: Tensor | Float) -> Tensor:
        return self._compare(np.less, other)

    def __le__(self, other: Tensor | Float) -> Tensor:
        return self._compare(np.less_equal, other)

    def __gt__(self, other: Tensor | Float) -> Tensor:
        return self._compare(np.greater, other)

    def __ge__(self, other: Tensor | Float) -> Tensor:
        return self._compare(np.greater_equal, other)

    def __invert__(self) -> Tensor:
        return xtrain.ops.masks.bitwise_not(self)

    def __and__(self, other: Tensor | int) -> Tensor:
        return xtrain.ops.masks.bitwise_and(self, other)

    def __or__(self, other: Tensor | int) -> Tensor:
        return xtrain.ops.masks.bitwise_or(self, other)

    def __xor__(self, other: Tensor | int) -> Tensor:
        return xtrain.ops.masks.bitwise_xor(self, other)

    def __lshift__(self, other: Tensor | int) -> Tensor:
        return xtrain.ops.masks.bitwise_left_shift(self, other)

    def __rlshift__(self, other: int) -> Tensor:
        return xtrain.ops.masks.bitwise_left_shift(other, self)

    def __rshift__(self, other: Tensor | int) -> Tensor:
        return xtrain.ops.masks.bitwise_right_shift(self, other)

    def __rrshift__(self, other: int) -> Tensor:
        return xtrain.ops.masks.bitwise_right_shift(other, self)

    __rand__ = __and__
    __ror__ = __or__
    __rxor__ = __xor__

    # ---- Shapes and types, under PyTorch's names ----

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return xtrain.ops.reshape(self, as_shape(shape))

    view = reshape

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        return xtrain.ops.permute(self, as_shape(dims))

    @property
    def T(self) -> Tensor:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def contiguous(self) -> Tensor:
        return xtrain.ops.shapes.contiguous(self)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        return xtrain.ops.split(self, split_size, dim)

    def type(self, dtype: DTypeLike) -> Tensor:
        return self.to(dtype)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other.dtype)

    def float(self) -> Tensor:
        return self.to(float32)

    def double(self) -> Tensor:
        return self.to(float64)

    def half(self) -> Tensor:
        return self.to(float16)

    def bfloat16(self) -> Tensor:
        return self.to(bfloat16)

    def long(self) -> Tensor:
        return self.to(int64)

    def bool(self) -> Tensor:
        return self if self.dtype == bool_ else self != 0

    def is_floating_point(self) -> Bool:
        return self.dtype.kind not in "ib"

    def requires_grad_(self, requires_grad: Bool = True) -> Tensor:
        if self.origin is not None and not requires_grad:
            raise RuntimeError("this tensor was computed from others; use `detach()`")
        checked_type(self.dtype, requires_grad)
        self.requires_grad = requires_grad
        return self

    @property
    def device(self) -> Device:
        return Device(backend.current().device)

    def cpu(self) -> Tensor:
        return self  # `numpy`, `tolist` and `item` read it wherever it is

    def where(self, condition: Tensor, other: Tensor | Float) -> Tensor:
        return xtrain.ops.where(condition, self, other)

    # ---- `x.name(...)` is `ops.name(x, ...)` ----

    abs = _op("abs")
    add = _op("add")
    addcdiv = _op("addcdiv")
    addcmul = _op("addcmul")
    addmm = _op("addmm")
    all = _op("all")
    amax = _op("amax")
    amin = _op("amin")
    any = _op("any")
    argmax = _op("argmax")
    argmin = _op("argmin")
    argsort = _op("argsort")
    baddbmm = _op("baddbmm")
    bincount = _op("bincount")
    bmm = _op("bmm")
    ceil = _op("ceil")
    chunk = _op("chunk")
    clamp = _op("clamp")
    clamp_max = _op("clamp_max")
    clamp_min = _op("clamp_min")
    clip = _op("clip")
    clone = _op("clone")
    cos = _op("cos")
    cumsum = _op("cumsum")
    diag = _op("diag")
    diagonal = _op("diagonal")
    div = _op("div")
    divide = _op("divide")
    dot = _op("dot")
    eq = _op("eq")
    erf = _op("erf")
    exp = _op("exp")
    expand = _op("expand")
    expand_as = _op("expand_as")
    expm1 = _op("expm1")
    flatten = _op("flatten")
    flip = _op("flip")
    floor = _op("floor")
    floor_divide = _op("floor_divide")
    gather = _op("gather")
    ge = _op("ge")
    gelu = _op("gelu")
    gt = _op("gt")
    index_add = _op("index_add")
    index_put = _op("index_put")
    index_select = _op("index_select")
    isfinite = _op("isfinite")
    isinf = _op("isinf")
    isnan = _op("isnan")
    le = _op("le")
    lerp = _op("lerp")
    log = _op("log")
    log1p = _op("log1p")
    log2 = _op("log2")
    log_softmax = _op("log_softmax")
    logical_and = _op("logical_and")
    logical_not = _op("logical_not")
    logical_or = _op("logical_or")
    logsumexp = _op("logsumexp")
    lt = _op("lt")
    masked_fill = _op("masked_fill")
    matmul = _op("matmul")
    max = _op("max")
    maximum = _op("maximum")
    mean = _op("mean")
    min = _op("min")
    minimum = _op("minimum")
    mm = _op("mm")
    movedim = _op("movedim")
    mul = _op("mul")
    multiply = _op("multiply")
    nan_to_num = _op("nan_to_num")
    narrow = _op("narrow")
    ne = _op("ne")
    neg = _op("neg")
    new_empty = _op("new_empty")
    new_full = _op("new_full")
    new_ones = _op("new_ones")
    new_tensor = _op("new_tensor")
    new_zeros = _op("new_zeros")
    nonzero = _op("nonzero")
    norm = _op("norm")
    normal_ = _op("normal_")
    pow = _op("pow")
    reciprocal = _op("reciprocal")
    relu = _op("relu")
    remainder = _op("remainder")
    repeat = _op("repeat")
    repeat_interleave = _op("repeat_interleave")
    reshape_as = _op("reshape_as")
    roll = _op("roll")
    round = _op("round")
    rsqrt = _op("rsqrt")
    scatter = _op("scatter")
    scatter_add = _op("scatter_add")
    sigmoid = _op("sigmoid")
    sign = _op("sign")
    silu = _op("silu")
    sin = _op("sin")
    softmax = _op("softmax")
    softplus = _op("softplus")
    sort = _op("sort")
    sqrt = _op("sqrt")
    square = _op("square")
    squeeze = _op("squeeze")
    std = _op("std")
    sub = _op("sub")
    subtract = _op("subtract")
    sum = _op("sum")
    t = _op("t")
    tanh = _op("tanh")
    topk = _op("topk")
    transpose = _op("transpose")
    tril = _op("tril")
    triu = _op("triu")
    trunc = _op("trunc")
    unbind = _op("unbind")
    unflatten = _op("unflatten")
    uniform_ = _op("uniform_")
    unsqueeze = _op("unsqueeze")
    var = _op("var")
    view_as = _op("view_as")

    def int(self) -> Tensor:  # last, since it hides the type `int` from any annotation after it
        return self.to(int32)


def tensor(
    values: ArrayLike,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    *,
    device: str | None = None,
) -> Tensor:
    """Copy host values to the current device: by default as float32, int64 or bool."""
    check_device(device)
    values = np.asarray(values)
    if dtype is None:
        dtype = _default_type(values, requires_grad)
    dtype = checked_type(dtype, requires_grad)
    if is_integer(dtype) and not np.can_cast(values.dtype, dtype) and values.size:
        least, most = np.array([values.min(), values.max()]).tolist()
        if not np.iinfo(dtype).min <= least <= most <= np.iinfo(dtype).max:
            raise ValueError(f"{dtype} cannot hold values from {least} to {most}")
    return Tensor(backend.array(values.astype(dtype, copy=False)), requires_grad)


def _default_type(values: np.ndarray, requires_grad: bool) -> np.dtype:
    beyond_64_bits = values.dtype == object and all(isinstance(x, int) for x in values.flat)
    if (values.dtype.kind in "iub" or beyond_64_bits) and not requires_grad:
        return values.dtype if values.dtype in (int32, bool_) else int64
    return bfloat16 if values.dtype == bfloat16 else float32


def checked_type(dtype: DTypeLike, requires_grad: bool) -> np.dtype:
    dtype = np.dtype(dtype)
    is_float = dtype in (float32, float64) or dtype in HALVES
    if is_float or (dtype in (int32, int64, bool_) and not requires_grad):
        return dtype
    raise TypeError(f"a tensor holds floats, or with no gradient int32, int64 or bool; not {dtype}")


class Device(str):
    """As in PyTorch, "cpu" or "cuda". `xtrain.use` chooses it, for all tensors at once."""

    @property
    def type(self) -> str:
        return self.partition(":")[0]


def check_device(device: str | None) -> None:
    """Naming the CPU is harmless. A GPU that is named but not in use would be missed in silence."""
    if device is not None and Device(device).type not in ("cpu", backend.current().device):
        raise ValueError(
            f'tensors are on "{backend.current().device}", not on "{device}"; '
            "`xtrain.use(device=...)` chooses the device for all of them"
        )


def requested_type(*targets: Any) -> np.dtype | None:
    """Among the arguments of PyTorch's `to`, which are types, devices and tensors to be matched."""
    dtype = None
    for target in targets:
        if isinstance(target, str) and target.startswith(("cpu", "cuda", "meta", "mps")):
            check_device(target)
        elif target is not None:
            dtype = target.dtype if isinstance(target, Tensor) else np.dtype(target)
    return dtype


def as_shape(sizes: Sequence[Any]) -> Shape:
    """The arguments of either `f(2, 3)` or `f((2, 3))`."""
    if len(sizes) == 1 and np.ndim(sizes[0]) == 1:
        return tuple(sizes[0])
    return tuple(sizes)
