"""Which parameters are hidden matrices: those that map one hidden vector to another.

Muon suits only those. A table is read a row at a time, and each row of the head or of a router
scores one choice, so their rows are independent and are better left to AdamW. They are recognised
by the model's structure, and never by their names. What a bare `Parameter` is for shows only in
use, so a trainer also watches one forward pass.
"""

from collections.abc import Iterator
from typing import NamedTuple

from xtrain import nn
from xtrain.backend.types import round_up
from xtrain.tensor import Tensor


class Uses(NamedTuple):
    """What a forward pass did with the parameters."""

    looked_up: set[Tensor]  # ids picked their rows
    multiplied: set[Tensor]  # by a matmul whose result is not as wide as the logits
    head: set[Tensor]  # by the last matmul whose result is


def hidden_matrices(model: nn.Module, uses: Uses | None = None) -> set[str]:
    tables, layers, in_blocks = _structure(model)
    bare_outside_blocks = bare_matrices(model) - in_blocks
    if uses:
        tables |= uses.looked_up | (bare_outside_blocks - uses.multiplied)
    elif tables or layers or in_blocks:
        # With no pass to go by, a bare matrix outside the blocks is taken for an embedding table.
        tables |= bare_outside_blocks

    not_hidden = (tables | uses.head) if uses else set(tables)
    for layer in _heads(layers, tables, in_blocks):
        not_hidden.update(layer.parameters())  # with its LoRA adapter
    for module in model.modules():
        not_hidden.update(_routers(module))
    hidden = set(_matrices(model)) - not_hidden
    return {name for name, p in model.named_parameters() if p in hidden}


def input_embeddings(model: nn.Module) -> list[str]:
    """The tables that may be only looked up. In a model with no head of its own, one is the head.

    A bare matrix outside the blocks counts too, since it is usually a table of positions. If the
    tokens' table alone grew quickly, it would drown the positions that are added to it.
    """
    tables, layers, in_blocks = _structure(model)
    heads = {p for layer in _heads(layers, tables, in_blocks) for p in layer.parameters()}
    tables |= bare_matrices(model) - in_blocks
    return [name for name, p in model.named_parameters() if heads and p in tables - heads]


def bare_matrices(model: nn.Module) -> set[Tensor]:
    """Those that belong to no `Linear` or `Embedding`."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Embedding)]
    return set(_matrices(model)) - {p for layer in layers for p in layer.parameters()}


def _structure(model: nn.Module) -> tuple[set[Tensor], list[nn.Linear], set[Tensor]]:
    """The embeddings' tables, the linear layers, and the parameters that are inside blocks."""
    modules = model.modules()
    embeddings = [m for m in modules if isinstance(m, nn.Embedding)]
    tables: set[Tensor] = {p for embedding in embeddings for p in _matrices(embedding)}
    layers = [m for m in modules if isinstance(m, nn.Linear) and "weight" in vars(m)]
    in_blocks: set[Tensor] = {p for block in _blocks(model, tables) for p in block.parameters()}
    return tables, layers, in_blocks


def _matrices(module: nn.Module) -> list[Tensor]:
    """A matrix of one row or column is really a vector."""
    return [p for p in module.parameters() if p.ndim > 1 and min(p.shape[-2:]) > 1]


def _shape(layer: nn.Module) -> tuple[int, ...]:
    return vars(layer)["weight"].shape  # under LoRA, `layer.weight` would be computed


def _blocks(model: nn.Module, tables: set[Tensor]) -> Iterator[nn.Module]:
    """Modules in a numbered place, such as a list, that have several matrices."""
    for name, module in model.named(nn.Module):
        is_numbered = name.rpartition(".")[2].isdigit()
        has_several = is_numbered and len(set(_matrices(module)) - tables) > 1
        if has_several and not isinstance(module, nn.Linear):  # which may have a LoRA adapter
            yield module


def _heads(
    layers: list[nn.Linear], tables: set[Tensor], in_blocks: set[Tensor]
) -> Iterator[nn.Linear]:
    """A head is outside the blocks, and has an output for each row of a table, give or take the
    padding. Or it is the last layer, and nothing could read its outputs, as in a classifier."""
    table_lengths = {table.shape[0] for table in tables}
    padded = {round_up(count, 64) for count in table_lengths}
    input_widths = {table.shape[-1] for table in tables} | {_shape(layer)[1] for layer in layers}
    outside = [layer for layer in layers if vars(layer)["weight"] not in in_blocks]
    for layer in outside if tables else []:
        outputs = _shape(layer)[0]
        if layer is outside[-1]:
            is_head = outputs in table_lengths or outputs not in input_widths
        else:
            is_head = round_up(outputs, 64) in padded and outputs not in input_widths
        if is_head:
            yield layer


def _routers(module: nn.Module) -> Iterator[Tensor]:
    """A router has a row for each of the experts beside it: a stack of matrices, or a list of
    modules with equal shapes."""
    children = list(vars(module).values())
    counts = set()
    for child in children:
        if isinstance(child, nn.Parameter) and child.ndim == 3 and min(child.shape) > 1:
            counts.add(child.shape[0])
        elif isinstance(child, nn.Module | list | tuple):
            counts.add(_count_of_experts(child))
    for child in children:
        if isinstance(child, nn.Parameter) and child.ndim == 2 and min(child.shape) in counts:
            yield child
        elif isinstance(child, nn.Linear) and "weight" in vars(child):
            outputs, inputs = _shape(child)
            if outputs in counts and outputs < inputs:
                yield from child.parameters()


def _count_of_experts(holder: nn.Module | list | tuple) -> int:
    """How many equal modules it holds, or how deep its own stacks of matrices are. Otherwise 0."""
    items = vars(holder).values() if isinstance(holder, nn.Module) else holder
    stacks = [x for x in items if isinstance(x, nn.Parameter) and x.ndim == 3]
    if stacks and min(stacks[0].shape) > 1:
        return stacks[0].shape[0]
    shapes = [[p.shape for p in _matrices(x)] for x in items if isinstance(x, nn.Module)]
    are_equal = len(shapes) > 1 and shapes[0] and all(x == shapes[0] for x in shapes)
    return len(shapes) if are_equal else 0
