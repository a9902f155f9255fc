"""The sharded optimizer. Ranks are started by a real mpiexec, and compared with one process."""

import json
import os
import signal
import types
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import xtrain
from tests.support import runs
from tests.support.runs import FOREVER, NO_PLOT, bits, command, lines, logged, started, succeeds
from tests.trainer.test_parallel import assert_follows, pid_of_rank
from xtrain import backend, checkpoint, load_config, memory, nn, ops, optim, parallel, sharding
from xtrain.config import ModelConfig, OptimConfig
from xtrain.errors import XtrainError
from xtrain.models import GPT2
from xtrain.optim.shards import new_shards
from xtrain.train import train
from xtrain.trainer import Trainer

pytestmark = pytest.mark.usefixtures("no_plot")
slow = pytest.mark.slow

# The start of a program for every rank. `run` trains, and notes the bytes of this rank's state.
PRELUDE = f"""{NO_PLOT}
import json, pathlib, xtrain
from xtrain import nn, ops, optim, parallel
from xtrain.train import train

def run(folder, *keys, **parts):
    folder = f"{{folder}}-{{parallel.world().size}}"
    trainer = train("tiny.toml", f"run.dir={{folder}}", "compute.shard=true", *keys, **parts)
    held = sum(x.nbytes for bucket, _ in trainer.optimizer.buckets for x in bucket.state.values())
    pathlib.Path(f"{{folder}}.{{trainer.world.rank}}").write_text(str(held))
"""
USERS_PARTS = """
class Factored(optim.Optimizer):
    '''It takes each parameter in turn, and its state has other shapes and types.'''
    def init_state(self, weight):
        return {"power": ops.zeros(*weight.shape[:-1], 1), "count": xtrain.tensor(0)}
    def rule(self, weight, grad, state, hyper):
        state["power"] = 0.9 * state["power"] + (grad * grad).mean(-1, keepdim=True)
        state["count"] = state["count"] + 1
        weight -= hyper.lr * grad / (state["power"] + 1e-6).sqrt()

class Gappy(nn.Module):
    '''Its sizes divide by nothing, and backward never reaches `unused`.'''
    def __init__(self, config):
        self.wte = nn.Embedding(config.vocab_size, 7, 0.5)
        self.layers = [nn.Linear(7, 7, std=0.3) for _ in range(2)]
        self.unused, self.head = nn.Linear(7, 5), nn.Linear(7, config.vocab_size, std=0.3)
    def forward(self, ids):
        return self.head(self.layers[1](ops.tanh(self.layers[0](self.wte(ids)))))

def weighted(model, inputs, targets):
    ids = targets.clamp(min=0)[..., None].long()
    picked = ops.log_softmax(model(inputs), -1).gather(-1, ids)[..., 0]
    return -picked, ((inputs % 3) * (targets >= 0)).float()
"""
GROUPS = 'optim.groups=[{params=["*.mlp"], optimizer="sgd", lr=0.1}, {params=["pos*"], lr=0.03}]'


def run_both(program, count, ranks):
    """In this process, and then as so many ranks."""
    exec(PRELUDE.removeprefix(NO_PLOT) + program, {})
    return succeeds(**ranks(count, f"{PRELUDE}{program}\nraise SystemExit"))


def assert_same_checkpoint(run, reference):
    got, expected = (load_file(Path(x, checkpoint.LAST)) for x in (run, reference))
    assert {k: (x.shape, x.dtype) for k, x in got.items()} == {
        k: (x.shape, x.dtype) for k, x in expected.items()
    }
    for name in expected:
        if name.startswith("optim."):
            error = np.linalg.norm(got[name] - expected[name])
            assert error <= 1e-3 * np.linalg.norm(expected[name]), name


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=slow), pytest.param(4, marks=slow)])
def test_ranks_follow_one_and_each_holds_its_share(count, on_cpu, ranks):
    program = """
for name in "adamw", "muon", "normuon":
    run(name, f"optim.name={name}", "model.layers=3", "optim.lr=3e-3", "optim.clip=0.3")
"""
    out = run_both(program, count, ranks)
    assert out.count(f"ranks    {count}, with a sharded optimizer") == 3
    for name in "adamw", "muon", "normuon":
        assert_follows(f"{name}-{count}", f"{name}-1")
        assert_same_checkpoint(f"{name}-{count}", f"{name}-1")
        assert min(line["grad_norm"] for line in lines(f"{name}-1")[:5]) > 0.3  # so it was clipped
        held = [int(Path(f"{name}-{count}.{rank}").read_text()) for rank in range(count)]
        whole = int(Path(f"{name}-1.0").read_text())
        assert sum(held) == whole and max(held) < 1.1 * whole / count


@slow
def test_groups_frozen_weights_and_a_users_parts(on_cpu, ranks):
    program = f"""{USERS_PARTS}
run("groups", {GROUPS!r})
run("frozen", 'model.freeze=["token_embedding", "*.attention"]', "optim.name=muon")
run("experts", "model.experts=4", "optim.name=muon", "train.accumulate=2", "train.batch=7")
run("rule", "optim.lr=3e-3", optimizer=Factored)
run("gappy", "optim.name=muon", model=Gappy)
run("objective", objective=weighted)
def regroup(trainer):
    if trainer.steps == 5:
        trainer.config.optim.groups = ({{"params": ["*.mlp"], "lr": 0.003}},)
run("regrouped", callback=regroup)
"""
    out = run_both(program, 3, ranks)
    assert out.count("with a sharded optimizer") == 7
    for name in "groups", "frozen", "experts", "rule", "gappy", "objective", "regrouped":
        assert_follows(f"{name}-3", f"{name}-1")
        assert_same_checkpoint(f"{name}-3", f"{name}-1")


@slow
def test_two_ranks_give_the_bits_of_an_all_reduce(on_each, ranks):
    """A sum of two has only one order, and without clipping the norm changes nothing. This covers
    the 16-bit copies, and in fp16 the steps that overflow. On one GPU, the two ranks share it."""
    program = """
optim.loss_scale.FIRST = 2.0**22
for precision in "fp32", "bf16", "fp16":
    for shard in "true", "false":
        keys = f"compute.precision={precision}", f"compute.shard={shard}", "optim.clip=0"
        run(precision + shard, *keys, "model.width=128", "optim.lr=1e-3", "train.steps=10")
"""
    succeeds(**ranks(2, f"{PRELUDE}{program}\nraise SystemExit"))
    for precision in "fp32", "bf16", "fp16":
        assert bits(f"{precision}true-2") == bits(f"{precision}false-2")
    overflows = [[x["overflows"] for x in lines(f"fp16{shard}-2")] for shard in ("true", "false")]
    assert overflows[0] == overflows[1] and 0 < overflows[0][-1] < 8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_two_ranks_that_share_a_gpu_follow_one(name, on_cpu, ranks):
    program = f"run('run', 'optim.name={name}', 'compute.device=cuda', 'optim.lr=3e-3')"
    assert "with a sharded optimizer" in run_both(program, 2, ranks)
    assert_follows("run-2", "run-1")


@slow
def test_a_checkpoint_continues_under_any_number_of_ranks(on_cpu, ranks):
    keys = "optim.name=muon", "model.layers=2", "compute.shard=true"
    train("tiny.toml", "run.dir=one", *keys)
    succeeds("tiny.toml", "run.dir=many", "train.steps=5", *keys, **ranks(2))
    train("many", "train.steps=10")
    succeeds("many", "train.steps=15", **ranks(4))
    succeeds("many", "train.steps=20", **ranks(3))
    assert_follows("many", "one")
    assert_same_checkpoint("many", "one")


@slow
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_signal_to_one_rank_loses_nothing_that_was_saved(name, on_cpu, ranks):
    """The rank that is killed spends most of its time sending its state."""
    keys = "compute.shard=true", f"train.save_every={1 if name == 'SIGKILL' else 0}"
    with started("tiny.toml", "run.dir=run", FOREVER, *keys, **ranks(2)) as process:
        runs.wait_until(lambda: logged("run") >= 3, process)
        os.kill(pid_of_rank(process, 1), getattr(signal, name))
        result = runs.finished(process)
    step = checkpoint.load(Path("run", checkpoint.LAST)).step
    assert (result.returncode == 0) == (name == "SIGTERM")
    assert step >= logged("run") - (name == "SIGKILL")
    train("tiny.toml", "run.dir=one", f"train.steps={step}")
    assert_same_checkpoint("run", "one")
    assert train("run", f"train.steps={step + 1}").steps == step + 1


@slow
def test_a_hook_that_raises_on_one_rank_saves_the_state_of_all(on_cpu, ranks):
    """Rank 0 is by then inside the callback, waiting for the other's part of the state."""
    program = """
fails = lambda trainer: (trainer.world.rank, trainer.steps) == (1, 3)
run("run", callback=lambda t: 1 / 0 if fails(t) else t.optimizer.state_dict() and None)
"""
    result = command(**ranks(2, PRELUDE + program))
    assert result.returncode and "rank 1 raised ZeroDivisionError" in result.stderr
    train("tiny.toml", "run.dir=one", "train.steps=3")
    assert_same_checkpoint("run-2", "one")


@slow
def test_what_auto_shards(on_cpu, ranks):
    program = """
from xtrain.trainer import Trainer
class Own(optim.Optimizer):
    def update(self, scale):
        self.apply(lambda w, g, lr: w - lr * g, [], self.lr)
class Noisy(optim.SGD):
    def rule(self, weight, *rest):
        return super().rule(weight, *rest) + 1e-7 * xtrain.randn(weight.shape)
def choice(*keys, **parts):
    try:
        trainer = Trainer(xtrain.load_config("tiny.toml", keys), **parts)
    except xtrain.XtrainError as error:
        return str(error)
    trainer.step()
    has_grads = any(p.grad is not None for p in trainer.model.parameters())
    assert has_grads != trainer.is_sharded
    return [trainer.is_sharded, trainer.memory.held, *trainer.remarks]
large = "model.width=320"
choices = {
    "small": choice(), "large": choice(large), "off": choice(large, "compute.shard=false"),
    "callback": choice(large, callback=lambda trainer: None), "own": choice(large, optimizer=Own),
    "noisy": choice(large, optimizer=Noisy), "asked": choice("compute.shard=true", optimizer=Own),
}
pathlib.Path(str(parallel.world().rank)).write_text(json.dumps(choices))
run("timed", "train.minutes=0.02")  # which also times a save
raise SystemExit
"""
    succeeds(**ranks(2, PRELUDE + program))
    for rank in "01":
        found = json.loads(Path(rank).read_text())
        assert [name for name, (is_sharded, *_) in found.items() if is_sharded is True] == ["large"]
        assert found["large"][1] == pytest.approx(3 / 4 * found["off"][1], rel=0.03)
        assert "not sharded: Own has its own `update`" in found["own"][2]
        assert "not sharded: Noisy's rule draws random numbers" in found["noisy"][2]
        assert found["asked"].startswith("compute.shard = true, but Own has its own `update`")


# ---- In one process ----


def as_rank(rank, size):
    world = parallel.World()
    world.rank, world.size = rank, size
    return world


@pytest.mark.parametrize("size", [2, 5, 8, 64])
def test_the_parts_cover_the_weights_once_and_are_about_equal(size):
    model = GPT2(ModelConfig(layers=20, heads=2, width=16, context=16, vocab_size=4000))
    with new_shards.using(lambda flat: sharding.RankShards(flat, as_rank(1, size), "mpi")):
        optimizer = optim.Muon(model)
    owners, loads = np.zeros(optimizer.weights.size), np.zeros(size)
    for parts in optimizer.shards.cuts:
        for rank, part in enumerate(parts):
            owners[part] += 1
            loads[rank] += part.stop - part.start
    assert (owners == 1).all() and np.ptp(loads) <= 16 * 64  # the largest of Muon's matrices


class Normalized(optim.SGD):
    def rule(self, weight, grad, state, hyper):
        return weight - hyper.lr * grad / (grad * grad).mean().sqrt()


class NormalizedEach(Normalized):
    layout = "each"


class Cautious(optim.SGD):
    def rule(self, weight, grad, state, hyper):
        state["momentum"] = 0.9 * state["momentum"] + grad
        agrees = (state["momentum"] * grad > 0).float()
        return weight - hyper.lr * state["momentum"] * agrees / agrees.mean()


class Remembering(optim.AdamW):
    def __init__(self, model):
        super().__init__(model)
        self.total = ops.zeros(())


class Stepping(optim.AdamW):
    def step(self, *args):
        super().step(*args)


class Slower(optim.Muon):
    def __init__(self, model):
        super().__init__(model)
        self.factor = 0.5

    def rule(self, weight, grad, state, hyper):
        return super().rule(weight, grad, state, hyper._replace(lr=self.factor * hyper.lr))


@pytest.mark.parametrize(
    "kind, obstacle",
    [
        (Normalized, "lets one weight affect another's update"),
        (Cautious, "lets one weight affect another's update"),
        (Remembering, "keeps `total` outside the state"),
        (Stepping, "has its own `step`"),
        (NormalizedEach, ""),
        (Slower, ""),
    ],
)
def test_which_optimizers_can_be_sharded(kind, obstacle):
    model = GPT2(ModelConfig(layers=1, heads=2, width=16, context=16, vocab_size=64))
    optimizer = kind(model)
    before = optimizer.weights.copy()
    found = sharding.obstacle(optimizer)
    assert obstacle in found and bool(found) == bool(obstacle)
    assert (optimizer.weights == before).all() and optimizer.steps_begun == 0


def test_a_groups_rule_is_tried_too():
    optimizer = optim.AdamW(nn.Linear(16, 16), OptimConfig())
    optim.set_groups(optimizer, [{"params": ["weight"], "optimizer": Normalized}])
    assert sharding.obstacle(optimizer).startswith("Normalized's rule")


def test_the_estimate_of_memory_counts_a_share_of_the_state(on_cpu):
    """For 100 million weights: 28 bytes each, of which 8 are state, and 12 are a save's copies."""
    config = load_config("tiny.toml", ["model.width=1024", "model.layers=8", "model.vocab_size=64"])
    with pytest.raises(XtrainError, match=r"more than 2\.6 GiB"):
        memory.Budget(config, 1, int(2.5 * memory.GIB), True, shards=1)
    with pytest.raises(XtrainError, match=r"more than 2\.1 GiB"):
        memory.Budget(config, 1, 2 * memory.GIB, True, shards=4)
    memory.Budget(config, 1, int(2.5 * memory.GIB), True, shards=4)


def test_one_process_is_not_sharded(on_cpu, capsys):
    assert not train("tiny.toml", "compute.shard=true", "train.steps=1").is_sharded
    assert "compute.shard" in capsys.readouterr().out


# ---- NCCL ----


class Addresses:
    """In the place of a GPU's array. Its addresses count elements."""

    def __init__(self, ptr, size):
        self.ptr, self.size, self.stream = ptr, size, "stream"

    def __getitem__(self, part):
        return Addresses(self.ptr + part.start, part.stop - part.start)


class Recorder(list):
    """In the place of the library."""

    DataType, RedOp = types.SimpleNamespace(Float32=7), types.SimpleNamespace(Sum=0)

    def __getattr__(self, name):
        return lambda *args: self.append((name, *args))


def test_the_calls_that_nccl_gets_from_several_ranks():
    """NCCL works in place if a rank's own part lies `rank * count` elements into the whole."""
    equal, unequal = [slice(0, 4), slice(4, 8), slice(8, 12)], [slice(12, 15), slice(15, 15)]
    cuts, x = [equal, [*unequal, slice(15, 20)]], Addresses(100, 20)
    for rank in range(3):
        world, calls = as_rank(rank, 3), Recorder()
        world.nccl = calls, "comm"
        world.reduce_scatter(x, cuts, "nccl")
        world.all_gather(x, cuts, "nccl")
        assert calls == [
            ("group_start",),
            ("reduce_scatter", 100, 100 + 4 * rank, 4, 7, 0, "comm", "stream"),
            ("reduce", 112, 112, 3, 7, 0, 0, "comm", "stream"),
            ("reduce", 115, 115, 5, 7, 0, 2, "comm", "stream"),
            ("group_end",),
            ("group_start",),
            ("all_gather", 100 + 4 * rank, 100, 4, 7, "comm", "stream"),
            ("broadcast", 112, 112, 3, 7, 0, "comm", "stream"),
            ("broadcast", 115, 115, 5, 7, 2, "comm", "stream"),
            ("group_end",),
        ]


@slow
def test_a_sharded_step_is_captured(on_cpu, cuda, monkeypatch):
    """With a stand-in for the library. One rank has nothing to send, so no bit may change."""
    calls = Recorder()
    monkeypatch.setitem(vars(parallel.world()), "nccl", (calls, "comm"))
    keys = ["compute.device=cuda", "compute.graph=true", "model.context=4"]
    plain = Trainer(load_config("tiny.toml", keys))
    keys += ["compute.all_reduce=nccl", "compute.shard=true"]
    sharded = Trainer(load_config("tiny.toml", keys))
    for _ in range(3):
        plain.step()
        sharded.step()
        assert sharded.metrics() == plain.metrics()
    assert sharded.replay.captured
    assert [call[0] for call in calls].count("all_gather") == 2 * len(sharded.optimizer.buckets)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["adamw", "muon"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_nccl_with_one_rank_changes_no_bit(precision, name, on_cpu):
    pytest.importorskip("nccl.bindings")
    keys = ["compute.device=cuda", "compute.graph=true", f"compute.precision={precision}"]
    keys += [f"optim.name={name}"]
    train("tiny.toml", "run.dir=plain", *keys)
    keys += ["compute.all_reduce=nccl", "compute.shard=true"]
    trainer = train("tiny.toml", "run.dir=nccl", *keys)
    assert trainer.is_sharded and trainer.replay.captured
    assert bits("nccl") == bits("plain") and lines("nccl") == lines("plain")


@pytest.mark.gpu
def test_nccl_takes_unequal_parts_inside_a_graph():
    """One rank's parts are always equal, so an empty one is added."""
    pytest.importorskip("nccl.bindings")
    world, cuts = parallel.world(), [[slice(0, 8)], [slice(8, 24), slice(24, 24)]]

    def send(x):
        world.reduce_scatter(x, cuts, "nccl")
        world.all_gather(x, cuts, "nccl")
        return x

    with xtrain.use(device="cuda", graph=True):
        replay = backend.replay(send)
        for values in np.arange(72, dtype=np.float32).reshape(3, 24):
            assert (backend.to_numpy(replay(values)) == values).all()
        assert replay.captured
