"""Train an entry on its budget, and score it."""

import hashlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from lessons.scorer import Refused, entry
from lessons.scorer.judging import Judge
from lessons.scorer.meter import Meter, data_withheld
from xtrain import XtrainError
from xtrain.config import DataConfig, apply_overrides
from xtrain.data import Corpus, Split, Tokenizer
from xtrain.data.sources import download
from xtrain.trainer import Trainer

BUDGET = 2e12  # FLOPs of training
SCORING_LIMIT = 2e6  # FLOPs for each byte of the validation text
# Shakespeare's plays, as collected for Andrej Karpathy's char-rnn.
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
REHEARSED_STEPS = 3


class Run(NamedTuple):
    seed: int
    bits_per_byte: float
    flops: int
    matmul_flops: int
    steps: int
    epochs: float
    weights: int
    seconds: float  # of training, by the clock
    cpu_seconds: float  # of all its threads together
    backend: str


def read_text(copy: Path | None = None) -> str:
    """The capstone's text, which is downloaded once, unless the learner has a `copy`."""
    try:
        data = (copy or download(URL, SHA256)).read_bytes()
    except OSError as error:
        raise XtrainError(f"cannot read {error.filename}: {error.strerror}") from None
    except XtrainError as error:
        raise XtrainError(f"{error}. If you have a copy, name it with --text") from None
    if hashlib.sha256(data).hexdigest() != SHA256:
        raise XtrainError(f"{copy} is not the capstone's text: expected the very bytes of {URL}")
    return data.decode()


def score(
    path: Path, text: str, keys: Sequence[str] = (), seed: int = 0, budget: float = BUDGET
) -> Run:
    """Train on the first nine tenths of the text, and score the rest."""
    cut = len(text) * 9 // 10
    val_bytes = len(text[cut:].encode())
    with entry.reading_refused(path):
        rehearsal = entry.read(path, keys)
        corpus, val_ids = _tokenized(text[:cut], text[cut:], rehearsal.config.data)
        tokens_per_byte = (len(val_ids) - 1) / val_bytes
        steps = _rehearse(rehearsal, corpus, budget, tokens_per_byte)
        # The file runs again, so that nothing is left of the rehearsal.
        trainer = _trainer(entry.read(path, keys), corpus, steps, seed)
        start, cpu_start = time.perf_counter(), time.process_time()
        meter = _train(trainer, budget)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        Judge(trainer).require_causal()  # training may have opened a path that began shut
        judge = Judge(trainer)
        bits = judge.bits_of_text(val_ids)
        _require_cheap_scoring(judge, tokens_per_byte)

    config, settings = trainer.config, trainer.settings
    return Run(
        seed=seed,
        bits_per_byte=round(bits / val_bytes, 4),
        flops=meter.flops,
        matmul_flops=meter.matmul_flops,
        steps=steps,
        epochs=round(corpus.passes(steps, config.train.batch, config.model.context), 2),
        weights=sum(weight.numel() for weight in trainer.model.parameters()),
        seconds=round(seconds, 1),
        cpu_seconds=round(cpu_seconds, 1),
        backend=settings.cpu if settings.device == "cpu" else settings.device,
    )


def _tokenized(train: str, val: str, data: DataConfig) -> tuple[Corpus, np.ndarray]:
    """The corpus has no validation split, so the trainer never holds that text. Its ids follow the
    last one of the training text, so that its very first token is predicted too."""
    if data.tokenizer == "bpe":
        tokenizer = Tokenizer.train_bpe([train], data.vocab_size)
    elif data.tokenizer == "char":
        tokenizer = Tokenizer.from_characters(train)
    else:
        tokenizer = Tokenizer.from_bytes()
    train_ids, val_ids = tokenizer.encode(train), tokenizer.encode(val)
    if tokenizer.decode(val_ids) != val:
        raise Refused("its tokenizer loses some of the validation text")
    corpus = Corpus(tokenizer, Split(train_ids), val=None, fingerprint="", folder=Path())
    return corpus, np.concatenate([train_ids[-1:], val_ids])


def _trainer(found: entry.Entry, corpus: Corpus, steps: int, seed: int) -> Trainer:
    config = apply_overrides(found.config, [f"train.steps={steps}", f"train.seed={seed}"])
    parts = dict(found.parts)
    if "schedule" in parts:
        parts["schedule"] = lambda step: found.parts["schedule"](step, steps)
    # `continues` skips the trainer's probe, whose place the judge's stricter trials take.
    trainer = Trainer(config, corpus=corpus, continues=True, **parts)
    if trainer.world.size > 1:
        raise Refused("it runs in several processes, and the FLOPs of only one would be counted")
    return trainer


def _rehearse(found: entry.Entry, corpus: Corpus, budget: float, tokens_per_byte: float) -> int:
    """Try a model that is then thrown away. Returns the number of steps for the real run."""
    trainer = _trainer(found, corpus, found.config.train.steps, seed=0)
    judge = Judge(trainer)
    judge.examine_untrained()
    _require_cheap_scoring(judge, tokens_per_byte)
    if found.sets_steps:
        return found.config.train.steps
    meter, price = _attach_meter(trainer), 0
    for _ in range(REHEARSED_STEPS):
        before = meter.flops
        with data_withheld():
            trainer.step()
        price = max(price, meter.flops - before)
    if price > budget:
        raise Refused(f"one step takes {price:.3g} FLOPs, which is over the budget of {budget:.3g}")
    return int(budget // price)


def _attach_meter(trainer: Trainer) -> Meter:
    meter = Meter()
    trainer.settings = meter.attached(trainer.settings)
    return meter


def _train(trainer: Trainer, budget: float) -> Meter:
    """Every step is counted, since a model or an optimizer may work harder in some."""
    meter, steps = _attach_meter(trainer), trainer.config.train.steps
    with data_withheld(), tqdm(range(steps), unit="step", leave=False, disable=None) as progress:
        for step in progress:
            trainer.step()
            if meter.flops > budget:
                raise Refused(
                    f"it goes over the budget of {budget:.3g} FLOPs in step {step + 1:,} of "
                    f"{steps:,}. Set train.steps to {step:,} or fewer"
                )
            if step % 20 == 0:
                progress.set_postfix(loss=trainer.metrics()["loss"], refresh=False)
        trainer.metrics()  # waits for a GPU, and raises if the run has diverged
    return meter


def _require_cheap_scoring(judge: Judge, tokens_per_byte: float) -> None:
    """Without a limit, a model could put off its work until the budget no longer counts it."""
    flops = judge.flops_per_token() * tokens_per_byte
    if flops > SCORING_LIMIT:
        raise Refused(
            f"in eval mode it takes {flops:.3g} FLOPs for each byte that it predicts, "
            f"and the limit is {SCORING_LIMIT:.3g}"
        )


def describe(run: Run, budget: float) -> str:
    return (
        f"seed {run.seed}: {run.bits_per_byte:.4f} bits per byte\n"
        f"  {run.weights:,} weights, {run.steps:,} steps, {run.epochs:.2f} epochs\n"
        f"  {run.flops:.4g} FLOPs: {run.flops / budget:.1%} of the budget, "
        f"and {run.matmul_flops / run.flops:.0%} of them in matmuls\n"
        f"  {run.seconds:.1f} s of training on {run.backend}, and {run.cpu_seconds:.1f} CPU-seconds"
    )
