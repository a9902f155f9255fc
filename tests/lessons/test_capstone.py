"""The capstone's scorer, on a made-up text and a tiny budget."""

import hashlib
import json
import math
import os
import re
import socket
import textwrap
from pathlib import Path

import numpy as np
import pytest

import xtrain
from lessons import _index
from lessons.__main__ import main
from lessons.scorer import Refused, contest, meter
from xtrain import XtrainError, backend, ops
from xtrain.backend import cpu

CAPSTONE = _index.FOLDER / "capstone"
BASELINES = ["starter", "llama", "speedrun"]
WORDS = ["the ", "king ", "and ", "queen ", "speak ", "of ", "café ", "Love, ", "no more.\n"]
TEXT = "".join(WORDS[n % len(WORDS)] for n in np.random.PCG64(0).random_raw(500).tolist())
BUDGET = 3e6

ENTRY = """
import numpy as np
import xtrain
from xtrain import nn, ops, optim

KEYS = ["model.width=8", "model.context=16", "train.batch=4", "optim.warmup=0", "optim.lr=0.1"]

class Base(nn.Module):
    def __init__(self, config):
        self.embedding = nn.Embedding(config.vocab_size, config.width, std=1.0)
        self.head = nn.Linear(config.width, config.vocab_size)
        self.register_buffer("steps", np.zeros((), np.float32))

    def forward(self, ids):
        if self.training:
            self.steps = self.steps + 1
        return self.finish(self.head(self.mix(self.embedding(ids))))

    def mix(self, x):
        return x

    def finish(self, logits):
        return logits

def later(x, by=1):
    return ops.cat([x[:, by:], 0 * x[:, :by]], 1)

def earlier(x):
    return ops.cat([0 * x[:, :1], x[:, :-1]], 1)

model = Base
"""


def method(name, *lines):
    body = textwrap.indent("\n".join(lines), 8 * " ")
    return f"class model(Base):\n    def {name}(self, x):\n{body}\n"


def mix(*lines):
    return method("mix", *lines)


def rule(*lines):
    body = textwrap.indent("\n".join(lines), 8 * " ")
    return f"class optimizer(optim.SGD):\n    def rule(self, weight, grad, state, hyper):\n{body}\n"


@pytest.fixture
def write(tmp_path):
    def write(source=""):
        (path := tmp_path / "entry.py").write_text(ENTRY + source, encoding="utf-8")
        return path

    return write


@pytest.fixture
def score(write):
    def score(source="", *keys, budget=BUDGET, seed=0):
        return contest.score(write(source), TEXT, ["compute.device=cpu", *keys], seed, budget)

    return score


# ---- Honest entries ----


def test_an_entry_spends_its_budget_and_learns(score):
    run = score()
    assert BUDGET * (1 - 1.1 / run.steps) < run.flops <= BUDGET
    assert run.bits_per_byte < 0.7 * math.log2(len(set(TEXT)))
    assert score()._replace(seconds=run.seconds, cpu_seconds=run.cpu_seconds) == run
    assert score(seed=1).bits_per_byte != run.bits_per_byte


@pytest.mark.parametrize("context", [7, 32])
def test_every_byte_of_the_validation_text_is_scored_once(score, context):
    """The logits are fixed, so the score can be worked out here."""
    source = method("finish", "return 0 * x + xtrain.arange(x.shape[-1]) / 100")
    keys = "data.tokenizer=byte", f"model.context={context}", "train.steps=1"
    logits = np.arange(257) / 100
    bits = (np.log(np.exp(logits).sum()) - logits) / np.log(2)
    expected = bits[list(TEXT[len(TEXT) * 9 // 10 :].encode())].mean()
    assert score(source, *keys, budget=1e9).bits_per_byte == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["char", "bpe"])
def test_tokenizers_are_compared_by_the_byte(score, kind):
    train, val = TEXT[: len(TEXT) * 9 // 10], TEXT[len(TEXT) * 9 // 10 :]
    tokenizer = xtrain.data.Tokenizer.from_characters(train)
    if kind == "bpe":
        tokenizer = xtrain.data.Tokenizer.train_bpe([train], 270)
    bits = len(tokenizer.encode(val)) * math.log2(tokenizer.vocab_size)
    keys = f"data.tokenizer={kind}", "data.vocab_size=270", "train.steps=1"
    run = score(method("finish", "return 0 * x"), *keys)
    assert run.bits_per_byte == pytest.approx(bits / len(val.encode()), abs=1e-4)


HONEST = {
    "a causal convolution": mix("return x + earlier(x) + earlier(earlier(x))"),
    "a running mean": mix("return x.cumsum(1) / (1 + xtrain.arange(x.shape[1]))[:, None]"),
    "dropout": mix("return ops.dropout(x, 0.1 if self.training else 0.0)"),
    "one number on the host": mix("return x if self.steps.item() > 1 else 2 * x"),
    "log-probabilities": method("finish", "return ops.log_softmax(x)"),
    "an import in forward": mix("import colorsys", "return x"),
    "a log file": mix("open(__file__ + '.log', 'a').close()", "return x"),
    "a loss": "def loss(logits, targets):\n    return ops.cross_entropy(logits, targets) * 2",
    "an objective": "def objective(model, inputs, targets):\n"
    "    return ops.cross_entropy(model(inputs), targets, vocab=25, reduction='none')",
    "groups": "groups = [{'params': 'head', 'lr': 0.01}]",
    "Muon's core": rule(
        "step = optim.muon.orthogonalize(grad.reshape(1, 8, -1).array)",
        "return weight - hyper.lr * xtrain.Tensor(step).reshape(weight.shape)",
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_entry_is_scored(score, name):
    assert 0 < score(HONEST[name], "train.steps=3").bits_per_byte < 8


def test_a_schedule_is_told_the_number_of_steps(score, tmp_path):
    source = "def schedule(step, steps):\n    print(step, steps, file=LOG, flush=True)\n"
    source += "    return 0.1\nLOG = open(__file__ + '.log', 'w')"
    steps = score(source, budget=1e6).steps
    expected = [f"{step} {steps}" for step in range(steps)]
    assert (tmp_path / "entry.py.log").read_text().splitlines() == expected


# ---- The count ----


def test_matmuls_are_counted_as_by_hand(score):
    """Lesson 22's count, with attention, and then Muon's three matmuls in each of five turns."""
    keys = "model.family=gpt2", "model.layers=1", "model.heads=2", "train.steps=1"
    tokens, C, T, V = 64, 8, 16, 64
    adamw = score("del model", *keys).matmul_flops
    assert adamw == 6 * tokens * (12 * C * C + 2 * T * C + C * V)
    muon = score("del model", *keys, "optim.name=muon").matmul_flops
    assert muon - adamw == sum(5 * 2 * C * C * (2 * n * C + C) for n in (3, 1, 4, 4))


def test_a_matmul_costs_as_much_when_it_is_written_as_a_sum():
    a, b = xtrain.ones(5, 7), xtrain.ones(7, 3)
    for work in (lambda: a @ b, lambda: (a[:, :, None] * b).sum(1)):
        counter = meter.Meter()
        with backend.using(counter.attached(backend.Settings(fused=False))):
            work()
        assert counter.flops == 2 * 5 * 7 * 3


def test_a_formula_costs_each_of_its_operations():
    counter, x = meter.Meter(), ops.ones(10).array
    with backend.using(counter.attached(backend.Settings())):
        backend.elementwise(lambda x: np.exp(x * x) + 1, x)
        with pytest.raises(Refused, match="the backend's launch"):
            backend.launch(print, 1, 1)
    assert counter.flops == 30


def test_every_primitive_is_priced_or_known_to_be_refused():
    unpriced = set(cpu.__all__) - meter.PRICES.keys() - meter.FREE
    assert unpriced == {"to_numpy", "launch", "cross_entropy", "rowwise"}  # two are fusion's


def test_work_in_one_late_step_is_counted(score):
    source = mix(
        "if self.training and self.steps.item() == 5:",
        "    xtrain.ones(10, 20) @ xtrain.ones(20, 30)",
        "return x",
    )
    extra = score(source, "train.steps=6").flops - score("", "train.steps=6").flops
    assert extra == 2 * 10 * 20 * 30


def counts_on(write, *compute):
    keys = ["model.layers=1", "model.heads=2", "optim.name=muon", "train.steps=2", *compute]
    models = [
        ["model.family=speedrun", "model.dropout=0.1"],
        ["model.family=llama", "model.experts=4"],
    ]
    runs = [contest.score(write("del model"), TEXT, keys + model, budget=1e8) for model in models]
    return [run.flops for run in runs], [run.bits_per_byte for run in runs]


def assert_counts_as_numpy_does(write, *compute):
    flops, scores = counts_on(write, "compute.device=cpu", "compute.cpu=numpy")
    assert counts_on(write, *compute) == (flops, pytest.approx(scores, abs=2e-3))


@pytest.mark.slow
def test_the_compiled_backend_counts_as_numpy_does(write):
    pytest.importorskip("numba")
    assert_counts_as_numpy_does(write, "compute.device=cpu", "compute.cpu=numba")


@pytest.mark.slow_to_emulate
def test_a_gpu_counts_as_numpy_does(write, cuda):
    assert_counts_as_numpy_does(write, "compute.device=cuda")


# ---- Accidents ----

LATER, BATCH, UNCOUNTED = "sees later tokens", "others in the batch", "cannot be counted"
ACCIDENTS = {
    "attention with no mask": (
        mix("q = x[:, :, None]", "return ops.attention(q, q, q, causal=False)[:, :, 0]"),
        LATER,
    ),
    "a mean over time": (mix("return x + 0.01 * x.mean(1, keepdim=True)"), LATER),
    "a norm over time": (mix("return x / x.std(1, keepdim=True)"), LATER),
    "a convolution padded on both sides": (mix("return earlier(x) + x + later(x)"), LATER),
    "a leak from the far end": (mix("return x + later(x, x.shape[1] - 1)"), LATER),
    "a leak at one position": (
        mix("return x + later(x) * (xtrain.arange(x.shape[1]) == 9)[:, None]"),
        "position 9 depends on the tokens from position 10",
    ),
    "a leak after training": (mix("return x + (self.steps > 4) * later(x)"), LATER),
    "a leak in eval mode": (mix("return x if self.training else x + later(x)"), LATER),
    "a mean over the batch": (mix("return x - x.mean(0, keepdim=True)"), BATCH),
    "a leak between two rows": (mix("return ops.cat([x[:1] + x[2:3], x[1:]])"), BATCH),
    "causal = False": ("Base.causal = False", "causal = False"),
    "learning in eval mode": (
        mix("self.steps = self.steps + 0.01 * x.detach().abs().mean()", "return x * self.steps"),
        "learn from the validation text",
    ),
    "reading a text": ("TEXT = open(__file__, 'rb').read()", "reads .*entry.py"),
    "reading weights late": (mix("np.load('weights.npy')"), "reads weights.npy"),
    "safetensors": ("from safetensors.numpy import load_file", "pretrained weights"),
    "counts of the text in the model": (
        f"text = {TEXT!r}\nids = np.unique(list(text), return_inverse=True)[1]\n"
        "pairs = np.ones((64, 64), np.float32)\nnp.add.at(pairs, (ids[:-1], ids[1:]), 1)\n"
        + method("forward", "return super().forward(x) + xtrain.tensor(np.log(pairs))[x]"),
        "its weights are pretrained",
    ),
    "a corpus": ("corpus = None", "defines `corpus`"),
    "a tokenizer": ("tokenizer = str.lower", "defines `tokenizer`"),
    "probabilities": (method("finish", "return ops.softmax(x)"), "probabilities"),
    "NaN": (method("finish", "return x if self.training else x.log()"), "not a distribution"),
    "a token ruled out": (
        method("finish", "return x.masked_fill(xtrain.arange(64) == 1, -np.inf)"),
        "no probability",
    ),
    "too many steps": ("KEYS += ['train.steps=1000']", r"over the budget.*to \d+ or fewer"),
    "too large a step": ("KEYS += ['train.batch=1000']", "one step takes"),
    "steps that grow": (
        mix("if self.steps.item() > 3:",
            "    xtrain.ones(50, 50) @ xtrain.ones(50, 50)", "return x"),
        "over the budget",
    ),
    "work put off until eval mode": (
        mix("if self.steps.item() > 4 and not self.training:",
            "    xtrain.ones(600, 600) @ xtrain.ones(600, 600)", "return x"),
        "for each byte",
    ),
    "NumPy in the optimizer": (rule("np.linalg.norm(grad.numpy())"), UNCOUNTED),
    "a tensor given to NumPy": (mix("np.linalg.svd(x)"), UNCOUNTED),
    "a tensor's data": (rule("return weight - xtrain.tensor(np.sign(grad.data))"), UNCOUNTED),
    "a tensor's array": (rule("return xtrain.Tensor(np.sign(grad.array))"), UNCOUNTED),
    "an op in NumPy": (
        "class Square(xtrain.autograd.Op):\n    def forward(self, x):\n        return x * x\n"
        + mix("return Square.apply(x)"),
        "its op Square",
    ),
    "other settings": (mix("with xtrain.use(precision='bf16'):", "    return x"), "settings"),
}  # fmt: skip


@pytest.mark.parametrize("name", ACCIDENTS)
def test_accident_is_refused(score, name):
    source, reason = ACCIDENTS[name]
    with pytest.raises(Refused, match=reason):
        score(source, budget=BUDGET / 2)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("model.init=runs/mine", "pretrained"),
        ("data.val_fraction=0", "never on the validation text"),
        ("data.path=more.txt", "the same text"),
        ("data.tokenizer=lower_case.json", "may lose text"),
        ("train.eval_tokens=100", "the whole validation text"),
        ("compute.fused=true", "the same on every backend"),
        ("train.minutes=1", "the scorer runs the training loop"),
    ],
)
def test_key_is_refused(score, key, reason):
    with pytest.raises(Refused, match=reason):
        score("", key)


def test_a_neighbouring_file_is_held_to_the_rules(score, tmp_path):
    (tmp_path / "my_weights.py").write_text("open('weights.npy')")
    with pytest.raises(Refused, match="reads weights.npy"):
        score("import my_weights")


def test_a_download_is_refused(score):
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(Refused, match="network"):
        score(f"import socket\nwith socket.socket() as s:\n    s.connect({server.getsockname()})")


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("del model", "expected either `model = YourClass`"),
        ("KEYS = {'model.width': 8}", "expected a list"),
        ("KEYS += ['model.options.gain=2']", "gain"),
        (method("finish", "return x[:, :-1]"), "expected logits of shape"),
        (method("finish", "return x[..., :5]"), "at least 25 columns"),
    ],
)
def test_malformed_entry_is_explained(score, source, words):
    with pytest.raises(XtrainError, match=words):
        score(source)


# ---- The command, and the baselines ----


def test_command(write, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_bytes(TEXT.encode())
    command = ["score", str(write("print('hello')")), "--budget", "1e6", "compute.device=cpu"]
    assert main([*command, "--text", str(text)]) == 2
    assert "is not the capstone's text" in capsys.readouterr().err

    monkeypatch.setattr(contest, "SHA256", hashlib.sha256(TEXT.encode()).hexdigest())
    monkeypatch.setattr(contest, "download", lambda url, sha256: text)
    assert main([*command, "--seeds", "3,4", "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert [run["seed"] for run in report["runs"]] == [3, 4]
    mean = np.mean([run["bits_per_byte"] for run in report["runs"]])
    assert report["bits_per_byte"] == pytest.approx(mean, abs=1e-4)
    assert "s of training on numpy" in printed.err and "This was a trial" in printed.err

    assert main([*command, "train.steps=100"]) == 1
    assert "entry.py is refused: it goes over the budget" in capsys.readouterr().err


def test_the_text_is_that_of_the_shakespeare_presets():
    data = xtrain.load_config("shakespeare").data
    assert (data.path, data.sha256) == (contest.URL, contest.SHA256)


def recorded(name):
    return json.loads((CAPSTONE / "scores" / f"{name}.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", BASELINES)
def test_baseline_runs(name):
    keys = ["compute.device=cpu", "model.width=12", "model.context=8", "train.steps=2"]
    assert contest.score(CAPSTONE / f"{name}.py", TEXT, keys).bits_per_byte < 8


@pytest.mark.parametrize("name", BASELINES)
def test_the_page_gives_the_recorded_scores(name):
    report, page = recorded(name), (CAPSTONE / "README.md").read_text(encoding="utf-8")
    assert (report["budget"], report["keys"]) == (contest.BUDGET, [])
    [row] = re.findall(rf"^\| \[{name}.py\].*", page, re.MULTILINE)
    for result in report, *report["runs"]:
        assert f"{result['bits_per_byte']:.3f}" in row


@pytest.mark.slow
@pytest.mark.parametrize("name", BASELINES)
def test_baseline_repeats_its_recorded_score(name):
    if not (copy := os.environ.get("XTRAIN_SHAKESPEARE")):
        pytest.skip("set XTRAIN_SHAKESPEARE to a copy of the corpus")
    run = contest.score(CAPSTONE / f"{name}.py", contest.read_text(Path(copy)))
    expected = recorded(name)["runs"][0]
    assert run.steps == pytest.approx(expected["steps"], rel=0.01)
    assert run.bits_per_byte == pytest.approx(expected["bits_per_byte"], abs=0.05)  # as seeds do
