"""`xtrain info --check`: each fast path that this machine would use, against the reference.

Three small models are trained for a few steps in plain NumPy. Then the fast paths are turned on one
after another, and the same steps are repeated. So the first results that differ show which key to
turn off, whichever kernel is at fault.
"""

import dataclasses
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from xtrain import backend
from xtrain.autograd import no_grad
from xtrain.backend.settings import Settings
from xtrain.backend.types import bfloat16
from xtrain.config import ComputeConfig, Config, ModelConfig, OptimConfig, TrainConfig
from xtrain.data import Corpus, Split, Tokenizer
from xtrain.generate import generate_batch
from xtrain.tensor import tensor
from xtrain.trainer import Trainer

# Large enough for the kernels that real models get, since small arrays take other paths.
BATCH, CONTEXT, WIDTH = 8, 256, 256
STEPS = 3  # one is eager, one is captured, and one is replayed
TIMED_SECONDS = 0.1  # for each model
# The largest error that rounding explains, as a share of a result's norm.
TOLERANCES = {"fp32": 2e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 4e-2, "fp8": 0.3}
UPDATE_SLACK = 4  # Muon magnifies the weak directions of a gradient, and their errors with them
REFERENCE = ComputeConfig(
    device="cpu", cpu="numpy", precision="fp32", attention="batched", fused=False, graph=False
)
Results = dict[str, np.ndarray]


class FastPath(NamedTuple):
    name: str
    compute: ComputeConfig  # with this path on, and all those before it
    off: str  # the override that turns it off


@dataclasses.dataclass
class Outcome:
    path: FastPath
    error: float = 0.0  # the largest
    tokens_per_s: float = 0.0
    problem: str = ""  # empty if the path passed


def run(asked: ComputeConfig) -> Iterator[Outcome]:
    """It ends at the first failure, since every later path builds on that one."""
    expected: Results = {}
    for path in _fast_paths(asked):
        try:
            results, errors, tokens_per_s = _try_models(_configs(asked), path.compute)
        except Exception as error:  # a compiler, a driver and a library each have their own
            yield Outcome(path, problem=f"{type(error).__name__}: {error}")
            return
        expected = expected or results
        errors |= {name: _error(results[name], expected[name]) for name in expected}
        if problem := _too_large(errors, TOLERANCES[path.compute.precision]):
            yield Outcome(path, problem=problem)
            return
        yield Outcome(path, max(errors.values()), tokens_per_s)


def _too_large(errors: dict[str, float], tolerance: float) -> str:
    for name in sorted(errors, key=errors.__getitem__, reverse=True):
        allowed = UPDATE_SLACK * tolerance if name.endswith("update") else tolerance
        if errors[name] > allowed:
            return f"{name} has an error of {errors[name]:.2g}, and {allowed:g} is allowed"
    return ""


def _fast_paths(asked: ComputeConfig) -> Iterator[FastPath]:
    """From the reference to what was asked for, one key at a time."""
    goal = _settings(asked)
    compute = REFERENCE
    changes: list[tuple[str, str, str | bool]] = [("fusion", "fused", goal.fused)]
    if goal.device == "cpu":
        changes += [("compiled kernels", "cpu", goal.cpu)]
        changes += [(goal.precision, "precision", goal.precision)]
    else:
        compute = replace(compute, gemm="tiled")
        cublas = "tiled" if goal.gemm == "tiled" else "cublas"
        changes = [("GPU kernels", "device", "cuda"), ("cuBLAS", "gemm", cublas), *changes]
        changes += [(goal.precision, "precision", goal.precision)]
        attention = backend.attention_for(goal, head_size=64, dropout=False)
        if attention != "batched":
            changes += [(f"{attention} attention", "attention", asked.attention)]
        if goal.dtype == bfloat16:
            changes += [("our own GEMM", "gemm", asked.gemm)]
        changes += [("CUDA graphs", "graph", "auto" if goal.graph else False)]

    last = FastPath("NumPy, the reference", REFERENCE, off="")
    yield last
    for name, key, value in changes:
        off = f"compute.{key}={getattr(compute, key)}".lower()
        compute = replace(compute, **{key: value})
        if _settings(compute) != _settings(last.compute):
            last = FastPath(name, compute, off)
            yield last


def _settings(compute: ComputeConfig) -> Settings:
    return backend.choose(scales_loss=True, **asdict(compute))


def _configs(asked: ComputeConfig) -> dict[str, Config]:
    width = 4 * WIDTH if asked.precision == "fp8" else WIDTH  # smaller layers would stay in bf16
    shape = ModelConfig(layers=1, width=width, hidden=4 * width, context=CONTEXT, head_size=64)
    dropout = 0.0 if asked.attention == "cudnn" else 0.1  # cuDNN draws its own masks
    gpt2 = replace(shape, bias=True, dropout=dropout)
    llama = replace(shape, family="llama", head_size=128, kv_heads=2, qk_norm=True, softcap=15.0)
    # Each token goes to every expert, or a rounding could send it to another one.
    experts = replace(shape, family="llama", hidden=width, experts=2, active_experts=2)
    if asked.attention == "auto":
        experts = replace(experts, head_size=32)  # each size of head has its own kernels

    # With the usual eps, a gradient near 0 would move its weight a whole step in either direction.
    adamw = OptimConfig(name="adamw", lr=1e-3, eps=1e-3, warmup=0)
    train = TrainConfig(batch=BATCH, accumulate=1)
    return {
        "GPT-2": Config(model=gpt2, optim=adamw, train=train),
        "Llama": Config(model=llama, optim=replace(adamw, name="muon"), train=train),
        "the mixture of experts": Config(model=experts, optim=adamw, train=train),
    }


def _try_models(
    configs: dict[str, Config], compute: ComputeConfig
) -> tuple[Results, dict[str, float], float]:
    """What training gave, the errors of sampling, and the tokens that are trained in a second."""
    ids = np.random.default_rng(0).zipf(1.3, 4 * BATCH * CONTEXT) % 256  # as uneven as words are
    corpus = Corpus(Tokenizer.from_bytes(), Split(ids), None, fingerprint="", folder=Path())
    results: Results = {}
    errors: dict[str, float] = {}
    seconds = 0.0
    for model, config in configs.items():
        trainer = Trainer(replace(config, compute=compute), corpus=corpus)
        with backend.using(trainer.settings):
            results |= {f"in {model}, {name}": x for name, x in _train(trainer).items()}
            errors[f"in {model}, sampling"] = _sampling_error(trainer)
        seconds += _seconds_per_step(trainer)
    return results, errors, len(configs) * BATCH * CONTEXT / seconds


def _train(trainer: Trainer) -> Results:
    def weights() -> np.ndarray:
        return np.concatenate([p.numpy().ravel() for p in trainer.model.parameters()])

    before = weights()
    for _ in range(STEPS):
        trainer.step()
    results = {"the loss": np.array(trainer.metrics()["loss"]), "the update": weights() - before}
    for name, parameter in trainer.model.named_parameters():
        assert parameter.grad is not None
        results[f"the gradient of {name}"] = parameter.grad.numpy()
    return results


def _sampling_error(trainer: Trainer) -> float:
    """Decoding from the KV cache must give the probabilities that one pass over the text gives."""
    model, length = trainer.model, min(16, CONTEXT // 2)
    prompt = list(range(length))
    [sample] = generate_batch(
        model, None, [prompt], tokens=length, temperature=1, seed=0, logprobs=True
    )
    with no_grad():
        logits = model.eval()(tensor([prompt + sample.ids])).numpy().astype(np.float64)
    model.train()
    logits = logits[0, length - 1 : -1]  # (length, V)
    expected = logits[range(length), sample.ids] - np.log(np.exp(logits).sum(axis=1))
    uniform = -math.log(logits.shape[1])  # so new a model is near this, even if it is broken
    return _error(np.array(sample.logprobs) - uniform, expected - uniform)


def _seconds_per_step(trainer: Trainer) -> float:
    trainer.step()  # sampling may have made it capture its graph again
    trainer.step()
    trainer.metrics()  # this waits for the device
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < TIMED_SECONDS:
        trainer.step()
        steps += 1
    trainer.metrics()
    return (time.perf_counter() - began) / steps


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    return math.inf if math.isnan(error) else error
