"""What a run shows while it goes: its plan, a progress bar, samples, and the loss plot."""

import contextlib
import shlex
import sys
import time
from typing import Any

from tqdm import tqdm

from xtrain import backend, footprint
from xtrain.errors import XtrainError
from xtrain.files import replace_atomically
from xtrain.generate import generate
from xtrain.run import PLOT, Run
from xtrain.trainer import Trainer


def say(text: str) -> None:
    tqdm.write(text, file=sys.stdout)
    sys.stdout.flush()


def describe(trainer: Trainer) -> list[str]:
    config, settings, model = trainer.config, trainer.settings, trainer.config.model
    parameters = sum(p.data.size for p in trainer.model.parameters())
    tokens, rows = config.train.steps * config.train.batch * model.context, trainer.pieces[-1]
    with backend.use(settings):
        memory = footprint.expected_bytes(config, rows.stop - rows.start) / footprint.GIB
    attention = settings.attention_for(model.width // model.heads, model.dropout > 0)
    gemm = getattr(settings.gemm, "__name__", settings.gemm)
    return [
        f"model    {model.family}, {parameters:,} parameters, vocabulary {trainer.corpus.tokenizer.vocab_size:,}"
        + (f", from {model.init}" if model.init else ""),
        f"data     {len(trainer.corpus.train):,} tokens; {config.train.steps:,} steps see {tokens:,}, "
        f"which is {tokens / len(trainer.corpus.train):.2f} passes",
        f"compute  {settings.device}, {settings.precision}, gemm {gemm}, attention {attention}, "
        f"{'fused' if settings.fused else 'unfused'}, {'graph' if settings.graph else 'no graph'}",
        f"memory   about {memory:.2f} GiB, with accumulate {len(trainer.pieces)}",
        *(f"note     {note}" for note in settings.notes),
    ]


class Report(contextlib.ExitStack):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.trainer, self.config = run, run.trainer, run.trainer.config
        self.trainer.corpus.tokenizer.encode(
            self.config.train.prompt
        )  # refuse it now, not at the end
        self.board = (
            self.enter_context(_tensorboard(run)) if self.config.train.tensorboard else None
        )
        say(
            "\n".join(
                [
                    f"run      {run.folder}",
                    *describe(self.trainer),
                    *(f"note     {n}" for n in run.notes),
                ]
            )
        )
        layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
        bar = tqdm(
            total=self.config.train.steps,
            initial=self.trainer.steps,
            bar_format=layout,
            disable=None,
            dynamic_ncols=True,
        )
        self.bar = self.enter_context(bar)
        self.restart_clock()

    def restart_clock(self) -> None:
        self._since = time.perf_counter(), self.trainer.steps

    def speed(self) -> dict[str, float]:
        """Call it once the device has caught up."""
        began, steps = self._since
        tokens = (self.trainer.steps - steps) * self.config.train.batch * self.config.model.context
        return {"tokens_per_s": round(tokens / (time.perf_counter() - began), 1)}

    def show(self, line: dict[str, Any]) -> None:
        summary = f"loss {line['loss']:.3f}, {line['tokens_per_s']:,.0f} tokens/s"
        self.bar.set_postfix_str(summary, refresh=False)
        if "val_loss" in line:
            say(
                f"step {line['step']:,}: {summary}, val loss {line['val_loss']:.3f}, {line['val_bits_per_byte']:.3f} bits per byte"
            )
        elif self.bar.disable and line["step"] % (10 * max(self.config.train.log_every, 1)) == 0:
            say(f"step {line['step']:,}: {summary}")  # a log file gets no bar
        if self.board:
            for name, value in line.items():
                if isinstance(value, float):
                    self.board.add_scalar(name, value, line["step"])

    def sample(self) -> None:
        trainer, train = self.trainer, self.config.train
        if train.sample_tokens:
            with backend.use(trainer.settings):
                options: Any = dict(
                    tokens=train.sample_tokens,
                    top_k=40,
                    seed=train.seed,
                    context=self.config.model.context,
                )
                text = "".join(
                    generate(trainer.model, trainer.corpus.tokenizer, train.prompt, **options)
                )
            say(f"--- sample at step {trainer.steps:,} ---\n{train.prompt}{text}\n---")

    def finish(self) -> None:
        self.bar.close()
        plot(self.run)
        folder, steps = _quoted(str(self.run.folder)), self.config.train.steps
        launcher = f"{_quoted(sys.executable)} -m xtrain"
        if self.trainer.steps < steps:
            say(
                f"Stopped and saved at step {self.trainer.steps:,}. To go on:\n  {launcher}.train {folder}"
            )
            return
        self.sample()
        say(f"The curves are in {self.run.folder / PLOT}. To sample, or to train for longer:")
        say(f"  {launcher}.sample {folder}\n  {launcher}.train {folder} train.steps={2 * steps}")


def _quoted(word: str) -> str:
    return (
        f'"{word}"'
        if sys.platform == "win32" and " " in word
        else word
        if sys.platform == "win32"
        else shlex.quote(word)
    )


def _tensorboard(run: Run) -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise XtrainError(
            "train.tensorboard = true needs the extra: pip install tensorboardX"
        ) from None
    return SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.trainer.steps + 1)


def plot(run: Run) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only now

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in [("loss", "training", "-"), ("val_loss", "validation", "o-")]:
        if points := [(line["step"], line[key]) for line in run.lines if key in line]:
            axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1.2, markersize=4)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    with replace_atomically(run.folder / PLOT) as temporary:
        figure.savefig(temporary, dpi=120)
