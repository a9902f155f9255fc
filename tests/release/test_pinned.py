"""The last release's results, names and stored runs."""

import json
import pkgutil
import shutil

import pytest

import xtrain
from tests.release import batches, jobs
from tests.support import runs
from xtrain.evaluate import evaluate
from xtrain.pretrained import load_model
from xtrain.train import train

PINNED = json.loads(jobs.PINNED.read_text("utf-8"))
NAMES = {
    "xtrain": "Config Op Tensor XtrainError arange bfloat16 float16 float32 float64 gradcheck "
    "int32 load_config manual_seed no_grad ones recompute tensor use zeros",
    "xtrain.backend": "elementwise empty full launch matmul reduce",
    "xtrain.blas": "BlasError MatmulPlan NoAlgorithmError View gemm gemm_batched gemm_grouped "
    "gemm_strided_batched",
    "xtrain.chat": "Chat",
    "xtrain.config": "Config DataConfig ModelConfig OptimConfig apply_overrides load_config",
    "xtrain.data": "Corpus Split Tokenizer chat_prompt prepare read_text windows",
    "xtrain.errors": "XtrainError",
    "xtrain.evaluate": "evaluate",
    "xtrain.export": "export",
    "xtrain.generate": "Completion KeptCache generate generate_batch generate_ids",
    "xtrain.harness": "XtrainLM",
    "xtrain.models": "GPT2 KVCache Llama build_model",
    "xtrain.models.padding": "token_weights",
    "xtrain.nn": "Dropout Embedding LayerNorm Linear Module Parameter RMSNorm Sequential normal",
    "xtrain.ops": "abs amax arange argmax attention cat chunk clamp combine cos count_choices "
    "cross_entropy cumsum dispatch dropout embedding exp expand flatten gather gelu grouped_linear "
    "layer_norm linear log log_softmax logsumexp masked_fill maximum mean minimum ones permute pow "
    "relu reshape rms_norm rotate route rsqrt sigmoid silu sin softmax softplus split sqrt squeeze "
    "stack sum swiglu tanh topk tril triu unsqueeze var where zeros",
    "xtrain.optim": "SGD AdamW Muon Optimizer learning_rate set_groups",
    "xtrain.pretrained": "load_model",
    "xtrain.train": "train",
    "xtrain.trainer": "Trainer",
}
METHODS = (
    "T abs amax argmax backward bool chunk clamp clone contiguous cos cumsum data detach dim dtype "
    "exp expand flatten float gather gelu grad item log log_softmax logsumexp long masked_fill max "
    "maximum mean min minimum ndim numel numpy permute pow relu reshape rsqrt shape sigmoid silu "
    "sin size softmax softplus split sqrt squeeze sum tanh to tolist topk transpose tril triu "
    "type_as unsqueeze var view where"
)


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XTRAIN_CPU", "numpy")
    jobs.write_inputs()


@pytest.mark.parametrize("module", NAMES)
def test_the_names_that_the_manual_shows(module):
    found = pkgutil.resolve_name(f"{module}:")
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


def test_the_methods_that_the_manual_shows():
    assert [name for name in METHODS.split() if not hasattr(xtrain.ones(1), name)] == []


@pytest.mark.parametrize("name", jobs.CPU_RUNS)
def test_losses(name, inputs, monkeypatch):
    batches.feed(monkeypatch)
    # Another processor's BLAS adds in another order, which can tip a rounding to 16 bits.
    tolerance = 2e-3 if "16" in name else 2e-5
    assert jobs.losses(name) == pytest.approx(PINNED["losses"][name], rel=tolerance)


@pytest.mark.parametrize("name", jobs.CORPORA)
def test_token_shards(name, inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_CACHE", str(tmp_path / "cache"))
    assert jobs.shard_hashes(name) == PINNED["shards"][name]


@pytest.mark.parametrize("name", jobs.GPU_RUNS)
def test_no_more_kernel_launches(name, inputs):
    pytest.importorskip("numba_cuda")
    for work, count in jobs.launches(name).items():
        assert 0 < count <= PINNED["launches"][name][work], work


@pytest.mark.parametrize(("version", "loss"), [(1, 2.9997968), (2, 2.9961053)])
def test_a_stored_run_opens(version, loss, on_cpu):
    model, tokenizer = load_model(runs.ROOT / f"tests/fixtures/run-format-{version}")
    assert evaluate(model, tokenizer, "text.txt")["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_stored_run_with_a_frozen_base_continues(on_cpu, no_plot, monkeypatch):
    batches.feed(monkeypatch)
    shutil.copytree(runs.ROOT / "tests/fixtures/run-format-2", "run")
    train("run", "data.path=text.txt", "train.steps=24", "train.log_every=1")
    losses = [line["loss"] for line in runs.lines("run")[2:]]
    assert losses == pytest.approx([2.899958, 2.955788, 2.99122, 3.115544], abs=1e-5)
