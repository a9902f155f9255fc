"""The race to a loss: whose model is the best after so many seconds of training on one GPU?

    python -m experiments.benchmarks race --corpus novels data.path=train.txt data.val_path=val.txt

Every contestant sees the same tokens in the same order, and is scored on the same ones. `xtrain` is
the `speedrun` preset, which chooses its own size. `published` is autoresearch's recipe in PyTorch,
and `ours in torch` is the preset's choice in PyTorch. docs/speed.md has the method and the figures.
"""

import argparse
import contextlib
import json
import math
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
from filelock import FileLock

import xtrain
from experiments import drawing
from experiments.benchmarks.harness import Contestant, Json, Process, race
from xtrain import Config, XtrainError
from xtrain.backend.types import round_up
from xtrain.config import apply_overrides, config_from_dict, config_to_dict, load_config, scaling
from xtrain.config.loading import scaled
from xtrain.config.parsing import as_override
from xtrain.data import Corpus, prepare
from xtrain.generate import generate
from xtrain.run import budget, sizing
from xtrain.trainer import Trainer


class Entry(NamedTuple):
    corpus: str
    seconds: float
    contestant: str
    seeds: int = 1
    keys: str = ""
    mode: str = ""  # of torch.compile. Without one, xtrain trains
    deeper: int = 0  # than the preset's choice

    @property
    def is_published(self) -> bool:
        return self.contestant == "published"

    @property
    def choice(self) -> str:
        """The file with the preset's choice for this corpus and budget."""
        return f"{self.corpus}-{self.seconds}.json"


def published(layers: int, batch: int, window: int) -> str:
    return f"model.layers={layers} train.batch={batch} model.window={window}"


def with_neighbours(corpus: str, seconds: float, seeds: int) -> list[Entry]:
    return [
        Entry(corpus, seconds, "xtrain", seeds),
        Entry(corpus, seconds, "xtrain shallower", deeper=-1),
        Entry(corpus, seconds, "xtrain deeper", deeper=1),
    ]


GRAPHS = "reduce-overhead"  # without CUDA graphs, PyTorch's host cannot keep up with such steps
ENTRIES = [
    *with_neighbours("novels", 12, seeds=3),
    Entry("novels", 12, "published", 3, published(6, 48, window=512), GRAPHS),
    Entry("novels", 12, "published", 3, published(6, 32, window=1024), GRAPHS),
    Entry("novels", 12, "published", 1, published(5, 32, window=512), GRAPHS),
    Entry("novels", 12, "ours in torch", 1, mode=GRAPHS),
    Entry("novels", 12, "xtrain fp8", keys="compute.precision=fp8"),
    Entry("novels", 8, "xtrain", 3),
    *with_neighbours("novels", 4, seeds=1),
    *with_neighbours("novels", 1.5, seeds=1),
    Entry("python", 60, "xtrain", 3),
    Entry("python", 60, "published", 3, published(7, 48, window=512), GRAPHS),
    Entry("python", 60, "published", 1, published(8, 32, window=512), GRAPHS),
    Entry("python", 40, "xtrain"),
]
FIRST_TO_START = ENTRIES[0], ENTRIES[3]  # the others wait, so these start up on an idle machine
COLUMNS = {
    "corpus": "",
    "budget": "g",
    "contestant": "",
    "layers": "",
    "batch": "",
    "seconds": ".1f",
    "start_up_seconds": ".0f",
    "tokens": ",.0f",
    "epochs": ".2f",
    "bits_per_byte": ".4f",
    "spread": ".4f",
}
LOOKS = 12  # at the clock. Every second one also scores the model
COMMON = ["model.context=1024", "train.eval_tokens=524288", "train.accumulate=1"]
COMMON += ["train.sample_tokens=0"]
SMOKE = ["compute.device=cpu", "compute.cpu=numpy", "model.context=16", "train.eval_tokens=64"]
SMOKE += ["model.width=32", "train.batch=2"]


# ---- The contestants ----


class Ours:
    def __init__(self, config: Config, corpus: Corpus, seed: int) -> None:
        self.trainer = Trainer(apply_overrides(config, [f"train.seed={seed}"]), corpus=corpus)
        self.config, self.step, self.wait = self.trainer.config, self.trainer.step, self._wait
        for _ in range(2):  # these compile and capture
            self.step()
        self.wait()

    @property
    def steps(self) -> int:
        return self.trainer.steps

    def _wait(self) -> None:
        self.trainer.metrics()

    def bits_per_byte(self) -> float:
        return self.trainer.evaluate()["val_bits_per_byte"]

    def sample(self, prompt: str) -> str:
        model, tokenizer = self.trainer.model, self.trainer.corpus.tokenizer
        with xtrain.use(self.trainer.settings):
            options = dict(tokens=120, temperature=0.8, top_k=40, seed=0)
            return prompt + "".join(generate(model, tokenizer, prompt, **options))


class Peer:
    def __init__(self, config: Config, corpus: Corpus, entry: Entry) -> None:
        from experiments import peer_speedrun

        self.config, self.corpus = config, corpus
        config.model.vocab_size = round_up(corpus.tokenizer.vocab_size, 64)
        device = "cpu" if config.compute.device == "cpu" else "cuda"
        self.trainer = peer_speedrun.Trainer(config, device, entry.mode, entry.is_published)
        self.start(seed=0)

    def start(self, seed: int) -> "Peer":
        self.seed = seed
        self.trainer.reset(seed)
        for _ in range(3):  # the first time, these compile and capture
            self.step()
        self.wait()
        return self

    @property
    def steps(self) -> int:
        return self.trainer.steps

    def step(self) -> None:
        shape = self.config.train.batch, self.config.model.context
        self.loss = self.trainer.step(*self.corpus.train.batch(self.seed, self.steps, *shape))

    def wait(self) -> None:
        self.loss.item()

    def bits_per_byte(self) -> float:
        context, limit = self.config.model.context, self.config.train.eval_tokens
        inputs, targets = self.corpus.val.windows(context, limit)
        nats = self.trainer.summed_loss(inputs, targets)
        return nats / math.log(2) / self.corpus.tokenizer.count_bytes(targets, inputs)


def train_for(learner: Ours | Peer, seconds: float) -> list[Json]:
    """The validation curve. At each look at the clock, the schedule is fitted to the time left."""
    elapsed, curve, count = 0.0, [], 16
    learner.step()  # after other work in its process, it may have to capture its graph again
    learner.wait()
    for look in range(LOOKS + 1):
        began = time.perf_counter()
        for _ in range(count):
            learner.step()
        learner.wait()
        step_seconds = (time.perf_counter() - began) / count
        elapsed += step_seconds * (count if look else learner.steps)  # the first ones count too
        if look and look % 2 == 0:
            score = learner.bits_per_byte()
            curve.append({"seconds": elapsed, "step": learner.steps, "bits_per_byte": score})
        if look < LOOKS:
            left = max(round((seconds - elapsed) / step_seconds), LOOKS - look)
            learner.config.optim.decay_steps = learner.steps + left
            count = left // (LOOKS - look)
    return curve


# ---- Their configs ----


def published_config(keys: list[str]) -> Config:
    """`keys` give the depth, the batch and the window."""
    layers = load_config("speedrun", keys).model.layers
    width = round_up(64 * layers, 128)
    scale = (width / 768) ** -0.5
    groups = [
        {"params": "*_embedding", "lr": 0.6 * scale, "weight_decay": 0},
        {"params": "head", "weight_decay": 0},
        {"params": "blocks.*.a", "lr": 0.005},
        {"params": "blocks.*.b", "lr": 0.5, "betas": [0.96, 0.95]},
    ]
    recipe = f"""model.family=speedrun model.width={width} model.heads={width // 128}
        optim.name=normuon optim.muon_lr=0.04 optim.lr={0.004 * scale} optim.betas=0.8,0.95
        optim.eps=1e-10 optim.weight_decay=0.2 optim.weight_decay_schedule=linear
        optim.momentum_warmup=300 optim.warmup=0 optim.clip=0 optim.schedule=linear optim.hold=0.5
        optim.min_lr=0""".split()
    return apply_overrides(Config(), [*recipe, f"optim.groups={as_override(groups)}", *keys])


def wait_for(path: Path) -> None:
    """For five minutes at most, since the contestant that is to write it may have failed."""
    deadline = time.monotonic() + 300
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)


def preset_config(entry: Entry, keys: list[str], corpus: Corpus, shared: Path) -> Config:
    """The contestant `xtrain` times the machine and chooses. The others start from its choice."""
    asked = load_config("speedrun", [*keys, f"train.minutes={entry.seconds / 60}"])
    choice = shared / entry.choice
    if entry.contestant == "xtrain":
        with timing_in_turn(shared):
            chosen = sizing.choose(asked, {"corpus": corpus}, shared)
        draft = choice.with_suffix(".draft")
        draft.write_text(json.dumps(config_to_dict(chosen.config)))
        draft.rename(choice)
    wait_for(choice)
    config = config_from_dict(json.loads(choice.read_text()))
    if entry.deeper:
        layers = max(config.model.layers + entry.deeper, 1)
        tokens = config.train.steps * config.train.batch * config.model.context
        tokens *= scaling.weights_for(config.model.layers) / scaling.weights_for(layers)
        config = scaled(asked, layers, tokens, len(corpus.train))
    return apply_overrides(config, ["train.minutes=0"])


@contextlib.contextmanager
def timing_in_turn(shared: Path) -> Iterator[None]:
    """Contestants get ready side by side, but no two may time the GPU at once."""
    measure = budget.seconds_per_step

    def in_turn(*args):
        with FileLock(shared / "timing"):
            return measure(*args)

    with mock.patch.object(budget, "seconds_per_step", in_turn):
        yield


def get_ready(
    fields: list, keys: list[str], shared: str, prompt: str, after: list[str], choices: list[str]
) -> Contestant:
    """It begins once the contestants in `after` have started up. It takes no step before all the
    `choices` are made, since on a busy GPU the preset would choose too small a model."""
    for name in after:
        wait_for(Path(shared, name))
    entry, keys = Entry(*fields), [*COMMON, *keys]
    data = load_config("speedrun", keys).data
    corpus = prepare(data, 1)
    if entry.is_published:
        config = published_config([*keys, *entry.keys.split()])
    else:
        config = preset_config(entry, keys, corpus, Path(shared))
        config = apply_overrides(config, entry.keys.split())
    config.optim.decay_steps = 10**6  # until the first look at the clock
    for name in choices:
        wait_for(Path(shared, name))

    if entry.mode:
        first = Peer(config, corpus, entry)
        learners = map(first.start, range(entry.seeds))
    else:
        first = Ours(config, corpus, seed=0)
    start_up = time.time() - psutil.Process().create_time()
    Path(shared, entry.contestant).touch()
    if not entry.mode:
        learners = iter([first, *(Ours(config, corpus, seed) for seed in range(1, entry.seeds))])
    first.bits_per_byte()  # so that it compiles beside the others, and not in its turn
    has_sample = entry[:3] == ("novels", 12, "xtrain")
    if has_sample:
        first.sample(prompt)
    curves = []

    def turn() -> float:
        if learner := next(learners, None):
            curves.append(train_for(learner, 0 if SMOKE[0] in keys else entry.seconds))
        return curves[-1][-1]["seconds"]

    def figures() -> Json:
        scores = [curve[-1]["bits_per_byte"] for curve in curves]
        steps = np.mean([curve[-1]["step"] for curve in curves])
        tokens = steps * config.train.batch * config.model.context
        found = {
            "layers": config.model.layers,
            "batch": config.train.batch,
            "seconds": np.mean([curve[-1]["seconds"] for curve in curves]),
            "tokens": tokens,
            "epochs": tokens / len(corpus.train),
            "bits_per_byte": np.mean(scores),
            "spread": max(scores) - min(scores),
            "model": {key: getattr(config.model, key) for key in ("width", "heads", "window")},
            "curves": curves,
        }
        if entry in FIRST_TO_START:
            found["start_up_seconds"] = start_up
        if has_sample:
            found["sample"] = first.sample(prompt)
        return found

    return Contestant(turn, figures)


# ---- The command ----


def plot(rows: list[Json], path: Path) -> None:
    """For each corpus, every seed's validation curve, of xtrain and of the published recipe at the
    size that was best for it."""
    rows = [row for row in rows if row["contestant"] in ("xtrain", "published") and "curves" in row]
    corpora = list(dict.fromkeys(row["corpus"] for row in rows))
    origin = "PyTorch runs autoresearch's recipe under torch.compile. Each line is one seed, on "
    origin += "one GPU. Start-up and evaluation are not counted."
    with drawing.page("Validation loss against seconds of training", origin, []) as figure:
        for number, corpus in enumerate(corpora, 1):
            axes = figure.add_subplot(1, len(corpora), number)
            longest = max(row["budget"] for row in rows if row["corpus"] == corpus)
            shown = [x for x in rows if x["corpus"] == corpus and x["budget"] > longest / 2]
            peers = [x for x in shown if x["contestant"] == "published"]
            peers.sort(key=lambda x: x["bits_per_byte"])
            for row in [x for x in shown if x not in peers[1:]]:
                name, colour = "xtrain", drawing.BLUE if row["budget"] == longest else drawing.GREEN
                if row["contestant"] == "published":
                    name, colour = "PyTorch", drawing.ORANGE
                    axes.axhline(row["bits_per_byte"], color=colour, ls=":", lw=1)
                label = f"{name}, {row['budget']:g} s: {row['bits_per_byte']:.3f}"
                for seed, curve in enumerate(row["curves"]):
                    points = [[x[key] for x in curve] for key in ("seconds", "bits_per_byte")]
                    axes.plot(*points, ".-", color=colour, lw=1, label=None if seed else label)
            title = {"novels": "English novels", "python": "Python source"}[corpus]
            axes.set(title=title, xlabel="seconds", ylabel="bits per byte", xlim=(0, None))
            axes.legend()
    figure.savefig(path, dpi=110)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--corpus",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="novels or python, and then its [data] keys",
    )
    parser.add_argument("--only", default="", help='a regex for "CORPUS SECONDS CONTESTANT"')
    parser.add_argument("--prompt", default="It was late in the evening when", help="of the sample")
    parser.add_argument("--smoke", action="store_true", help="tiny, on the CPU: see that it runs")


def as_shards(keys: list[str]) -> list[str]:
    """Tokenize once. Each contestant then starts with an empty cache, and compiles everything."""
    corpus = prepare(load_config("speedrun", keys).data, 1)
    if "as token shards" in corpus.sources[0]:
        return keys
    folder = corpus.folder
    return [f"data.path={folder / 'train.bin'}", f"data.val_path={folder / 'val.bin'}"]


def measure(args: argparse.Namespace) -> Json:
    corpora = {name: as_shards(keys) for name, *keys in args.corpus}
    entries = [x for x in ENTRIES if x.corpus in corpora]
    entries = [x for x in entries if re.search(args.only, f"{x.corpus} {x.seconds} {x.contestant}")]
    if not entries:
        raise XtrainError("nobody is in the race: see --corpus and --only")
    first = [x.contestant for x in FIRST_TO_START if x in entries]
    choices = [x.choice for x in entries if x.contestant == "xtrain"]
    with tempfile.TemporaryDirectory() as shared:

        def process(number: int, entry: Entry) -> Process:
            keys = corpora[entry.corpus] + (SMOKE if args.smoke else [])
            waits = ([], []) if entry in FIRST_TO_START else (first, choices)
            if args.smoke:
                small = published(1, 2, window=16) if entry.keys.startswith("model.layers") else ""
                entry = entry._replace(keys=small, mode=entry.mode and "eager")
            cache = os.path.join(shared, str(number))
            caches = dict.fromkeys(["XTRAIN_CACHE", "TORCHINDUCTOR_CACHE_DIR"], cache)
            return Process(get_ready, entry, keys, shared, args.prompt, *waits, environment=caches)

        cases = {name: {} for name in corpora}
        for number, entry in enumerate(entries):
            cases[entry.corpus][str(number)] = process(number, entry)
        results = race(cases, max(entry.seeds for entry in entries), warm_up=False)

    rows = []
    for number, entry in enumerate(entries):
        result = results[entry.corpus][str(number)]
        row = {"corpus": entry.corpus, "budget": entry.seconds, "contestant": entry.contestant}
        row |= {"mode": entry.mode, "keys": entry.keys}
        rows.append(row | ({"error": result.error} if result.error else result.figures))
    if args.json:
        plot(rows, args.json.with_suffix(".png"))
    return {"rows": rows}
