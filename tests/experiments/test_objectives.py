"""The examples of distillation, DPO and masked diffusion."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import xtrain
from experiments import diffusion, distill, dpo
from tests.support.runs import NO_PLOT, bits, lines
from xtrain.data import Tokenizer

pytestmark = pytest.mark.usefixtures("no_plot")
RUNS = {distill: "student", dpo: "tuned", diffusion: ""}  # the folder that has the objective
TINY = "model.layers=1 model.width=16 model.heads=2 train.batch=4 train.steps=6 train.eval_every=3"
TINY += " train.eval_tokens=64 train.save_every=2 train.log_every=1 train.accumulate=2"
# The process kills itself in the fourth step with an objective, after the save of the second.
KILLED = f"""
{NO_PLOT}
import os, signal, sys
from importlib import import_module
from xtrain.trainer import Trainer

def step(trainer, step=Trainer.step):
    step(trainer)
    if trainer.has_own_objective and trainer.steps == 4:
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

Trainer.step = step
import_module(sys.argv[1]).main(sys.argv[2:])
"""


@pytest.mark.parametrize("example", RUNS, ids=lambda module: module.__name__)
def test_it_is_replayed_and_continues_after_a_kill_to_the_same_bits(example, on_each):
    keys = [*TINY.split(), f"compute.device={on_each}", "data.path=text.txt"]
    trainer = example.main(["--out", "whole", *keys])
    assert trainer.replay.captured == (on_each == "cuda")
    command = [sys.executable, "-c", KILLED, example.__name__, "--out", "killed", *keys]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    whole, killed = Path("whole", RUNS[example]), Path("killed", RUNS[example])
    assert done.returncode != 0 and len(lines(killed)) == 3, done.stderr
    example.main(["--out", "killed", *keys])
    assert bits(killed) == bits(whole) and lines(killed) == lines(whole)


def test_pairs_are_read_as_text_or_as_messages(tmp_path):
    tokenizer, file = Tokenizer.from_bytes(), tmp_path / "pairs.jsonl"
    pair = {"prompt": "ab", "chosen": "c", "rejected": [{"role": "assistant", "content": "de"}]}
    file.write_text(f"{json.dumps(pair)}\n" * 2)
    inputs, targets = dpo.encode(dpo.read_pairs(file), tokenizer)
    (a, b, c, d, e), end = tokenizer.encode("abcde"), tokenizer.end_of_text
    assert inputs[0].tolist() == [[a, b, c, 0], [a, b, d, e]]
    assert targets[0].tolist() == [[-1, c, end, -1], [-1, d, e, end]]


@pytest.mark.slow
def test_the_student_nears_its_teacher(on_each):
    distill.main(["--out", "run", f"compute.device={on_each}", "train.steps=150"])
    first, *_, last = lines("run/student")
    assert last["kl"] < first["kl"] / 4 and last["val_nll"] < 3


@pytest.mark.slow
def test_the_preference_holds_for_pairs_that_were_held_out(on_each):
    trainer = dpo.main(["--out", "run", f"compute.device={on_each}"])
    assert trainer.evaluate()["val_accuracy"] > 0.85


@pytest.mark.slow
def test_a_palindrome_is_restored_from_either_side(on_each):
    trainer = diffusion.main(["--out", "run", f"compute.device={on_each}"])
    with xtrain.use(trainer.settings):
        assert diffusion.fill_in(trainer.model, "____face") == "ecafface"
        assert diffusion.fill_in(trainer.model, "a_c_d_b_") == "abcddcba"
