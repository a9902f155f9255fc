"""Attention that is not plainly causal: windows, documents, masks, biases and a cache's positions.

Each of them comes down to a bias on the scores, which is -inf where a query does not see a key.
That is the definition. Our kernels take the regular ones as numbers, and skip hidden tiles.
"""

import math
import numbers
from typing import Any

import xtrain
from xtrain import backend
from xtrain.autograd import fusable
from xtrain.backend.choices import without_flash
from xtrain.backend.types import Attending, Mask, Shape, accumulator, int32
from xtrain.ops.arithmetic import where
from xtrain.ops.attention_forms import hiding, unpack
from xtrain.ops.matmuls import product_type
from xtrain.tensor import Tensor


def attend_packed(qkv: Tensor, heads: int, p: float = 0.0, **options: Any) -> Tensor:
    return xtrain.ops.attention(*unpack(qkv, heads), p, **options)


@fusable
def attend(
    kind: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_mask: Mask | None,
    *,
    scale: float | None = None,  # multiplies the scores; by default 1 / √size
    causal: bool = True,
    window: int | None = 0,  # unless 0, a query sees only keys less than this far away
    documents: Tensor | None = None,  # ids (B, T): a query sees only keys with its own
    mask: Tensor | None = None,  # broadcast to (B, heads, T, S): it sees only where this is not 0
    bias: Tensor | None = None,  # likewise; added to the scaled scores
    positions: Tensor | None = None,  # (T,) or (B, T): of the queries among the keys
) -> Tensor:
    from xtrain.ops.attention import attend_by

    (batch, length, heads, size), keys = q.shape, k.shape[1]
    scale, window = max(size, 1) ** -0.5 if scale is None else scale, window or 0
    _check_numbers(scale, window)
    _check_shapes((batch, heads, length, keys), documents, mask, bias, positions)
    if length != keys and positions is None and (causal or window):
        raise ValueError(f"{length} queries and {keys} keys need `positions`, or causal=False")
    if 0 in q.shape or not keys:
        return (q * 0 + (k.sum() + v.sum()) * 0).to(product_type(q, k, v))

    ids = None if documents is None else documents.to(int32).array
    options = Attending(float(scale), bool(causal), int(window), ids)
    regular = mask is None and bias is None and positions is None and length == keys
    if regular and scale > 0 and _takes(kind, options):
        return attend_by(kind, q, k, v, options, None, dropout_mask)
    if regular:
        return attend_within(kind, q, k, v, options, dropout_mask)
    kind = without_flash(backend.current()) if kind == "flash" else kind
    places = backend.arange(length) if positions is None else positions.array
    total = Tensor(hiding(options, places, keys))
    if mask is None and bias is None:
        return attend_by(kind, q, k, v, options, total, dropout_mask)

    total = total if bias is None else total + bias.to(accumulator(bias.dtype))
    total = total if mask is None else where(mask, total, -math.inf)
    # A query that sees no key gives zeros, as in PyTorch. Its softmax would be 0 / 0.
    total = total.reshape(*[1] * (4 - total.ndim), *total.shape)
    sees = total.detach().amax(-1, keepdim=True) != -math.inf  # (B, heads, T, 1)
    y = attend_by(kind, q, k, v, options, where(sees, total, 0), dropout_mask)
    return where(sees.transpose(1, 2), y, 0).to(y.dtype)


@fusable
def attend_within(
    kind: str, q: Tensor, k: Tensor, v: Tensor, options: Attending, mask: Mask | None
) -> Tensor:
    """Where `options` alone say which keys a query sees."""
    from xtrain.ops.attention import attend_by

    bias = Tensor(hiding(options, backend.arange(q.shape[1]), k.shape[1]))
    return attend_by(kind, q, k, v, options, bias, mask)


def _takes(kind: str, options: Attending) -> bool:
    """Whether this form of attention needs no bias. cuDNN, if asked for by name, may refuse."""
    if kind in ("flash", "recomputed") or backend.current().attention == "cudnn":
        return True
    return not options.window and options.documents is None and (options.causal or kind == "cudnn")


def _check_numbers(scale: Any, window: Any) -> None:
    if not isinstance(scale, numbers.Real) or not math.isfinite(scale):
        raise ValueError(f"attention's scale is a number, not {scale!r}. Multiply q by a tensor")
    if not isinstance(window, numbers.Integral) or window < 0:
        raise ValueError(f"a window is a number of positions, or 0 for none, not {window!r}")


def _check_shapes(scores: Shape, documents: Any, mask: Any, bias: Any, positions: Any) -> None:
    batch, _, length, keys = scores
    given = {"documents": documents, "mask": mask, "bias": bias, "positions": positions}
    for name, x in given.items():
        if x is not None and not isinstance(x, Tensor):
            raise TypeError(f"attention takes a tensor as `{name}`, not a {type(x).__name__}")
    for name, x in ("mask", mask), ("bias", bias):
        sizes = zip(x.shape[::-1], scores[::-1], strict=False) if x is not None else ()
        if x is not None and (x.ndim > 4 or any(n not in (1, m) for n, m in sizes)):
            raise ValueError(f"attention's {name} has shape {x.shape}, and its scores {scores}")
    if documents is not None and not documents.shape == (batch, length) == (batch, keys):
        raise ValueError(f"document ids {documents.shape} do not fit the scores {scores}")
    if positions is not None and positions.shape not in [(length,), (batch, length)]:
        raise ValueError(
            f"positions have shape {positions.shape}, not {(length,)} or {batch, length}"
        )
