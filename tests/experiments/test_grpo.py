"""experiments/grpo.py: its loss, the honesty of its design, and its result."""

import ast
import dataclasses
import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import xtrain
from experiments import RESULTS, grpo
from tests.support.helpers import assert_close, assert_same_bits
from xtrain.config import ModelConfig
from xtrain.generate import Completion, generate_batch
from xtrain.models import build_model

DOCS = Path(__file__).parents[2] / "docs"
SMALL = grpo.Settings(held_out=20, imitation_steps=3, imitation_batch=8, rounds=2, problems=4)


def tiny_model(**keys):
    xtrain.manual_seed(0)
    sizes = dict(layers=1, heads=2, width=16, context=16, vocab_size=grpo.TOKENIZER.vocab_size)
    return build_model(ModelConfig(**sizes, **keys))


@pytest.fixture
def even_first_token(monkeypatch):
    """A reward that a fresh model earns about half of the time."""
    monkeypatch.setattr(grpo, "reward", lambda _, response: float(response.ids[0] % 2 == 0))


def test_it_imports_only_public_names():
    """A public name is in its module's `__all__`, and in the reference or the page on tensors."""
    pages = ["reference.md", "config.md", "api.md"]
    manual = "".join((DOCS / page).read_text("utf-8") for page in pages)
    used = set()
    for node in ast.walk(ast.parse(Path(grpo.__file__).read_text("utf-8"))):
        if isinstance(node, ast.Import):
            assert {x.name for x in node.names} <= {"xtrain", "numpy", *sys.stdlib_module_names}
        elif isinstance(node, ast.ImportFrom) and node.module not in sys.stdlib_module_names:
            assert re.fullmatch(r"xtrain(\.(config|data|generate|models))?", node.module)
            used |= {(node.module, x.name) for x in node.names}
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            if (owner := ast.unparse(node.value)) in ("xtrain", "ops", "optim"):
                used.add((getattr(grpo, owner).__name__, node.attr))
    assert {("xtrain.generate", "generate_batch"), ("xtrain.optim", "AdamW")} <= used
    for module, name in used:
        assert name in sys.modules[module].__all__, (module, name)
        assert re.search(rf"\b{name}\b", manual), (module, name)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("drift", [0, 0.4], ids=["just sampled", "some clipped"])
def test_the_loss_and_its_gradient_agree_with_pytorch(fused, drift):
    rng, temperature, clip = np.random.default_rng(0), 0.7, 0.2
    values, advantage = rng.standard_normal((8, 6, 13)), rng.standard_normal((8, 1))
    mask = (np.arange(6) >= 2) & (np.arange(6) < rng.integers(3, 7, (8, 1)))  # lengths differ
    targets = np.where(mask, rng.integers(13, size=(8, 6)), -1)

    reference, theirs = torch.tensor(values, requires_grad=True), torch.tensor(advantage)
    policy = torch.distributions.Categorical(logits=reference / temperature)
    new = policy.log_prob(torch.tensor(targets.clip(0)))
    old = (new.detach().numpy() + drift * rng.standard_normal((8, 6))) * mask
    ratio = (new - torch.tensor(old)).exp()
    bounded = torch.where(theirs > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))
    expected = -(bounded * theirs)[mask].mean()  # over all the tokens at once
    expected.backward()
    clipped = (bounded != ratio).numpy() & mask
    assert clipped[advantage[:, 0] > 0].any() == clipped[advantage[:, 0] < 0].any() == bool(drift)

    with xtrain.use(device="cpu", fused=fused):
        logits = xtrain.tensor(values, xtrain.float64, requires_grad=True)
        old, advantage = (xtrain.tensor(x, xtrain.float64) for x in (old, advantage))
        targets = xtrain.tensor(targets)
        new = grpo.log_probabilities(logits, targets, temperature)
        loss = grpo.grpo_loss(new, old, advantage, targets >= 0, clip)
        loss.backward()
        assert_close(loss.numpy(), expected.detach(), 1e-12)
        assert_close(logits.grad.numpy(), reference.grad, 1e-12)


@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_the_training_pass_gives_the_samplers_log_probabilities(temperature):
    model = tiny_model(tied=False)
    model.head.weight.assign(model.head.weight * 10)  # far from uniform
    prompts = ["47+38=", "1+2=", "99+9="] * 16
    options = dict(tokens=grpo.LONGEST, temperature=temperature, seed=range(48), logprobs=True)
    responses = generate_batch(model, grpo.TOKENIZER, prompts, **options)
    assert len({len(one.ids) for one in responses}) > 1

    inputs, targets, old = grpo.replay(responses)
    assert [row[row >= 0].tolist() for row in targets.numpy()] == [one.ids for one in responses]
    new = grpo.log_probabilities(model(inputs), targets, temperature)
    assert_close(new.numpy(), old.numpy(), 1e-5)
    assert np.abs((grpo.log_probabilities(model(inputs), targets, 1) - old).numpy()).max() > 0.1


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param("emulated", marks=pytest.mark.slow),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
    indirect=True,
)
def test_a_round_starts_at_ratio_one_even_with_dropout(device, monkeypatch):
    rewards = itertools.cycle([1.0, 0.0])
    monkeypatch.setattr(grpo, "reward", lambda *_: next(rewards))
    gaps, loss = [], grpo.grpo_loss

    def watched(new, old, *rest):
        gaps.append(np.abs(new.numpy() - old.numpy()).max())
        return loss(new, old, *rest)

    monkeypatch.setattr(grpo, "grpo_loss", watched)
    how = dataclasses.replace(SMALL, problems=1, group=4, temperature=0.7, lr=1e-2)
    grpo.reinforce(tiny_model(dropout=0.5), [(47, 38)], how, seed=0)
    assert max(gaps[::2]) < 1e-5 and min(gaps[1::2]) > 1e-2


def test_advantages_compare_within_a_group():
    got = grpo.advantages(np.array([[1.0, 0, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]]))
    assert_close(got, [[1, -1, 1, -1], [0] * 4, [0] * 4], 1e-5)


def test_only_the_exact_and_finished_answer_is_rewarded():
    answers = [("85", True), ("85", False), ("085", True), ("75", True), ("", True)]
    rewards = [grpo.reward((47, 38), Completion([], [], *answer, None)) for answer in answers]
    assert rewards == [1, 0, 0, 0, 0]


def test_the_reward_teaches_and_a_shuffled_one_does_not(even_first_token):
    how, even = dataclasses.replace(SMALL, rounds=15, lr=3e-3), {}
    for shuffle in (False, True):
        grpo.reinforce(model := tiny_model(), [(47, 38)], how, seed=0, shuffle=shuffle)
        logits = model(xtrain.tensor([grpo.TOKENIZER.encode("47+38=").tolist()]))
        even[shuffle] = logits.softmax(-1).numpy()[0, -1, ::2].sum()
    assert even[False] > even[True] + 0.15


def test_no_held_out_sum_is_trained_on_in_either_order(monkeypatch):
    problems, held_out = grpo.split(500, np.random.default_rng(0))
    assert len(problems) + len(held_out) == len({*problems, *held_out}) == 100 * 100
    assert {(b, a) for a, b in held_out} == set(held_out)

    trained, tested, as_batch, accuracy = set(), set(), grpo.as_batch, grpo.accuracy

    def training(prompts, responses):
        trained.update(grpo.TOKENIZER.decode(ids) for ids in prompts)
        return as_batch(prompts, responses)

    def testing(model, problems):
        tested.update(grpo.prompt(*problem) for problem in problems)
        return accuracy(model, problems[::100])

    monkeypatch.setattr(grpo, "as_batch", training)
    monkeypatch.setattr(grpo, "accuracy", testing)
    grpo.run(0, dataclasses.replace(SMALL, held_out=4000), control=True)
    assert len(trained) > 24 and len(tested) > 7000 and not trained & tested


def test_the_control_starts_from_the_same_weights(monkeypatch, even_first_token):
    starts, reinforce = [], grpo.reinforce

    def watched(model, *args, **options):
        starts.append({name: x.copy() for name, x in model.state_dict().items()})
        reinforce(model, *args, **options)

    monkeypatch.setattr(grpo, "reinforce", watched)
    grpo.run(0, SMALL, control=True)
    assert_same_bits(*starts)


def test_a_smoke_run(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(grpo, "Settings", lambda: SMALL)
    out = tmp_path / "new" / "grpo.json"
    grpo.main(["--seeds", "3", "4", "--control", "--out", str(out)])
    results, lines = json.loads(out.read_text("utf-8")), capsys.readouterr().out.splitlines()
    assert results["settings"]["rounds"] == 2
    for seed, row, line in zip([3, 4], results["rows"], lines, strict=True):
        assert line.startswith(f"seed {seed}: before {row['before']['all']}%, after")
        assert row["shuffled"].keys() == {"all", "carry", "no_carry"} and row["wall_seconds"] > 0
    with pytest.raises(SystemExit):
        grpo.main(["--seeds", "-1", "--out", str(out)])
    assert "a seed must be 0 or more" in capsys.readouterr().err


def test_the_page_quotes_the_record_of_these_settings():
    results = json.loads((RESULTS / "benchmarks" / "grpo.json").read_text("utf-8"))
    assert results["settings"] == dataclasses.asdict(grpo.Settings())
    page = (DOCS / "change-the-training.md").read_text("utf-8")
    for row in results["rows"]:
        stages = [row[name] for name in ("before", "after", "shuffled")]
        cells = [f"{x['all']} ({x['carry']}, {x['no_carry']})" for x in stages]
        cells = [row["seed"], *cells, row["cpu_seconds"], row["wall_seconds"]]
        assert f"| {' | '.join(map(str, cells))} |" in page


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_held_out_accuracy_rises_by_twenty_points(seed):
    with xtrain.use(device="cpu", precision="fp32"):
        row = grpo.run(seed, grpo.Settings(), control=True)
    assert row["after"]["all"] >= max(row["before"]["all"], row["shuffled"]["all"]) + 20, row
