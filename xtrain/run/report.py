"""What a run shows while it goes: its header, a progress bar, samples, and the loss plot."""

import contextlib
import io
import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
from tqdm import tqdm

from xtrain import backend, memory, parallel
from xtrain.config import Config, OptimConfig
from xtrain.config.keys import GROUP_KEYS
from xtrain.data import chat_prompt
from xtrain.data.examples import Conversations
from xtrain.data.mixture import members
from xtrain.generate import generate
from xtrain.optim import Optimizer
from xtrain.optim.groups import Group
from xtrain.run import folder, mfu
from xtrain.run.run import Run
from xtrain.tensor import Tensor
from xtrain.trainer import Trainer
from xtrain.user_model import interface
from xtrain.user_model.interface import is_causal


def say(text: str) -> None:
    """A run goes on even if its console cannot show a character, or is no longer there."""
    if parallel.world().rank > 0 or sys.stdout is None or getattr(sys.stdout, "closed", False):
        return
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    try:
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _on_terminal() -> bool:
    """mpiexec gives its ranks pipes, so what counts is where it sends their output itself."""
    if parallel.world().size > 1:
        with contextlib.suppress(OSError, psutil.Error):
            for parent in psutil.Process().parents():
                if parent.name().startswith(("mpiexec", "mpirun", "orterun", "prterun")):
                    return os.readlink(f"/proc/{parent.pid}/fd/2").startswith("/dev/pts/")
    return bool(sys.stderr and sys.stderr.isatty())


def describe(trainer: Trainer, more_remarks: Sequence[str] = ()) -> list[str]:
    config, settings, model = trainer.config, trainer.settings, trainer.config.model
    parameters = sum(math.prod(p.shape) for p in trainer.model.parameters())
    data, *more_data = trainer.data.describe(config.train.steps, config.train.batch, model.context)
    frozen = sum(math.prod(p.shape) for p in trainer.model.parameters() if not p.requires_grad)
    if not trainer.has_stock_model and (settings.attention, settings.device) != ("auto", "cpu"):
        attention = settings.attention  # its heads need not be the config's, so each call decides
    else:
        attention = backend.attention_for(settings, model.head_width, model.dropout > 0)
    gemm, world = getattr(settings.gemm, "__name__", settings.gemm), trainer.world
    kernels = f"gemm {gemm}, attention {attention}"
    if settings.cpu == "numba":
        usual = (gemm, settings.attention) == ("numpy", "auto")
        kernels = "compiled by numba" + ("" if usual else f", {kernels}")
    sources = interface.sources_of(trainer.model)
    lines = [
        f"model    {type(trainer.model).__name__.lower()}, {parameters:,} parameters, "
        + (f"{frozen:,} of them frozen and {parameters - frozen:,} trained, " if frozen else "")
        + f"vocabulary {trainer.corpus.tokenizer.vocab_size:,}"
        + (f", from {model.init}" if model.init else ""),
        *(f"source   {file}, sha256 {digest[:12]}" for file, digest in sources.items()),
        f"data     {data}",
        *(f"         {line}" for line in more_data),
        f"compute  {settings.device}, {settings.precision}, {kernels}, "
        f"{'fused' if settings.fused else 'unfused'}, {'graph' if settings.graph else 'no graph'}",
    ]
    lines += [f"optim    {line}" for line in _who_takes_what(trainer.optimizer)]
    if trainer.is_sharded:
        sums = f"reduce-scatter and all-gather by {trainer.all_reduce}"
        lines.append(f"ranks    {world.size}, with a sharded optimizer, {sums}")
    elif trainer.all_reduce:
        lines.append(f"ranks    {world.size}, all-reduce by {trainer.all_reduce}")
    remarks = [*trainer.corpus.notes, *settings.remarks]
    in_numpy = (settings.device, settings.cpu) == ("cpu", "numpy")
    if in_numpy and world.local_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        remarks.append("each rank uses every core, which is slow: set OMP_NUM_THREADS to its share")
    # A token takes about six operations for each weight: two forward, and four backward.
    work = 6 * parameters * config.train.batch * model.context / 1e12
    if settings.device == "cpu" and work > 0.5 and not model.experts:
        remarks.append(
            f"a step is about {work:.1f} TFLOP, which is slow on a CPU: this wants a GPU"
        )
    if trainer.steps < config.train.steps and not trainer.schedule:
        remarks += _on_the_decay(config.optim, config.train.steps)
    return lines + [f"note     {remark}" for remark in [*remarks, *more_remarks]]


def _who_takes_what(optimizer: Optimizer) -> list[str]:
    """A line for each optimizer and group, unless there is only one."""
    taken: dict[tuple[type, Group], list[str]] = {}
    for name in optimizer.parameters:
        kind, group, _ = optimizer.treatment(name)
        taken.setdefault((kind, group), []).append(name)
    if len(taken) == 1 and not optimizer.groups:
        return []
    lines = []
    for (kind, group), names in taken.items():
        own = {key: getattr(group, key) for key in GROUP_KEYS if key != "optimizer"}
        keys = "".join(f", {key} {value}" for key, value in own.items() if value is not None)
        shown = _shortened(names, optimizer.parameters)
        lines.append(f"{kind.__name__.lower()}{keys}: {', '.join(shown)}")
    return lines


def _shortened(names: list[str], parameters: Mapping[str, Tensor]) -> list[str]:
    """With `*` for a block's number if that fits no other parameter, and with vectors counted."""

    def pattern(name: str) -> str:
        return ".".join("*" if part.isdigit() else part for part in name.split("."))

    elsewhere = {pattern(name) for name in parameters.keys() - set(names)}
    matrices = [name for name in names if parameters[name].ndim > 1]
    is_counted = len(names) - len(matrices) > 2
    listed = matrices if is_counted else names
    shown = [name if pattern(name) in elsewhere else pattern(name) for name in listed]
    shown = [name.removesuffix(".weight") for name in dict.fromkeys(shown)]
    if len(shown) > 12:
        shown = [*shown[:10], f"{len(shown) - 10} more"]
    return [*shown, f"{len(names) - len(matrices)} vectors"] if is_counted else shown


def _on_the_decay(optim: OptimConfig, steps: int) -> list[str]:
    """Changing `lr` or `steps` alone can leave a schedule that was not meant."""
    if 0 < optim.lr <= optim.min_lr:
        why = f"optim.min_lr = {optim.min_lr:g} is not below optim.lr"
        return [f"the learning rate does not decay: {why}"]
    if (end := max(optim.decay_steps, optim.warmup)) < steps:
        why = f"optim.decay_steps = {optim.decay_steps} is below train.steps"
        return [f"the learning rate stays at {optim.final_lr:g} from step {end:,} on: {why}"]
    if optim.decay_steps > steps:
        return [f"the run ends before its decay does, at optim.decay_steps = {optim.decay_steps}"]
    return []


def describe_memory(trainer: Trainer) -> str:
    """The header's last line, which is known once a step has been taken."""
    gib = trainer.memory.peak / memory.GIB
    size = f"{gib:.2f} GiB" if gib >= 0.1 else f"{math.ceil(1024 * gib)} MiB"
    again = f", recomputing {count} blocks" if (count := trainer.memory.recomputed) else ""
    return f"memory   about {size}, with accumulate {trainer.memory.accumulate}{again}"


class Report(contextlib.ExitStack):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.trainer = run, run.trainer
        self.first_step = self.trainer.steps
        self.peak_speed = mfu.peak_tokens_per_s(self.trainer)
        self.board = None
        leads = run.world.rank == 0
        if self.config.train.tensorboard and leads:
            from xtrain.run.board import Board

            self.board = self.enter_context(Board(run.folder / folder.BOARD, self.first_step + 1))
        since = f", from step {self.first_step:,}" if self.first_step else ""
        say("\n".join([f"run      {run.folder}{since}", *describe(self.trainer, run.remarks)]))
        bar = tqdm(
            total=self.config.train.steps,
            initial=self.first_step,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}",
            disable=not (leads and _on_terminal()),
            dynamic_ncols=True,
        )
        self.bar = self.enter_context(bar)
        self.restart_clock()

    @property
    def config(self) -> Config:
        return self.trainer.config

    def count_step(self) -> None:
        if self.trainer.steps == self.first_step + 1:
            say(describe_memory(self.trainer))
        self.bar.total = self.config.train.steps  # which a callback may change
        self.bar.update()

    def restart_clock(self) -> None:
        self._since = time.perf_counter(), self.trainer.steps

    def speed(self) -> dict[str, float]:
        """Call it once the device has caught up."""
        began, steps = self._since
        tokens = (self.trainer.steps - steps) * self.config.train.batch * self.config.model.context
        speed = tokens / (time.perf_counter() - began)
        line = {"tokens_per_s": round(speed, 1)}
        if self.peak_speed and "mfu" not in self.trainer.callback_metrics:
            line["mfu"] = round(speed / self.peak_speed, 6)
        return line

    def show(self, line: dict[str, Any]) -> None:
        speed = line["tokens_per_s"]
        share = f"MFU {speed / self.peak_speed:.1%}, " if self.peak_speed else ""
        summary = f"loss {line['loss']:.3f}, {share}{speed:,.0f} tokens/s"
        self.bar.set_postfix_str(summary, refresh=False)
        scores = []
        if "val_loss" in line:
            for name in ["loss", *self.trainer.objective.names]:
                if line.get(f"val_{name}") is not None:
                    scores.append(f"val {name} {line[f'val_{name}']:.3f}")
        if "val_bits_per_byte" in line:
            scores.append(f"{line['val_bits_per_byte']:.3f} bits per byte")
        if self.run.task and "task_accuracy_norm" in line:
            accuracy, norm = line["task_accuracy"], line["task_accuracy_norm"]
            scores.append(f"task accuracy {accuracy:.3f} (norm {norm:.3f})")
        train = self.config.train
        is_due = line["step"] % (10 * max(train.log_every, 1)) == 0 or line["step"] == train.steps
        if scores:
            say(f"step {line['step']:,}: {summary}, {', '.join(scores)}")
        elif self.bar.disable and is_due:
            say(f"step {line['step']:,}: {summary}")  # a log file gets no bar
        if self.board:
            self.board.log(line)

    def sample(self) -> None:
        trainer, train = self.trainer, self.config.train
        if not train.sample_tokens or not is_causal(trainer.model):
            return
        tokenizer, turn = trainer.corpus.tokenizer, self._before_a_reply()
        with backend.using(trainer.settings):
            text = generate(
                trainer.model,
                tokenizer,
                turn or train.prompt,
                tokens=train.sample_tokens,
                top_k=40,
                seed=train.seed,
                context=self.config.model.context,
            )
            prompt = tokenizer.decode(turn) if turn else train.prompt
            say(f"--- sample at step {trainer.steps:,} ---\n{prompt}{''.join(text)}\n---")

    def _before_a_reply(self) -> list[int]:
        """In a run on conversations: `train.prompt` as a user's turn, or else one from the data."""
        corpus, prompt = self.trainer.corpus, self.config.train.prompt
        if not corpus.trains_on(Conversations):
            return []
        if prompt:
            return chat_prompt(corpus.tokenizer, [{"role": "user", "content": prompt}]).tolist()
        splits = [*members(corpus.val), *members(corpus.train)]
        split = next(split for split in splits if isinstance(split, Conversations))
        return split.first_prompt()[-self.config.model.context :].tolist()

    def finish(self) -> None:
        path, steps, ranks = self.run.folder, self.config.train.steps, self.run.world.size
        again = folder.command("train", path)
        if ranks > 1:
            again = f"{parallel.launcher(ranks)} {again}"
        if self.trainer.steps < steps:  # said first, as whoever stopped us may not wait for long
            say(f"Stopped and saved at step {self.trainer.steps:,}. To go on:\n  {again}")
            return plot(self.run)
        if self.first_step < steps or not (path / folder.PLOT).exists():  # only a step names terms
            plot(self.run)
        if self.first_step == steps:
            say(f"Nothing to train: the run has already reached train.steps = {steps}.")
        else:
            self.sample()
        use = "chat" if self.trainer.corpus.trains_on(Conversations) else "sample"
        say(f"The curves are in {path / folder.PLOT}. To {use}, or to train for longer:")
        more = min(2 * steps, 10**9)
        again += f" train.steps={more}"
        if self.config.optim.decay_steps <= steps:  # or its learning rate might stay at 0
            again += f" optim.decay_steps={more}"
        say(f"  {folder.command(use, path)}\n  {again}")


def plot(run: Run) -> None:
    """A panel for the loss, for each of the objective's other terms, and for a task."""
    from matplotlib.figure import Figure  # slow to import, and needed only now

    path, trainer = run.folder, run.trainer
    panels = {}
    for name in ["loss", *trainer.objective.names]:
        title = (
            "loss (nats per token)" if name == "loss" and not trainer.has_own_objective else name
        )
        panels[title.replace("$", r"\$")] = {name: "training", f"val_{name}": "validation"}
    if folder.curve(path, "task_accuracy"):
        panels["task"] = {"task_accuracy": "accuracy", "task_accuracy_norm": "accuracy_norm"}
    figure = Figure(figsize=(7, 1 + 3 * len(panels)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, labels) in zip(column, panels.items(), strict=True):
        for key, label in labels.items():
            if points := folder.curve(path, key):
                style = "-" if label == "training" else "o-"
                axes.plot(*zip(*points, strict=True), style, label=label, lw=1.2, markersize=4)
        axes.set(ylabel=title)
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    column[-1].set(xlabel="step")
    figure.savefig(picture := io.BytesIO(), format="png", dpi=120)
    folder.write(path / folder.PLOT, picture.getvalue())
