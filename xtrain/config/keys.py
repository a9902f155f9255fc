"""Every setting of a run, with its default and its range.

The comment above a key is its entry in docs/config.md, which `make reference` generates.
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
_Keys = Annotated[tuple[str, ...], Meta(description="a list of keys")]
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
    """What to train on, and how it is tokenized."""

    # A file, a folder, a glob, a URL, token shards, or `builtin:python`. See
    # docs/your-own-text.md#sources.
    path: _Path = "builtin:python"
    # The validation data. Its files are left out of `data.path`.
    val_path: _Path = ""
    # The share of the data that is kept for validation, if no files are given for it. 0 turns
    # validation off.
    val_fraction: _Share = 0.1
    # The encoding of the text files, by its name in Python.
    encoding: str = "utf-8"
    # `byte`, `char`, `bpe`, or the path or URL of a tokenizer.json.
    tokenizer: _Path = "bpe"
    # How many tokens `bpe` learns: 257 or more. A small corpus may give fewer.
    vocab_size: Annotated[int, Meta(ge=0, le=MAX_VOCABULARY)] = 2048
    # The hash that the download must have, if `data.path` is a URL.
    sha256: _Hash = ""
    # The field of a record, or the column of a table, that holds the text.
    text_field: str = "text"
    # Whether short examples share a sequence. `auto` packs conversations if the model allows it,
    # and `true` also packs prompts and completions. See docs/fine-tuning.md#packing.
    pack: _Auto | bool = "auto"
    # Several corpora instead of `data.path`, each with a `path` and a `weight`. See
    # docs/your-own-text.md#mixing-corpora.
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
    """The architecture, and which of its weights are trained."""

    # A built-in architecture, or a class of your own. See docs/change-the-model.md.
    family: _Family = "gpt2"
    # The number of transformer blocks.
    layers: Annotated[int, Meta(ge=1, le=1024)] = 4
    # The number of attention heads. Unless `head_size` is set, it must divide `width`.
    heads: _Size = 4
    # The number of key and value heads, for grouped-query attention in `llama` and `speedrun`. It
    # must divide `heads`, and 0 means `heads`.
    kv_heads: _SizeOrZero = 0
    # The size of the residual stream.
    width: _Size = 128
    # The width of the MLP. 0 means the family's usual width.
    hidden: _SizeOrZero = 0
    # The number of tokens in a training sequence.
    context: _Size = 128
    # The longest sequence that the model accepts, if that is more than `context`. `model.init` sets
    # it, so that a model which is fine-tuned on short sequences still accepts long ones.
    positions: _SizeOrZero = 0
    # The dropout probability.
    dropout: _Share = 0.0
    # Whether the layers of `gpt2` have biases.
    bias: bool = False
    # The number of experts in each MLP. 0 means a dense MLP.
    experts: Annotated[int, Meta(ge=0, le=1024)] = 0
    # The number of experts that each token is routed to.
    active_experts: Annotated[int, Meta(ge=1, le=1024)] = 2
    # The weight of the experts' load-balancing loss.
    balance: _Amount = 0.01
    # The number of rows in the embedding. 0 means the tokenizer's vocabulary, rounded up to a
    # multiple of 64.
    vocab_size: Annotated[int, Meta(ge=0, le=MAX_VOCABULARY)] = 0
    # Whether the head shares its weights with the token embedding.
    tied: bool = True
    # The base of the rotary (RoPE) frequencies, in `llama` and `speedrun`.
    rope_base: _Factor = 10000.0
    # The number that each norm adds under its square root.
    norm_eps: _Epsilon = 1e-5
    # A model to start from: a run folder, a Hugging Face folder or a hub name. See
    # docs/fine-tuning.md.
    init: _Path = ""
    # The size of each attention head, which must be even for rotary positions. 0 means `width /
    # heads`.
    head_size: _SizeOrZero = 0
    # Whether each query and key head gets an RMSNorm before it is rotated.
    qk_norm: bool = False
    # Whether the queries, keys and values have a bias. `auto` follows `bias`.
    qkv_bias: _Auto | bool = "auto"
    # The sliding window: how many tokens each token attends to, counting itself. 0 means no window,
    # or half the context in `speedrun`.
    window: _SizeOrZero = 0
    # The MLP's activation. `relu2` is `relu(x) ** 2`. `auto` is `gelu` in `gpt2`, `silu` in `llama`
    # and `relu2` in `speedrun`.
    activation: Literal["auto", "gelu", "silu", "relu", "relu2"] = "auto"
    # A soft cap, which turns the logits into `softcap * tanh(logits / softcap)`. 0 means no cap, or
    # 15 in `speedrun`.
    softcap: _Amount = 0.0
    # How many of the first blocks ignore `window` and see the whole context.
    full_layers: Annotated[int, Meta(ge=0, le=1024)] = 0
    # The factor by which the low rotary frequencies are divided, as in Llama 3's long context. 1
    # means no scaling.
    rope_factor: _Factor = 1.0
    # Which frequencies `rope_factor` divides, as turns within `rope_context`. Those below the first
    # number are scaled fully, those above the second are left alone, and those between are scaled
    # in part.
    rope_turns: tuple[_Amount, _Amount] = (1.0, 4.0)
    # The context that the model had before `rope_factor` extended it.
    rope_context: _Size = 8192
    # The rank of the LoRA adapters, which are then the only weights that are trained. 0 turns LoRA
    # off. See docs/fine-tuning.md#lora-and-frozen-weights.
    lora: Annotated[int, Meta(ge=0, le=8192)] = 0
    # The factor on each adapter's output. PEFT calls it `lora_alpha / r`.
    lora_scale: _Amount = 2.0
    # Globs for the parameters or modules that are not trained, as in
    # `model.freeze=token_embedding,blocks.[0-3]`.
    freeze: _Globs = ()
    # Settings for a class of your own, which reads `model.options.NAME` as
    # `config.options["NAME"]`.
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
    """The optimizer and its schedules."""

    # The optimizer. `muon` trains the hidden matrices with Muon and the rest with AdamW, and
    # `normuon` refines it. See docs/change-the-training.md#muon.
    name: Literal["adamw", "muon", "normuon", "sgd"] = "adamw"
    # The peak learning rate. With Muon, it applies to the parameters that AdamW trains.
    lr: _Amount = 1e-3
    # The learning rate at the end of the decay. If it is above `lr`, there is no decay.
    min_lr: _Amount = 1e-4
    # The number of steps of linear warm-up.
    warmup: _Steps = 100
    # The step at which the decay ends. 0 means the `train.steps` that the run starts with.
    decay_steps: _Steps = 0
    # The shape of the learning rate's decay.
    schedule: Literal["cosine", "linear"] = "cosine"
    # With the `linear` schedule, the share of `decay_steps` that passes before the decay starts.
    hold: Annotated[float, Meta(ge=0, le=1)] = 0.0
    # The decay rates of AdamW's two moving averages.
    betas: tuple[_Share, _Share] = (0.9, 0.99)
    # The number that AdamW adds to its denominator.
    eps: _Epsilon = 1e-8
    # The weight decay of matrices. It is decoupled in AdamW and Muon. SGD adds it to the gradient,
    # and needs a much smaller value.
    weight_decay: _Amount = 0.1
    # The norm to which the gradient is clipped. 0 turns clipping off.
    clip: _Amount = 1.0
    # Muon's peak learning rate.
    muon_lr: _Amount = 0.02
    # With Muon, the peak learning rate of embeddings that are not tied to the head. They then have
    # no weight decay. 0 means that they are trained like AdamW's other parameters.
    embedding_lr: _Amount = 0.0
    # The momentum of Muon or SGD.
    momentum: _Share = 0.95
    # The number of steps over which the momentum rises from `momentum_start`.
    momentum_warmup: _Steps = 0
    # The momentum at the start of that warm-up.
    momentum_start: _Share = 0.85
    # With `linear`, the weight decay falls to 0 at `decay_steps`. With `lr`, it is proportional to
    # the learning rate.
    weight_decay_schedule: Literal["constant", "linear", "lr"] = "constant"
    # Parameters that get settings of their own. See docs/change-the-training.md#parameter-groups.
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
    """The length of the run, its batches, and what it reports."""

    # The number of optimizer steps.
    steps: Annotated[int, Meta(ge=1, le=10**9)] = 1000
    # A budget of training time, from which the run chooses `train.steps`. 0 turns it off. See
    # docs/runs.md#a-time-budget.
    minutes: _Amount = 0.0
    # The keys that the `speedrun` preset's scaling rule chooses. A key that you give is taken off
    # this list. See docs/runs.md#the-speedrun-preset.
    auto: _Keys = ()
    # The number of sequences in a step, over all ranks.
    batch: _Size = 16
    # The number of micro-batches into which each rank splits its share of a batch (gradient
    # accumulation). `auto` takes the fewest that fit in memory.
    accumulate: _Auto | _Size = "auto"
    # The seed of the initial weights, the batches and the dropout masks.
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0
    # The number of steps between lines of `metrics.jsonl`. 0 means only at the end.
    log_every: _Steps = 10
    # The number of steps between evaluations. 0 means only at the end.
    eval_every: _Steps = 250
    # The number of steps between checkpoints. 0 means only at the end.
    save_every: _Steps = 500
    # The most validation tokens that an evaluation scores. 0 means all of them.
    eval_tokens: Annotated[int, Meta(ge=0, le=10**12)] = 1 << 20
    # The number of steps between samples. 0 means only at the end.
    sample_every: _Steps = 0
    # The length of a sample. 0 turns samples off.
    sample_tokens: _SizeOrZero = 200
    # The text that samples start from. In a run on conversations, it is the user's message.
    prompt: str = ""
    # A file of multiple-choice questions that is scored at each evaluation. See
    # docs/sampling.md#multiple-choice-tasks.
    task: _Path = ""
    # Whether to write TensorBoard events too.
    tensorboard: bool = False
    # Whether to print the time of each op in a step, and then stop. See docs/speed.md#profiling.
    profile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        fits = self.accumulate == "auto" or self.accumulate <= self.batch
        self._require(fits, "accumulate", f"at most train.batch ({self.batch})")


class ComputeConfig(Section, kw_only=True):
    """How the work is done. `auto` takes the fastest choice that the machine supports."""

    # The device to train on.
    device: Literal["auto", "cpu", "cuda"] = "auto"
    # The number format of the matmuls. Master weights are always fp32. See docs/gpus.md#precision.
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"] = "auto"
    # What multiplies matrices on a GPU: cuBLAS, the tiled reference kernel, or our own tensor-core
    # kernel. `auto` is cuBLAS, except that on Hopper our kernel takes the large matmuls that end
    # with an activation. See docs/speed.md#our-own-matmuls.
    gemm: Literal["auto", "cublas", "tiled", "tensor_core"] = "auto"
    # How attention is computed: one head at a time, by batched matmuls, by our flash attention, or
    # by cuDNN's.
    attention: Literal["auto", "loop", "batched", "flash", "cudnn"] = "auto"
    # Whether neighbouring ops are fused into one kernel. See docs/architecture.md#fusion.
    fused: _Auto | bool = "auto"
    # Whether the step is captured as a CUDA graph and replayed.
    graph: _Auto | bool = "auto"
    # Whether to use activation checkpointing. `auto` uses it only if a single sequence would not
    # fit otherwise. See docs/runs.md#activation-checkpointing.
    recompute: _Auto | bool = "auto"
    # A JSON file that stores which cuBLASLt kernels to use. If it is missing, the candidates are
    # timed and the file is written.
    tuning: _Path = ""
    # The library that sums the ranks' gradients. See docs/gpus.md#several-gpus.
    all_reduce: Literal["auto", "mpi", "nccl"] = "auto"
    # Whether each rank updates only a part of the weights, and keeps only that part of the
    # optimizer's state (ZeRO-1). See docs/gpus.md#a-sharded-optimizer.
    shard: _Auto | bool = "auto"
    # What computes on the CPU: NumPy, or kernels that numba compiles. `auto` follows `$XTRAIN_CPU`
    # if that is set, and otherwise takes numba if it is installed.
    cpu: Literal["auto", "numpy", "numba"] = "auto"


class RunConfig(Section, kw_only=True):
    """Where the run is written."""

    # The run folder. If it is empty, the run gets a new folder under `runs/`.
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
