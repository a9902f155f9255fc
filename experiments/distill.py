"""Knowledge distillation: a small student learns a teacher's whole distribution over each token.

    python -m experiments.distill [--teacher MODEL] [section.key=value ...]

Without a teacher, it first trains one on Python's standard library. The same command continues a
run that was stopped. In the shapes, B counts sequences, T positions and V the vocabulary.
"""

import argparse
from pathlib import Path

import xtrain
from xtrain import Tensor, nn, ops
from xtrain.config import Config
from xtrain.data import prepare
from xtrain.pretrained import load_model
from xtrain.train import train
from xtrain.trainer import Trainer

TEMPERATURE = 2.0  # above 1, it brings out what the teacher thinks of the unlikely tokens
KEYS = "data.tokenizer=byte model.context=64 train.steps=300 train.eval_every=100"
KEYS += " train.eval_tokens=8192 train.sample_tokens=0"
TEACHER, STUDENT = "model.layers=2 model.width=128", "model.layers=1 model.width=64"


class Distillation:
    def __init__(self, teacher: nn.Module, vocab: int) -> None:
        self.teacher, self.vocab = teacher, vocab

    def __call__(self, model: nn.Module, inputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each term is (B, T), and the trainer averages it over the targets."""
        with xtrain.no_grad():
            teacher = self.teacher(inputs)[:, :, : self.vocab].float()  # (B, T, V)
        student = model(inputs)[:, :, : self.vocab].float()
        log_p = ops.log_softmax(teacher / TEMPERATURE, -1)
        log_q = ops.log_softmax(student / TEMPERATURE, -1)
        kl = (log_p.exp() * (log_p - log_q)).sum(-1)
        nll = ops.cross_entropy(student, targets, vocab=self.vocab, reduction="none")
        # The gradient of `kl` shrinks with the square of the temperature, so that is put back.
        return {"loss": 0.5 * TEMPERATURE**2 * kl + 0.5 * nll, "kl": kl, "nll": nll}


def start_or_continue(config: Config, folder: Path, **parts: object) -> Trainer:
    source = folder if (folder / "config.toml").exists() else config
    return train(source, f"run.dir={folder}", **parts)


def main(argv: list[str] | None = None) -> Trainer:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--teacher", metavar="MODEL")
    parser.add_argument("--out", type=Path, default=Path("runs/distill"))
    parser.add_argument("keys", nargs="*", metavar="section.key=value")
    args = parser.parse_intermixed_args(argv)

    def config_of(size: str) -> Config:
        return xtrain.load_config("quickstart", [*KEYS.split(), *size.split(), *args.keys])

    if not args.teacher:
        start_or_continue(config_of(TEACHER), args.out / "teacher")
    config = config_of(STUDENT)
    with xtrain.use(device=config.compute.device, precision=config.compute.precision):
        teacher, tokenizer = load_model(args.teacher or args.out / "teacher")
    corpus = prepare(config.data, config.model.context, tokenizer)
    objective = Distillation(teacher, tokenizer.vocab_size)
    return start_or_continue(config, args.out / "student", corpus=corpus, objective=objective)


if __name__ == "__main__":
    main()
