"""The patterns, each under its twin: the function in `xtrain.ops` that says what is computed.

A call of a twin comes here first. Its pattern may make the op wait (see `pending.py`), may take
over work that its inputs are waiting to do, or may return None, and then the twin runs.
"""

from collections.abc import Callable
from typing import Any

from xtrain.fusion import attention, decode, head, linear, steps, views
from xtrain.models.cache import KVCache
from xtrain.ops import (
    activations,
    arithmetic,
    joins,
    loss,
    matmuls,
    norm,
    reductions,
)
from xtrain.ops import views as plain_views
from xtrain.ops.attention import attend


def _first_of(special: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
    def pattern(*args: Any, **options: Any) -> Any:
        result = special(*args, **options)
        return usual(*args, **options) if result is None else result

    return pattern


PATTERNS: dict[Callable[..., Any], Callable[..., Any]] = {
    # These wait, and a chain of them runs as one formula: one pass forward, and one back. So a norm
    # takes the residual addition and the dropout before it, a gate takes its activation, and a
    # head's norm, rotation and cast are one pass. A chain also sums the gradient of a bias.
    arithmetic.pointwise: steps.pointwise,
    activations.gelu: steps.gelu,
    activations.drop: steps.drop,
    norm.standardize: steps.standardize,
    reductions.sum: steps.row_sum,
    plain_views.cast: steps.cast,
    plain_views.detach: steps.detach,
    # These wait too, so that their consumer can look through them. What is split is not copied,
    # nor is its gradient, and what is joined only to be split again is never joined. Of a product,
    # only the rows that ids pick are worked out.
    plain_views.reshape: views.reshape,
    plain_views.index: views.index,
    plain_views.split: views.split,
    joins.cat: views.cat,
    # A linear layer takes the GELU before it, and the product before that, as cuBLASLt's epilogues.
    # One of a few rows, with no gradient, takes whatever formula comes before it.
    matmuls.linear: _first_of(decode.linear, linear.linear),
    # Attention takes its inputs where they lie, and writes their gradients where those belong.
    # For one new token, it takes the rotations and the writes to the KV cache, and reads only the
    # slots that are filled. A long prompt gets flash attention.
    attend: _first_of(decode.attend, attention.attend),
    KVCache.store: decode.store,
    # The loss takes the head, and whatever pointwise ops follow it, a few thousand rows at a time.
    loss.mean_loss: head.mean_loss,
    # A loss for each token needs all the logits, but is still one pass each way.
    loss.token_losses: head.token_losses,
}
