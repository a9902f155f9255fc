"""`model.family=speedrun`, against the same model written in PyTorch and run in float64."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import xtrain
from experiments import peer_speedrun
from tests.support.decoding import batch_ids, cached_logits
from tests.support.helpers import assert_close, slow, switched, toy_corpus
from tests.support.runs import bits
from tests.support.training import state_after, toy_trainer
from xtrain import Tensor, XtrainError, nn, ops, optim, tensor
from xtrain.config import ModelConfig, load_config
from xtrain.export import export
from xtrain.generate import generate_ids
from xtrain.models import build_model
from xtrain.models.sizes import weight_count
from xtrain.optim.normuon import POLAR_EXPRESS
from xtrain.pretrained import load_model, save_model
from xtrain.train import train
from xtrain.trainer import Trainer
from xtrain.user_model import probe

SIZES = dict(family="speedrun", layers=6, heads=4, kv_heads=2, width=40, context=12, vocab_size=32)
TOY = dict(family="speedrun", layers=2)
TINY = ("tiny.toml", "model.family=speedrun", "model.layers=2", "optim.name=normuon")
IDS = np.random.default_rng(1).integers(0, 32, (2, 12))


def randomized(model):
    """The initial zeros would hide most of the model."""
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        std = 2 if name == "head.weight" else 0.2  # so that the soft cap matters
        parameter.assign(rng.normal(0.8 if parameter.ndim == 0 else 0, std, parameter.shape))
    return model


def random_model(**keys):
    return randomized(build_model(ModelConfig(**SIZES | keys))).eval()


def reference(w, ids):
    """The model of SIZES. Its heads have 10 elements."""
    T = ids.shape[1]
    speeds = 1e4 ** (-torch.arange(0, 10, 2).double() / 10)
    turns = torch.exp(1j * torch.outer(torch.arange(T), speeds))[:, None]

    def norm(x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-5)

    def turn(x):
        z = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([z.real, z.imag], -1)

    x = x0 = norm(w["token_embedding.weight"][ids])
    for i, window in enumerate([6, 6, 6, 12, 6, 12]):
        own = {name.removeprefix(f"blocks.{i}.").removesuffix(".weight"): w[name] for name in w}
        x = own["a"] * x + own["b"] * x0
        q, k, v = (norm(x) @ own["attention.qkv"].T).unflatten(2, (8, 10)).split([4, 2, 2], 2)
        if i in (1, 3, 5):
            gate = 2 * torch.sigmoid(norm(x)[..., :32] @ own["attention.gate"].T)
            v = v + gate[..., None] * own["attention.value_embedding"][ids].unflatten(2, (2, 10))
        q, k, v = (y.transpose(1, 2) for y in (norm(turn(q)), norm(turn(k)), v))
        seen = torch.ones(T, T).tril().triu(1 - window).bool()
        y = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = x + y.transpose(1, 2).flatten(2) @ own["attention.out"].T
        x = x + F.relu(norm(x) @ own["mlp.up"].T).square() @ own["mlp.down"].T
    return 15 * torch.tanh(norm(x) @ w["head.weight"].T / 15)


@pytest.mark.parametrize("fused", [True, False])
def test_loss_gradients_and_cached_logits(real_device, fused):
    model, targets = random_model(), np.roll(IDS, 1)
    weights = {k: torch.tensor(x).double().requires_grad_() for k, x in model.state_dict().items()}
    logits = reference(weights, torch.tensor(IDS))
    expected = F.cross_entropy(logits.flatten(0, 1), torch.tensor(targets).ravel())
    expected.backward()
    with switched(fused=fused):
        loss = ops.cross_entropy(model(tensor(IDS)), tensor(targets))
        loss.backward()
        with xtrain.no_grad():
            predict = cached_logits(model, 12)
            cached = [predict(IDS[0, :end].tolist()) for end in range(8, 13)]
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad.numpy(), weights[name].grad, 2e-4, name)
    assert_close(cached, logits.detach()[0, 7:], 5e-5)


def test_a_batch_samples_the_same_text_with_the_cache_as_without(real_device):
    model, options = random_model(layers=3), dict(tokens=4, temperature=4, seed=0)
    prompts = [[9], IDS[0, :5].tolist(), IDS[1, :8].tolist()]
    alone = [list(generate_ids(model, prompt, cache=False, **options)) for prompt in prompts]
    assert batch_ids(model, prompts, **options) == alone


def test_packed_examples_do_not_see_each_other(real_device):
    assert probe.packing_obstacle(random_model(layers=2), 32, 12) == ""


def test_initial_weights_and_their_count():
    config = ModelConfig(**SIZES | dict(layers=3, width=64, vocab_size=128))
    with xtrain.use(device="cpu"):
        xtrain.manual_seed(0)
        weights = build_model(config).state_dict()
    assert weights["token_embedding.weight"].std() == pytest.approx(1, rel=0.05)
    assert weights["head.weight"].std() == pytest.approx(0.001, rel=0.05)
    assert (weights["blocks.1.a"], weights["blocks.1.b"]) == (1, np.float32(0.1))
    for name in "attention.qkv", "attention.value_embedding", "mlp.up":
        assert weights[f"blocks.0.{name}.weight"].std() == pytest.approx(1 / 8, rel=0.05)
        assert np.abs(weights[f"blocks.0.{name}.weight"]).max() <= 3**0.5 / 8
    for name in "attention.out", "attention.gate", "mlp.down":
        assert not weights[f"blocks.2.{name}.weight"].any()
    sizes = [x.size for name, x in weights.items() if x.ndim == 2 and "gate" not in name]
    assert weight_count(config) == sum(sizes)


@pytest.mark.slow_to_emulate
def test_it_trains_and_samples_under_replay(device):
    def trained(on, **compute):
        sizes = TOY | dict(width=64, hidden=64)
        trainer = toy_trainer(on, model=sizes, compute=compute)
        with xtrain.use(trainer.settings):
            randomized(trainer.model)
        for _ in range(3):
            trainer.step()
        return trainer

    ours, expected = trained(device), trained("cpu", fused=False)
    assert bool(ours.replay.captured) == (device == "cuda")
    for key in "loss", "grad_norm":
        assert ours.metrics()[key] == pytest.approx(expected.metrics()[key], rel=1e-3)
    prompts, options = [[3, 1, 4], [9, 2]], dict(tokens=4, temperature=0)
    with xtrain.use(expected.settings):
        texts = batch_ids(expected.model, prompts, cache=False, **options)
    with xtrain.use(ours.settings):
        assert batch_ids(ours.model, prompts, **options) == texts


# Only wide layers use fp8.
@pytest.mark.parametrize("precision, width", [("bf16", 64), slow("fp16", 64), slow("fp8", 768)])
def test_lower_precisions_follow_fp32(real_device, precision, width):
    def loss(precision):
        sizes, compute = TOY | dict(width=width), dict(precision=precision)
        trainer = toy_trainer(real_device, model=sizes, compute=compute)
        state_after(trainer, 8)
        return trainer.metrics()["loss"]

    expected = loss("fp32")
    assert expected < np.log(65) - 0.2
    assert loss(precision) == pytest.approx(expected, rel=0.02)


def test_recomputation_changes_only_the_rounding():
    trainers = [toy_trainer("cpu", model=TOY, compute=dict(recompute=x)) for x in (True, False)]
    ours, expected = (state_after(trainer, 3) for trainer in trainers)
    assert trainers[0].memory.recomputed == 2
    for name in expected:
        assert_close(ours[name], expected[name], 1e-4, name)


@pytest.mark.parametrize("key", ["bias", "qkv_bias", "experts", "rope_factor"])
def test_what_it_lacks_is_refused(key):
    with pytest.raises(XtrainError, match=f"model.{key} = "):
        ModelConfig(**SIZES | {key: True if "bias" in key else 2})


def test_a_run_continues_and_grows_and_is_not_exported(on_cpu, no_plot):
    train(*TINY, "train.steps=4", "run.dir=whole")
    train(*TINY, "train.steps=2", "run.dir=run")
    short = train("run", "train.steps=4").model.eval()
    assert bits("run") == bits("whole")

    longer = train("run", "model.context=24", "train.steps=5", "optim.lr=0").model.eval()
    ids = tensor(IDS.reshape(1, 24))
    with xtrain.use(device="cpu"):
        assert_close(longer(ids).numpy()[:, :16], short(ids[:, :16]).numpy(), 1e-5)
    with pytest.raises(XtrainError, match='"speedrun" cannot be exported'):
        export("run", "exported")


def test_lora_tunes_a_saved_model_whose_vocabulary_is_padded(on_cpu, no_plot):
    Path("text.txt").write_text("0123456789" * 100)
    with xtrain.use(device="cpu"):
        base = random_model(layers=2, vocab_size=65)
        save_model(base, toy_corpus().tokenizer, "base")
        tuned = train("tiny.toml", "model.init=base", "model.lora=2", "train.steps=2", "run.dir=a")
        assert (tuned.config.model.vocab_size, tuned.config.model.window) == (128, 6)
        merged = load_model("a")[0](tensor(IDS)).numpy()
        assert_close(merged, tuned.model.eval()(tensor(IDS)).numpy(), 1e-4)
        assert not np.allclose(merged[..., :65], base(tensor(IDS)).numpy(), atol=1e-2)


def test_the_preset_trains_as_it_does_in_pytorch(real_device):
    """NorMuon on square, tall, wide and split matrices, and AdamW with its three learning rates."""
    keys = "model.layers=2 model.width=32 model.heads=2 model.context=8 train.batch=4 train.steps=8"
    keys += " model.vocab_size=65 optim.weight_decay=2 compute.precision=fp32"
    keys += f" compute.device={real_device}"
    ours = Trainer(load_config("speedrun", keys.split()), corpus=toy_corpus())
    with xtrain.use(ours.settings):
        before = randomized(ours.model).state_dict()
    theirs = peer_speedrun.Trainer(ours.config, "cpu", "eager")
    theirs.model.load_state_dict({name: torch.tensor(x) for name, x in before.items()})
    for step in range(4):
        ours.step()
        loss = theirs.step(*ours.data.train.batch(0, step, 4, 8))
        assert ours.metrics()["loss"] == pytest.approx(loss.item(), rel=1e-3)
    after = ours.model.state_dict()
    for name, expected in theirs.model.state_dict().items():
        assert_close(after[name] - before[name], expected.numpy() - before[name], 2e-2, name)


def test_polar_express_brings_singular_values_near_one():
    values = np.geomspace(0.002, 1, 16)
    left, right = (np.linalg.qr(np.random.default_rng(i).normal(size=(16, 16)))[0] for i in (0, 1))
    x = (left * values @ right).astype(np.float32)[None]
    with xtrain.use(device="cpu"):
        found = Tensor(optim.orthogonalize(tensor(x).array, POLAR_EXPRESS)).numpy()[0]
    assert np.abs(found - left @ right).max() < 0.15
    assert np.abs(np.linalg.svdvals(found) - 1).max() < 0.15


@pytest.mark.parametrize("family, tied", [("speedrun", True), ("llama", False), ("llama", True)])
def test_embeddings_have_their_own_learning_rate_unless_they_are_the_head(family, tied):
    keys = dict(name="normuon", embedding_lr=0.5)
    optimizer = toy_trainer("cpu", model=dict(family=family, tied=tied), optim=keys).optimizer
    tables = {name for name in optimizer.parameters if "_embedding" in name}
    is_head = family == "llama" and tied
    expected = {} if is_head else dict.fromkeys(tables, 0.5)
    assert {name: group.lr for name, group in optimizer.groups.items()} == expected


def test_a_bare_table_of_positions_keeps_pace_with_the_embeddings():
    class Bare(nn.Module):
        def __init__(self, config):
            self.tokens = nn.Embedding(config.vocab_size, 8)
            self.positions = nn.Parameter(np.zeros((config.context, 8)))
            self.mixing = nn.Parameter(np.eye(8))
            self.head = nn.Linear(8, config.vocab_size)

        def forward(self, ids):
            return self.head((self.tokens(ids) + self.positions[: ids.shape[1]]) @ self.mixing)

    config = load_config("quickstart", ["model.context=8", "compute.device=cpu"])
    groups = Trainer(config, corpus=toy_corpus(), model=Bare).optimizer.groups
    assert {name: x.lr for name, x in groups.items()} == {"tokens.weight": 0.1, "positions": 0.1}
