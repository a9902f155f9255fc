"""Attention on cuDNN, which is to our flash kernel what cuBLAS is to the tiled GEMM.

cuDNN builds a plan from a description of the tensors, and then runs it on bare addresses. It reads
q, k and v where they lie. With dropout it draws its own masks, from our key.
"""

import functools
from typing import Any

import cudnn

from xtrain import backend
from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import empty, packed
from xtrain.backend.cuda.flash import DEFAULTS, readable, scale_of, writable
from xtrain.backend.types import Array, Attending, Mask, float32, int32
from xtrain.blas import View
from xtrain.errors import XtrainError

_TYPES = {
    "bfloat16": cudnn.data_type.BFLOAT16,
    "float16": cudnn.data_type.HALF,
    "float32": cudnn.data_type.FLOAT,
    "int64": cudnn.data_type.INT64,
}
_plans: dict[Any, Any] = {}


@functools.cache
def _handle() -> Any:
    stream, handle = driver.stream(), cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=stream)
    return handle


def _by_head(**arrays: Array) -> dict[str, Array]:
    """Views as cuDNN orders the axes: (B, heads, T, size)."""
    return {name: x.swapaxes(1, 2) for name, x in arrays.items()}


def _randomness(mask: Mask | None) -> dict[str, Any]:
    """cuDNN's 64-bit seed and offset, put together on the device so that replays renew them."""
    if mask is None:
        return {}
    words = backend.full((8,), 0, int32)
    backend.elementwise(lambda: (mask.site, mask.first_row % 2**24), out=(words[1:2], words[5:6]))
    key, first = (View(x.ptr, (1,), (1,), float32) for x in (mask.key, words))
    backend.elementwise(lambda bits: bits, key, out=first)
    seed, offset = (View(words[at:].ptr, (1,) * 4, (1,) * 4, "int64") for at in (0, 4))
    seed._owner = words
    return {"seed": seed, "offset": offset}


def _build(
    inputs: dict[str, Any], outputs: dict[str, Any], rate: float, scale: float, causal: bool
) -> Any:
    wide = _TYPES["float32"]
    graph = cudnn.pygraph(
        io_data_type=_TYPES[inputs["q"].dtype.name],
        intermediate_data_type=wide,
        compute_data_type=wide,
        handle=_handle(),
    )
    tensors = {
        name: graph.tensor(list(x.shape), list(x.strides), _TYPES[x.dtype.name], name=name, uid=uid)
        for uid, (name, x) in enumerate(inputs.items(), 1)
    }
    options: dict[str, Any] = {"attn_scale": scale, "use_causal_mask": causal}
    if rate:
        options["dropout"] = rate, tensors.pop("seed"), tensors.pop("offset")
    if "dO" in inputs:
        results = graph.sdpa_backward(**tensors, **options, use_deterministic_algorithm=True)
    else:
        results = graph.sdpa(**tensors, **options, generate_stats=True)
    for uid, (result, x) in enumerate(zip(results, outputs.values(), strict=True), len(inputs) + 1):
        result.set_output(True).set_dim(list(x.shape)).set_stride(list(x.strides)).set_uid(uid)
        result.set_data_type(_TYPES[x.dtype.name])
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    return graph


def _execute(
    inputs: dict[str, Any], outputs: dict[str, Any], mask: Mask | None, options: Attending
) -> None:
    rate, shape = mask.threshold / 2**32 if mask else 0.0, inputs["q"].shape
    arrays = [*inputs.values(), *outputs.values()]
    fixed = rate, scale_of(options, shape[3]), bool(options.causal)
    key = tuple((x.shape, x.strides, x.dtype) for x in arrays), fixed
    if key not in _plans:
        try:
            _plans[key] = _build(inputs, outputs, *fixed)
        except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
            raise XtrainError(
                f'compute.attention = "cudnn" cannot run shape {shape}: {error}'
            ) from None
    workspace = empty((_plans[key].get_workspace_size() // 4 + 1,), float32)
    addresses = {uid: x.ptr for uid, x in enumerate(arrays, 1)}
    _plans[key].execute(addresses, workspace.ptr, handle=_handle())


def forward(
    q: Array, k: Array, v: Array, mask: Mask | None, options: Attending = DEFAULTS
) -> tuple[Array, Any]:
    if options.window or options.documents is not None:
        raise XtrainError('compute.attention = "cudnn" takes no window and no document ids')
    batch, length, heads, _ = q.shape
    out, stats = empty(q.shape, q.dtype), empty((batch, heads, length, 1), float32)
    inputs = _by_head(q=readable(q), k=readable(k), v=readable(v)) | _randomness(mask)
    results = _by_head(o=out) | {"stats": stats}
    _execute(inputs, results, mask, options)
    return out, (inputs | results, mask, options)


def backward(dout: Array, saved: Any, dq: Array, dk: Array, dv: Array) -> None:
    inputs, mask, options = saved
    with writable(dq) as dq, writable(dk) as dk, writable(dv) as dv:
        _execute(inputs | _by_head(dO=packed(dout)), _by_head(dq=dq, dk=dk, dv=dv), mask, options)
