"""Every setting of a run, with its default and its range. docs/config.md says what each does.

TOML has no null, so "" and 0 stand for "not set".
"""

import contextlib
import re
import tomllib
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from xtrain.config.options import Options
from xtrain.config.parsing import Section, show, types_of
from xtrain.errors import XtrainError

MAX_VOCABULARY = 1 << 20

_Auto = Literal["auto"]
_Size = Annotated[int, Meta(ge=1, le=1 << 20)]
_SizeOrZero = Annotated[int, Meta(ge=0, le=1 << 20)]
_Steps = Annotated[int, Meta(ge=0, le=10**9)]  # the step number fits a kernel's int32
_Share = Annotated[float, Meta(ge=0, lt=1)]
_Amount = Annotated[float, Meta(ge=0, le=1e30)]  # finite in fp32
_Factor = Annotated[float, Meta(ge=1, le=1e30)]
_Epsilon = Annotated[float, Meta(ge=1e-30, le=1)]  # not zero in fp32
# In double quotes TOML reads C:\new\text.txt as holding a newline and a tab.
_PATH = "a path without control characters (in TOML, put backslashes in 'single quotes')"
_Path = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]{0,4096}\Z", description=_PATH)]
_Hash = Annotated[str, Meta(pattern=r"\A([0-9a-fA-F]{64})?\Z", description="64 hex digits")]
_FAMILY = '"gpt2", "llama", "speedrun", file.py:Class or package.module:Class'
_OWN = r"([^\x00-\x1f\x7f-\x9f]{1,4096}\.py|\w{1,200}(\.\w{1,200}){0,20}):\w{1,200}"
_Family = Annotated[
    str, Meta(pattern=rf"\A\s*(?ai:gpt2|llama|speedrun)\s*\Z|\A{_OWN}\Z", description=_FAMILY)
]
_Globs = Annotated[tuple[str, ...], Meta(description="a list of globs")]
GROUP_KEYS = ("optimizer", "lr", "betas", "weight_decay", "momentum", "eps")
_GROUPS = (
    'a list such as [{params = "blocks.0.*", lr = 1e-4}], of tables with params and any of '
    + ", ".join(GROUP_KEYS)
)
_Tables = Annotated[tuple[Any, ...], Meta(description="a list of tables")]
_Table = Annotated[dict[str, Any], Meta(description="a table of TOML values")]
_CORPUS_KEYS = ("path", "val_path", "val_fraction", "encoding", "sha256", "text_field")
_WEIGHTED_PATH = r"\s*(.+?):(-?[\d.]+(?:e-?\d+)?)\s*(?:,|\Z)"
_MIX = (
    "paths with weights, as in books:3,code:1, or tables with a path and any of weight, "
    + ", ".join(_CORPUS_KEYS[1:])
)


class DataConfig(Section, kw_only=True):
    path: _Path = "builtin:python"
    val_path: _Path = ""
    val_fraction: _Share = 0.1
    encoding: str = "utf-8"
    tokenizer: _Path = "bpe"
    vocab_size: Annotated[int, Meta(ge=0, le=MAX_VOCABULARY)] = 2048
    sha256: _Hash = ""
    text_field: str = "text"
    pack: _Auto | bool = "auto"
    mix: _Tables = ()

    def __post_init__(self) -> None:
        self.mix = _checked_mix(self.mix)
        super().__post_init__()
        self._require(self.path, "path", "a file, folder, glob or URL")
        self._require(self.tokenizer, "tokenizer", '"byte", "char", "bpe" or a tokenizer.json')
        if self.tokenizer.lower() in ("byte", "char", "bpe"):
            self.tokenizer = self.tokenizer.lower()
        enough = self.tokenizer != "bpe" or self.vocab_size > 256
        self._require(enough, "vocab_size", "at least 257: every byte, and the end of text")
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            self._require(False, "encoding", 'a text encoding, such as "cp1252" or "utf-16"')

    def corpora(self) -> list["DataConfig"]:
        """Each corpus of `mix` as a section of its own, or else this section alone."""
        shared: dict[str, Any] = msgspec.structs.asdict(self) | {"mix": (), "sha256": ""}
        own_keys: list[Any] = [{key: x[key] for key in _CORPUS_KEYS if key in x} for x in self.mix]
        return [DataConfig(**shared | own) for own in own_keys] or [self]


class MixConfig(Section):
    weight: Annotated[float, Meta(gt=0, le=1e30)] = 1.0


def _checked_mix(given: object) -> tuple[dict[str, Any], ...]:
    """Each value in its key's type. An override is a line of TOML, or `path:weight,path:weight`."""
    entries = _from_toml(given)
    if isinstance(given, str) and re.fullmatch(f"(?>{_WEIGHTED_PATH})*", given):
        pairs = re.findall(_WEIGHTED_PATH, given)
        entries = [{"path": path, "weight": weight} for path, weight in pairs]
    if not isinstance(entries, list | tuple) or not all(map(_is_corpus, entries)):
        raise XtrainError(f"data.mix = {show(given)}: expected {_MIX}")
    checked = []
    for entry in entries:
        keys = {key: entry[key] for key in _CORPUS_KEYS if key in entry}
        try:  # the sections know each key's range
            data = DataConfig(**keys)
            weight = MixConfig(entry.get("weight", 1)).weight
        except XtrainError as error:
            raise XtrainError(f"data.mix: {str(error).partition('.')[2]}") from None
        checked.append({key: getattr(data, key) for key in keys} | {"weight": weight})
    return tuple(checked)


def _from_toml(value: object) -> object:
    """An override gives a list of tables as a line of TOML. Anything else is left as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return tomllib.loads(f"tables = {value or []}")["tables"]
    return value


def _is_corpus(entry: object) -> bool:
    return isinstance(entry, dict) and {"path"} <= entry.keys() <= {"weight", *_CORPUS_KEYS}


class ModelConfig(Section, kw_only=True):
    family: _Family = "gpt2"
    layers: Annotated[int, Meta(ge=1, le=1024)] = 4
    heads: _Size = 4
    kv_heads: _SizeOrZero = 0
    width: _Size = 128
    hidden: _SizeOrZero = 0
    context: _Size = 128
    positions: _SizeOrZero = 0
    dropout: _Share = 0.0
    bias: bool = False
    experts: Annotated[int, Meta(ge=0, le=1024)] = 0
    active_experts: Annotated[int, Meta(ge=1, le=1024)] = 2
    balance: _Amount = 0.01
    vocab_size: Annotated[int, Meta(ge=0, le=MAX_VOCABULARY)] = 0
    tied: bool = True
    rope_base: _Factor = 10000.0
    norm_eps: _Epsilon = 1e-5
    init: _Path = ""
    head_size: _SizeOrZero = 0
    qk_norm: bool = False
    qkv_bias: _Auto | bool = "auto"
    window: _SizeOrZero = 0
    activation: Literal["auto", "gelu", "silu", "relu", "relu2"] = "auto"
    softcap: _Amount = 0.0
    full_layers: Annotated[int, Meta(ge=0, le=1024)] = 0
    rope_factor: _Factor = 1.0
    rope_turns: tuple[_Amount, _Amount] = (1.0, 4.0)
    rope_context: _Size = 8192
    lora: _SizeOrZero = 0
    lora_scale: _Amount = 2.0
    freeze: _Globs = ()
    options: _Table = {}

    def __post_init__(self) -> None:
        read = getattr(self.options, "read", None)  # a model may read them from a changed copy
        super().__post_init__()
        self.options = Options(self.options, read)
        if self.is_stock:  # a class of your own decides what the keys mean to it
            self.family = self.family.strip().lower()
            self._check_stock_keys()

    def _check_stock_keys(self) -> None:
        heads, kv_heads = f"model.heads ({self.heads})", self.kv_heads or self.heads
        divides = self.head_size or self.width % self.heads == 0
        self._require(divides, "width", f"a multiple of {heads}")
        self._require(self.heads % kv_heads == 0, "kv_heads", f"a divisor of {heads}")
        if self.family != "gpt2":
            why = f"{self.family} rotates pairs"
            self._require(self.head_size % 2 == 0, "head_size", f"even: {why}")
            even = self.head_width % 2 == 0
            self._require(even, "width", f"an even multiple of {heads}: {why}")
            self._require(not self.bias, "bias", 'false, unless model.family is "gpt2"')
        else:
            expected = '0, unless model.family is "llama" or "speedrun"'
            self._require(kv_heads == self.heads, "kv_heads", expected)
        if self.family == "speedrun":
            why = 'since model.family is "speedrun"'
            self._require(not self.experts, "experts", f"0, {why}")
            self._require(self.qkv_bias is not True, "qkv_bias", f"false, {why}")
            self._require(self.rope_factor == 1, "rope_factor", f"1, {why}")
        self._require(self.rope_turns[0] < self.rope_turns[1], "rope_turns", "the lower first")
        enough = not self.experts or self.active_experts <= self.experts
        self._require(enough, "active_experts", f"at most model.experts ({self.experts})")

    @property
    def is_stock(self) -> bool:
        return ":" not in self.family

    @property
    def head_width(self) -> int:
        """The size of a head, whether or not `head_size` is set."""
        return self.head_size or self.width // self.heads

    @property
    def longest(self) -> int:
        """The longest sequence that the model accepts, which may exceed what it trains on."""
        return max(self.context, self.positions)


class OptimConfig(Section, kw_only=True):
    name: Literal["adamw", "muon", "sgd"] = "adamw"
    lr: _Amount = 1e-3
    min_lr: _Amount = 1e-4
    warmup: _Steps = 100
    decay_steps: _Steps = 0
    schedule: Literal["cosine", "linear"] = "cosine"
    hold: Annotated[float, Meta(ge=0, le=1)] = 0.0
    betas: tuple[_Share, _Share] = (0.9, 0.99)
    eps: _Epsilon = 1e-8
    weight_decay: _Amount = 0.1
    clip: _Amount = 1.0
    muon_lr: _Amount = 0.02
    momentum: _Share = 0.95
    momentum_warmup: _Steps = 0
    momentum_start: _Share = 0.85
    weight_decay_schedule: Literal["constant", "linear", "lr"] = "constant"
    groups: _Tables = ()

    def __post_init__(self) -> None:
        self.groups = checked_groups(self.groups, "optim.groups")
        super().__post_init__()

    @property
    def final_lr(self) -> float:
        """Where the decay ends. Lowering `lr` alone must not turn the decay into a climb."""
        return min(self.min_lr, self.lr)


def checked_groups(
    groups: object, where: str, is_optimizer: Callable[[object], bool] = lambda x: False
) -> tuple[dict[str, Any], ...]:
    """Parameter groups, each value in its key's type. An override gives them as a line of TOML."""
    given = groups
    groups = _from_toml(groups)
    if not isinstance(groups, list | tuple) or not all(map(_is_group, groups)):
        raise XtrainError(f"{where} = {show(given)}: expected {_GROUPS}")
    checked = []
    for group in groups:
        keys = {key: x for key, x in group.items() if key != "params"}
        if "optimizer" in keys and not is_optimizer(keys["optimizer"]):
            keys["name"] = keys.pop("optimizer")
        own = {"optimizer": keys.pop("optimizer")} if "optimizer" in keys else {}
        try:
            config = OptimConfig(**keys)  # which knows each key's range
        except XtrainError as error:
            problem = str(error).replace("optim.name", "optimizer", 1).removeprefix("optim.")
            raise XtrainError(f"{where}: {problem}") from None
        own |= {"optimizer" if key == "name" else key: getattr(config, key) for key in keys}
        globs = [group["params"]] if isinstance(group["params"], str) else list(group["params"])
        checked.append({"params": globs} | own)
    return tuple(checked)


def _is_group(group: object) -> bool:
    if not isinstance(group, Mapping) or not group.keys() <= {"params", *GROUP_KEYS}:
        return False
    globs = group.get("params")
    return isinstance(globs, str | list | tuple) and all(isinstance(x, str) for x in globs)


class TrainConfig(Section, kw_only=True):
    steps: Annotated[int, Meta(ge=1, le=10**9)] = 1000
    minutes: _Amount = 0.0
    batch: _Size = 16
    accumulate: _Auto | _Size = "auto"
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    log_every: _Steps = 10
    eval_every: _Steps = 250
    save_every: _Steps = 500
    eval_tokens: Annotated[int, Meta(ge=0, le=10**12)] = 1 << 20
    sample_every: _Steps = 0
    sample_tokens: _SizeOrZero = 200
    prompt: str = ""
    task: _Path = ""
    tensorboard: bool = False
    profile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        fits = self.accumulate == "auto" or self.accumulate <= self.batch
        self._require(fits, "accumulate", f"at most train.batch ({self.batch})")


class ComputeConfig(Section, kw_only=True):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"] = "auto"
    gemm: Literal["auto", "cublas", "tiled", "tensor_core"] = "auto"
    attention: Literal["auto", "loop", "batched", "flash", "cudnn"] = "auto"
    fused: _Auto | bool = "auto"
    graph: _Auto | bool = "auto"
    recompute: _Auto | bool = "auto"
    tuning: _Path = ""
    all_reduce: Literal["auto", "mpi", "nccl"] = "auto"
    cpu: Literal["auto", "numpy", "numba"] = "auto"


class RunConfig(Section, kw_only=True):
    dir: _Path = ""


class Config(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    compute: ComputeConfig = field(default_factory=ComputeConfig)
    run: RunConfig = field(default_factory=RunConfig)

    def __post_init__(self) -> None:
        for name, kind in types_of(Config).items():
            if not isinstance(value := getattr(self, name), kind):
                raise XtrainError(f"{name} = {show(value)}: expected a {kind.__name__}")
