"""The benchmarks' harness, and each benchmark at a size that only shows that it runs."""

import importlib
import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import experiments
from experiments import peer
from experiments.benchmarks import __main__ as command
from experiments.benchmarks import attention, device, gemm, kernels
from experiments.benchmarks.harness import ROOT, Contestant, Process, Result, race
from tests.support.helpers import assert_close
from tests.support.training import toy_trainer
from xtrain import ops

slow = pytest.mark.slow
SMOKE = "--smoke --rounds 1"
RECORDED = experiments.RESULTS / "benchmarks"


@pytest.fixture
def run(tmp_path):
    def run(line, *paths):
        command.main([*line.split(), *map(str, paths), "--json", str(tmp_path / "out.json")])
        return json.loads((tmp_path / "out.json").read_text())

    return run


# ---- The harness ----


def test_contestants_alternate_and_the_first_round_does_not_count():
    order = []

    def contestant(name):
        def turn():
            order.append(name)
            return len(order)

        return Contestant(turn, lambda: {"turns": order.count(name)})

    results = race({"case": {"a": contestant("a"), "b": contestant("b")}}, rounds=3)["case"]
    assert "".join(order) == "abbaabba"
    assert results == {"a": Result([4, 5, 8], {"turns": 4}), "b": Result([3, 6, 7], {"turns": 4})}


def test_a_speedup_compares_round_with_round():
    fast, other = Result([1, 10, 4]), Result([2, 20, 4])
    assert fast.median == other.median and fast.speedup_over(other) == 2


def in_a_process(seconds):
    print("some noise, with no end of line", end="")
    if seconds is None:
        raise ValueError("it cannot start")
    return Contestant(lambda: seconds, lambda: {"colour": os.environ["COLOUR"]})


@slow
def test_a_process_has_its_own_environment_and_fails_alone():
    good = Process(in_a_process, 0.5, environment={"COLOUR": "red"})
    results = race({"case": {"bad": Process(in_a_process, None), "good": good}}, rounds=2)["case"]
    assert results["good"].row() == {"ms": 500, "spread_ms": 0, "colour": "red"}
    assert results["bad"].row()["error"].endswith("ValueError: it cannot start")
    assert good.process.returncode == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nothing", "invalid choice"),
        ("training gpt3", "there is no case 'gpt3'"),
        ("training --rounds 0", "at least 1"),
        ("training --only nobody", "no contestant matches"),
        ("training --json missing/out.json", "there is no folder"),
        ("regression --against missing", "is not a checkout"),
    ],
)
def test_bad_input_gets_a_message(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        command.main(line.split())
    assert message in f"{stop.value} {capsys.readouterr().err}"


def test_the_readme_lists_every_benchmark():
    text = (ROOT / "experiments" / "README.md").read_text("utf-8")
    assert [name for name in command.NAMES if f"(benchmarks/{name}.py)" not in text] == []


@pytest.mark.parametrize("file", sorted(RECORDED.glob("*.json")), ids=lambda file: file.stem)
def test_recorded_results_have_a_machine_and_rows(file):
    results = json.loads(file.read_text())
    assert results["machine"] and all(isinstance(row, dict) for row in results["rows"])


@pytest.mark.parametrize("name", sorted(set(command.NAMES) - {"blas", "cpu_ladder", "tasks"}))
def test_a_benchmark_explains_itself(name):
    """Those left out take seconds to import PyTorch or numba."""
    benchmark = importlib.import_module(f"experiments.benchmarks.{name}")
    assert f"experiments.benchmarks {name}" in benchmark.__doc__
    assert "--json" in command.parser_for(name, benchmark).format_help()


# ---- The benchmarks ----


@slow
def test_regression_runs_the_other_checkout(run, tmp_path):
    """There the preset has another learning rate, so only the loss of training differs."""
    for folder in "xtrain", "kernels/xtrain_kernels":
        shutil.copytree(ROOT / folder, tmp_path / "other" / folder)
    (preset,) = (tmp_path / "other").rglob("gpt2-124m.toml")
    preset.write_text(preset.read_text().replace("lr = 6e-4", "lr = 6e-3"))
    rows = run(f"regression gpt2 token {SMOKE} --against", tmp_path / "other")["rows"]
    assert [row["checkout"] for row in rows] == ["this", "other"] * 2
    trained, trained_faster, sampled, sampled_there = rows
    assert trained_faster["loss"] < trained["loss"] and sampled["loss"] == sampled_there["loss"]
    assert trained["time_ratio"] == pytest.approx(trained["ms"] / trained_faster["ms"])


@slow
def test_training_is_compared_with_pytorch(run):
    ours, theirs = run(f"training gpt2 {SMOKE} --together --only bf16_head|eager")["rows"]
    assert theirs["ratio"] == 1 and ours["ratio"] == pytest.approx(theirs["ms"] / ours["ms"])
    assert ours["tokens_per_s"] == pytest.approx(2 * 64 / (ours["ms"] / 1e3))


@slow
def test_sampling_is_timed(run):
    rows = run(f"generate top-p batch {SMOKE} --only xtrain --tokens 3")["rows"]
    assert [row["sequences"] for row in rows] == [1, 64] and all(row["ms"] > 0 for row in rows)


@slow
def test_checkpointing_saves_memory_and_keeps_the_loss(run):
    keys = "model.layers=4 model.width=64 model.context=64 model.vocab_size=64 compute.cpu=numpy"
    plain, checkpointed = run(f"recompute --rounds 1 --set {keys} compute.device=cpu")["rows"]
    assert checkpointed["activations_mib"] < plain["activations_mib"]
    assert checkpointed["loss"] == pytest.approx(plain["loss"], rel=1e-4)


@slow
def test_packing_counts_only_real_tokens(run, tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path(tmp_path, "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 60)
    keys = "model.layers=1 model.width=16 model.context=128 data.tokenizer=byte compute.cpu=numpy"
    line = f"packing --set {keys} compute.device=cpu --rounds 1 --steps 1"
    packed, padded = run(line, tmp_path / "chats.jsonl")["rows"]
    assert 0 < 2 * padded["full"] < packed["full"] <= 1


@slow
def test_the_kernels_are_found_on_the_cpu(run, monkeypatch):
    monkeypatch.setitem(device.COMPUTE, "device", "cpu")
    monkeypatch.setitem(device.COMPUTE, "graph", False)
    monkeypatch.setitem(device.COMPUTE, "cpu", "numpy")
    monkeypatch.setattr(kernels, "ceilings", lambda: (1e9, 1e9))
    for name, size in dict(N=64, C=32, V=128).items():
        monkeypatch.setattr(kernels, name, size)
    rows = run("kernels --rounds 1")["rows"]
    assert len(rows) == 8 and all(row["ms"] > 0 for row in rows)


@slow
@pytest.mark.gpu
def test_single_kernels_are_timed_on_a_gpu(run, monkeypatch):
    monkeypatch.setattr(gemm, "SHAPES", gemm.SHAPES[2:3])
    monkeypatch.setattr(gemm, "MLPS", gemm.MLPS[1:2])
    monkeypatch.setattr(attention, "RULES", {"documents": attention.RULES["8 documents"]})
    assert all(row["share"] > 0 for row in run("gemm --rounds 1")["rows"])
    assert run("attention --rounds 1")["rows"][0]["tflops"] > 0
    assert all(row["share"] > 0 for row in run("kernels --rounds 1")["rows"])


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_comparison_of_precisions_runs(on_cpu, monkeypatch):
    monkeypatch.setattr(ops.fp8, "BREAK_EVEN", 0)  # small layers take FP8 too
    options = "train.eval_tokens=64 --seeds 2 --packages json --json out.json"
    command.main(["precisions", "tiny.toml", "--set", "train.steps=8", *options.split()])
    found = {row["precision"]: row for row in json.loads(Path("out.json").read_text())["rows"]}
    assert found["bf16"]["gap_percent"] == [0, 0] and found["fp16"]["seed_range_percent"] > 0
    assert Path("out.png").exists()


def test_the_pytorch_peer_with_experts_does_the_same_work():
    model = dict(family="llama", width=32, hidden=16, experts=8, balance=0.5, layers=1)
    trainer = toy_trainer("cpu", model=model, optim=dict(clip=0), compute=dict(precision="bf16"))
    reference = peer.Trainer(trainer.config, "cpu", vocab=65, model=peer.Routed)
    reference.load(trainer.model.state_dict())
    reference.forward = torch.compile(reference.model, backend="eager", fullgraph=True)
    loss = reference.step(*trainer.corpus.train.batch(trainer.config.train.seed, 0, 4, 8))
    trainer.step()
    assert trainer.metrics()["loss"] == pytest.approx(loss.item(), rel=2.0**-8)
    theirs = dict(reference.model.named_parameters())
    for name, parameter in trainer.model.named_parameters():
        assert_close(parameter.grad.numpy(), theirs[name].grad, 4 * 2.0**-8, name)


@slow
def test_the_race_gives_everyone_the_same_recipe_and_tokens(run, on_cpu):
    data = "data.path=text.txt data.tokenizer=byte"
    rows = run(f"race --smoke --only 12.(xtrain$|ours|published$) --corpus novels {data}")["rows"]
    ours, published, *_, in_torch = rows
    assert [len(row["curves"]) for row in rows] == [3, 3, 3, 1, 1]
    assert ours["model"] == in_torch["model"] and ours["sample"].startswith("It was")
    assert ours["bits_per_byte"] == pytest.approx(in_torch["bits_per_byte"], rel=0.05)
    assert published["curves"][0][-1]["bits_per_byte"] < published["curves"][0][0]["bits_per_byte"]


@slow
def test_every_ablation_changes_the_result(run, on_cpu):
    rows = run(f"ablations {SMOKE} --seeds 1 --workers 1 --set data.path=text.txt")["rows"]
    same = [row["case"] for row in rows if row["change"] == 0]
    assert same == ["recipe", "no_window"]  # so short a context has no window anyway


@slow
def test_rounding_compares_runs_of_the_same_seed(run, on_cpu):
    keys = "data.path=text.txt data.tokenizer=char train.steps=3"
    rows = run(f"rounding --smoke --seeds 2 --set {keys}")["rows"]
    assert [row["gaps"] for row in rows] == [[0, 0]] * 3  # the CPU has only one GEMM
    assert all(row["seed_range"] > 0 for row in rows)
