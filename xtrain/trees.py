"""Values nested in lists, tuples and dicts, which JAX and PyTorch call pytrees."""

from collections.abc import Callable, Iterable
from typing import Any

CONTAINERS = (list, tuple, dict)


def children(container: list | tuple | dict) -> Iterable[tuple[Any, Any]]:
    """Each item with its key or index."""
    # `dict.items` bypasses a subclass's own method: a model's options note which keys were read.
    return dict.items(container) if isinstance(container, dict) else enumerate(container)


def leaves(tree: object) -> list[Any]:
    """Everything in the tree that is not itself a container."""
    if not isinstance(tree, CONTAINERS):
        return [tree]
    found = []
    for _, child in children(tree):
        if isinstance(child, CONTAINERS):
            found += leaves(child)
        else:
            found.append(child)
    return found


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """New containers of the same structure, with `function(leaf)` in the place of each leaf."""
    if type(tree) is dict:
        return {key: map_leaves(function, child) for key, child in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(function, child) for child in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):  # a named tuple
        return tree._make(map_leaves(function, child) for child in tree)
    return function(tree)
