"""The checkpoint file: its documented layout, and what becomes of one that is not as written."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from tests.support import runs
from xtrain import XtrainError, checkpoint
from xtrain.data import Tokenizer
from xtrain.train import train

OLD = runs.ROOT / "tests/fixtures/run-format-1/checkpoint.safetensors"
TENSORS = load_file(OLD)
with safe_open(OLD, "numpy") as _file:
    METADATA = _file.metadata()
CONFIG = json.loads(METADATA["config"])
seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def forge(path, tensors=TENSORS, **changes):
    """A file with a right checksum, so that what it says is looked at."""
    metadata = {key: value for key, value in (METADATA | changes).items() if value is not None}
    save_file(tensors, path, metadata | {"crc32": checkpoint.checksum(metadata, tensors)})
    return path


def config_with(section, **values):
    return json.dumps(CONFIG | {section: CONFIG[section] | values})


def test_the_layout_is_as_documented(tmp_path):
    checkpoint.save(path := tmp_path / "new.safetensors", checkpoint.load(OLD))
    with safe_open(path, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(path)
    manual = (runs.ROOT / "docs/formats.md").read_text("utf-8")
    assert all(f"| `{key}` |" in manual for key in metadata)
    assert (metadata["format_version"], metadata["step"], metadata["own"]) == ("1", "20", "[]")
    weights = [name.removeprefix("model.") for name in tensors if name.startswith("model.")]
    kinds = ("model", "optim.mean", "optim.square")
    assert tensors.keys() == {f"{kind}.{name}" for kind in kinds for name in weights}
    assert all(x.dtype == np.float32 and (x == TENSORS[name]).all() for name, x in tensors.items())
    crc = metadata.pop("crc32")
    text = "".join(key + value for key, value in sorted(metadata.items())).encode()
    data = b"".join(name.encode() + tensors[name].tobytes() for name in sorted(tensors))
    assert int(crc, 16) == zlib.crc32(text + data)


def test_integer_and_bool_buffers_are_stored_exactly_in_format_3(tmp_path):
    buffers = {"count": np.array(2**60 + 1), "seen": np.array([True]), "ids": np.int32([2**24 + 1])}
    saved = checkpoint.load(OLD)
    saved.weights |= buffers
    saved.buffers = buffers
    checkpoint.save(path := tmp_path / "new.safetensors", saved)
    with safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "3"
    for name, x in buffers.items():
        np.testing.assert_array_equal(checkpoint.load(path).weights[name], x, strict=True)


@pytest.mark.parametrize(
    "changes, message",
    [
        (
            {"format_version": "4", "config": "new"},
            "format version 4, and this xtrain reads up to 3",
        ),
        ({"format_version": None}, "not an xtrain checkpoint"),
        ({"step": "-1"}, "damaged"),
        ({"step": None}, "damaged: its metadata has no 'step'"),
        ({"seconds": "NaN"}, "damaged"),
        ({"val_loss": '"low"'}, "damaged"),
        ({"config": "[" * 100_000}, "damaged"),
        ({"config": config_with("model", width=1 << 20, layers=1024)}, "damaged: it describes"),
        ({"config": config_with("model", experts=1024)}, "damaged: it describes"),
        ({"config": config_with("model", width=1 << 20), "own": '["model"]'}, "custom model"),
        ({"tokenizer": Tokenizer.from_bytes().to_json()}, "257 tokens, and its model only 64"),
        ({"tensors": {"model.x": np.zeros(9, np.int8)}}, "not float32"),
        ({"tensors": {}}, "damaged: it describes"),
    ],
)
def test_refusals(changes, message, tmp_path):
    with pytest.raises(XtrainError, match=message):
        checkpoint.load(forge(tmp_path / "x.safetensors", **changes))


def test_a_huge_header_is_not_read(tmp_path):
    with (path := tmp_path / "x.safetensors").open("wb") as file:
        file.write((200_000_000).to_bytes(8, "little"))
        file.truncate(200_000_008)
    with pytest.raises(XtrainError, match="damaged"):
        checkpoint.load(path)


def test_weights_that_are_not_finite_replace_nothing(tmp_path):
    saved = checkpoint.load(shutil.copy(OLD, tmp_path))
    saved.optimizer["mean.final_norm.weight"] = np.full(16, np.inf, np.float32)
    with pytest.raises(XtrainError, match="diverged at step 20"):
        checkpoint.save(tmp_path / OLD.name, saved)
    assert runs.contents(tmp_path) == {tmp_path / OLD.name: OLD.read_bytes()}


@settings(seeded, max_examples=300)
@given(st.randoms(use_true_random=True))
def test_no_flipped_bit_is_taken_for_whole(tmp_path, rng):
    content = bytearray(OLD.read_bytes())
    header = 8 + int.from_bytes(content[:8], "little")
    content[rng.randrange(rng.choice([header, len(content)]))] ^= 1 << rng.randrange(8)
    (path := tmp_path / "x.safetensors").write_bytes(content)
    try:
        found = checkpoint.load(path)
    except XtrainError:
        return
    assert found.weights.keys() | found.optimizer.keys() == {n.partition(".")[2] for n in TENSORS}
    assert len(found.weights) + len(found.optimizer) == len(TENSORS) and found.step == 20


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
    | st.sampled_from([0, 1, 2, 3, 1 << 20, 10**9, 1e300, "llama", "muon", "model"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)  # fmt: skip
keys = [(section, key) for section in ("model", "optim", "data") for key in CONFIG[section]]
entry = st.tuples(st.sampled_from(sorted(METADATA)), values.map(json.dumps) | st.text() | st.none())
setting = st.builds(
    lambda key, value: ("config", config_with(key[0], **{key[1]: value})),
    st.sampled_from(keys),
    values,
)


@settings(seeded, max_examples=200)
@given(entry | setting, st.none() | st.sampled_from(sorted(TENSORS)))
def test_any_metadata_continues_or_is_refused(on_cpu, no_plot, change, dropped):
    """With no config.toml beside it, the checkpoint's own config is the run's."""
    shutil.rmtree("run", ignore_errors=True)
    Path("run").mkdir()
    tensors = {name: x for name, x in TENSORS.items() if name != dropped}
    forge(Path("run", OLD.name), tensors, **dict([change]))
    try:
        trainer = train("run", "data.path=text.txt", "compute.device=cpu", "train.steps=21")
    except XtrainError:
        return
    assert dropped is None and checkpoint.load(Path("run", OLD.name)).step == trainer.steps == 21
