"""Write docs/config.md and docs/reference.md from the code: `python -m docs.tools.reference`."""

import dataclasses
import importlib
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path

from xtrain import Tensor, nn, ops, vocabulary
from xtrain.config import Config, config_to_dict
from xtrain.config.parsing import describe, types_of
from xtrain.vocabulary import layers

DOCS = Path(__file__).parents[1]
GENERATED = "<!-- `make reference` generates this page. Edit {}, and not this file. -->"

# The public names of each module, in the order in which they are shown. "*" is its `__all__`.
PUBLIC = {
    "xtrain": "use tensor no_grad manual_seed recompute gradcheck Op Op.forward Op.backward "
    "Op.apply Op.destination XtrainError",
    "xtrain.train": "train",
    "xtrain.trainer": "Trainer Trainer.step Trainer.metrics Trainer.evaluate Trainer.micro_batches",
    "xtrain.step": "train_step",
    "xtrain.config": "load_config apply_overrides config_from_dict config_to_dict config_to_toml",
    "xtrain.data": "prepare from_arrays read_text windows chat_prompt Corpus Corpus.passes "
    "Corpus.packed Corpus.describe Corpus.describe_rows Split Split.batch Split.windows Tokenizer "
    "Tokenizer.from_bytes Tokenizer.from_characters Tokenizer.train_bpe Tokenizer.from_file "
    "Tokenizer.from_json Tokenizer.to_json Tokenizer.encode Tokenizer.encode_prompt "
    "Tokenizer.decode Tokenizer.stream Tokenizer.count_bytes",
    "xtrain.models": "build_model GPT2 Llama Speedrun Transformer Transformer.forward KVCache "
    "KVCache.extend KVCache.begin_pass",
    "xtrain.optim": "AdamW Muon SGD Optimizer Optimizer.init_state Optimizer.rule Optimizer.step "
    "Optimizer.zero_grad Optimizer.set_clock Optimizer.state_dict Optimizer.load_state_dict "
    "learning_rate set_groups",
    "xtrain.pretrained": "*",
    "xtrain.generate": "generate generate_ids Options generate_batch Completion KeptCache",
    "xtrain.chat": "Chat Chat.reply Chat.open_calls",
    "xtrain.evaluate": "*",
    "xtrain.export": "*",
    "xtrain.backend": "empty full elementwise reduce matmul launch",
    "xtrain.blas": "* MatmulPlan.like MatmulPlan.execute",
}


def config_page() -> Iterator[str]:
    yield GENERATED.format("the comments in xtrain/config/keys.py")
    yield "# Config keys"
    yield (
        "Write a key under its `[section]` in a TOML file, or as `section.key=value` on the "
        "command line. [Get started](getting-started.md#configure-a-run) has an example. In "
        "Python each section is a class of `xtrain.config`, such as `ModelConfig`, and `Config` "
        "holds them all."
    )
    for name, defaults in config_to_dict(Config()).items():
        section = types_of(Config)[name]
        comments = field_comments(section)
        rows = ["| Key and default | Meaning |", "|---|---|"]
        for key, default in defaults.items():
            if not comments[key]:
                raise SystemExit(f"{name}.{key} needs a comment above it in xtrain/config/keys.py")
            meaning, accepts = with_links(comments[key]), accepted(types_of(section)[key])
            setting = f"{name}.{key} = {json.dumps(default)}"
            rows.append(f"| `{setting}` | {meaning}<br>Accepts {accepts}. |")
        yield from (f"## [{name}]", inspect.getdoc(section), "\n".join(rows))


def accepted(kind: object) -> str:
    """The words of the error message for a bad value, without what only an error needs to say."""
    words = re.sub(r"^a path .*", "a path", describe(kind))
    words = words.replace(" and at most 1e+30", "")
    words = re.sub(r", at least (\S+) and at most ", r" from \1 to ", words)
    return re.sub(r" or (?=.* or )", ", ", words)


def field_comments(owner: type) -> dict[str, str]:
    """Each field that a class declares, with the comment above it or beside it."""
    field = r"((?:^    # .*\n)*)^    (\w+): .*?(?:  # (.*))?$"
    found = re.findall(field, inspect.getsource(owner), re.MULTILINE)
    return {name: " ".join(re.findall("# (.*)", above)) or beside for above, name, beside in found}


def with_links(text: str) -> str:
    """`docs/runs.md#memory` becomes a link, under the title of its page."""

    def link(match: re.Match[str]) -> str:
        title = re.search("^# (.*)", (DOCS / match[1]).read_text("utf-8"), re.MULTILINE)[1]
        return f"[{title}]({match[1]}{match[2] or ''})"

    return re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", link, text)


def api_page() -> Iterator[str]:
    yield GENERATED.format("the docstrings, or the list in docs/tools/reference.py")
    yield "# API reference"
    yield (
        "These names are public, and any others may change between releases. Bad input raises "
        "`xtrain.XtrainError`. [Tensors, ops and modules](api.md) and "
        "[Change the training](change-the-training.md) have examples."
    )
    for module_name, names in PUBLIC.items():
        module = importlib.import_module(module_name)
        yield f"## {module_name}"
        for name in names.replace("*", " ".join(getattr(module, "__all__", []))).split():
            owner, _, member = name.partition(".")
            thing = getattr(module, owner)
            yield from entry(name, getattr(thing, member) if member else thing)

    yield "## xtrain.nn"
    yield "A layer without a description has PyTorch's meaning."
    yield bullets(nn, {*nn.__all__, *layers.__all__} - {"init"})
    yield f"A module has {listed(vars(nn.Module))}."
    yield f"`nn.init` has {listed(x for x in vars(nn.init) if x.endswith('_'))}."

    yield "## xtrain.ops"
    yield (
        "These are also in `xtrain` and `nn.functional`. An op without a description has "
        "PyTorch's meaning."
    )
    functions = {x for x in ops.__all__ + vocabulary.__all__ if inspect.isfunction(getattr(ops, x))}
    yield bullets(ops, functions)
    yield f"`linalg` has {listed(['norm', 'vector_norm'])}."
    methods = set(vars(Tensor)) - functions - {"after_write", "edge", "kinship", "update_"}
    yield f"Most ops are also methods of a `Tensor`, which has these as well: {listed(methods)}."


def entry(name: str, thing: object) -> Iterator[str]:
    yield f"### `{name}`"
    if isinstance(thing, type) and dataclasses.is_dataclass(thing):
        yield with_links(docstring(thing))
        yield "\n".join(field_lines(thing))
        return
    if signature(thing):
        yield f"```text\n{name}{signature(thing)}\n```"
    yield with_links(docstring(thing))


def field_lines(owner: type) -> Iterator[str]:
    for base in filter(dataclasses.is_dataclass, reversed(owner.__mro__)):
        for name, comment in field_comments(base).items():
            yield f"- `{name}`: {comment}" if comment else f"- `{name}`"


def bullets(module: object, names: set[str]) -> str:
    lines = []
    for name in sorted(names):
        thing = getattr(module, name)
        words = with_links(" ".join(docstring(thing).split()))
        lines.append(f"- `{name}{signature(thing)}`" + (f": {words}" if words else ""))
    return "\n".join(lines)


def listed(names: object) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names) if not name.startswith("_"))


def docstring(thing: object) -> str:
    """Only what was written for this very thing: nothing inherited, and nothing from Python."""
    text = inspect.cleandoc(thing.__doc__ or "")
    if text.startswith(("Return self", "Built-in", f"{getattr(thing, '__name__', None)}(")):
        return ""
    return text.replace("*", r"\*") if "`" not in text and "    " not in text else text


def signature(thing: object) -> str:
    """Without annotations, which are long and are printed differently by each Python."""
    if isinstance(thing, type):
        thing = thing.__init__
    if not inspect.isfunction(thing) and not inspect.ismethod(thing):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(thing).parameters.values()
        if parameter.name != "self"
    ]
    text = str(inspect.Signature(parameters))
    text = re.sub(r"dtype\('?(\w+)'?\)", r"\1", text)
    return re.sub(r"<(?:function|class) '?(?:[\w.]+\.)?(\w+)[^>]*>", r"\1", text)


def pages() -> dict[Path, str]:
    blocks = {"config.md": config_page(), "reference.md": api_page()}
    return {DOCS / name: "\n\n".join(filter(None, x)) + "\n" for name, x in blocks.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
