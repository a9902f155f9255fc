"""Attention on cuDNN, which is to our flash kernel what cuBLAS is to the tiled GEMM.

cuDNN builds a plan from a description of the tensors, and then runs it on bare addresses. It reads
q, k and v where they lie. With dropout it makes its own masks, from our key.
"""

import functools
from typing import TypeAlias

import cudnn

from xtrain.backend.cuda import driver
from xtrain.backend.cuda.arrays import copy_into, empty, fill, packed
from xtrain.backend.cuda.flash import DEFAULTS, readable, scale_of, writable
from xtrain.backend.cuda.formulas import apply_formula
from xtrain.backend.types import Array, AttentionParams, Mask, float32, int32
from xtrain.blas import View
from xtrain.errors import XtrainError

Tensors: TypeAlias = dict[str, View]  # under the names that cuDNN gives them
Saved: TypeAlias = tuple[Tensors, Mask | None, AttentionParams]

_TYPES = {
    "bfloat16": cudnn.data_type.BFLOAT16,
    "float16": cudnn.data_type.HALF,
    "float32": cudnn.data_type.FLOAT,
    "int64": cudnn.data_type.INT64,
}
_plans: dict[tuple, cudnn.pygraph] = {}


@functools.cache
def _handle() -> int:
    stream = driver.stream()
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=stream)
    return handle


def _by_head(**arrays: Array) -> Tensors:
    """Views as cuDNN orders the axes: (B, heads, T, size)."""
    return {name: x.swapaxes(1, 2) for name, x in arrays.items()}


def _randomness(mask: Mask | None) -> Tensors:
    """cuDNN's 64-bit seed and offset, put together on the device so that replays renew them."""
    if mask is None:
        return {}
    # Words 0 and 1 are the seed: the key and the site. Words 4 and 5 are the offset: 0 and the row.
    words = empty((8,), int32)
    fill(words, 0)
    apply_formula(lambda: (mask.site, mask.first_row % 2**24), [], [words[1:2], words[5:6]], None)
    # The key moves as float32 bits, since a formula would round a large integer.
    key, first_word = (View(x.ptr, (1,), (1,), float32) for x in (mask.key, words))
    copy_into(first_word, key)
    seed, offset = (View(words[at:].ptr, (1,) * 4, (1,) * 4, "int64") for at in (0, 4))
    seed.owner = words
    return {"seed": seed, "offset": offset}


def _build(
    inputs: Tensors, outputs: Tensors, dropout: float, scale: float, causal: bool
) -> cudnn.pygraph:
    graph = cudnn.pygraph(
        io_data_type=_TYPES[inputs["q"].dtype.name],
        intermediate_data_type=_TYPES["float32"],
        compute_data_type=_TYPES["float32"],
        handle=_handle(),
    )
    tensors = {
        name: graph.tensor(list(x.shape), list(x.strides), _TYPES[x.dtype.name], name=name, uid=uid)
        for uid, (name, x) in enumerate(inputs.items(), 1)
    }
    options: dict[str, object] = {"attn_scale": scale, "use_causal_mask": causal}
    if dropout:
        options["dropout"] = dropout, tensors.pop("seed"), tensors.pop("offset")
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
    inputs: Tensors, outputs: Tensors, mask: Mask | None, options: AttentionParams
) -> None:
    driver.enter_context()
    shape = inputs["q"].shape
    dropout = mask.threshold / 2**32 if mask else 0.0
    arrays = [*inputs.values(), *outputs.values()]
    fixed = dropout, scale_of(options, shape[3]), bool(options.causal)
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
    q: Array, k: Array, v: Array, mask: Mask | None, options: AttentionParams = DEFAULTS
) -> tuple[Array, Saved]:
    if options.window or options.documents is not None:
        raise XtrainError('compute.attention = "cudnn" takes no window and no document ids')
    batch, length, heads, _ = q.shape
    out = empty((batch, length, heads, v.shape[3]), q.dtype)
    stats = empty((batch, heads, length, 1), float32)
    inputs = _by_head(q=readable(q), k=readable(k), v=readable(v)) | _randomness(mask)
    results = _by_head(o=out) | {"stats": stats}
    _execute(inputs, results, mask, options)
    return out, (inputs | results, mask, options)


def backward(dout: Array, saved: Saved, dq: Array, dk: Array, dv: Array) -> None:
    inputs, mask, options = saved
    with writable(dq) as dq, writable(dk) as dk, writable(dv) as dv:
        _execute(inputs | _by_head(dO=packed(dout)), _by_head(dq=dq, dk=dk, dv=dv), mask, options)
