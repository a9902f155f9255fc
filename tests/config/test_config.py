import json
import re
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from docs.tools.reference import accepted
from tests.support.runs import ROOT
from xtrain.config import (
    Config,
    ModelConfig,
    OptimConfig,
    RunConfig,
    TrainConfig,
    apply_overrides,
    config_from_dict,
    config_to_dict,
    config_to_toml,
    load_config,
)
from xtrain.config.parsing import read_toml, types_of
from xtrain.errors import XtrainError

DEFAULTS = {f"{s}.{k}": v for s, keys in config_to_dict(Config()).items() for k, v in keys.items()}
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "my.toml"

    def saved(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return saved


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("train.steps", "1e3", 1000),
        ("train.steps", "2_000", 2000),
        ("optim.lr", "1", 1.0),
        ("optim.lr", ".5", 0.5),
        ("optim.betas", "0.9,0.95", (0.9, 0.95)),
        ("optim.betas", "[0, 0.95]", (0.0, 0.95)),
        ("optim.betas", "(0.9, 0.95)", (0.9, 0.95)),
        ("model.tied", "False", False),
        ("compute.graph", "TRUE", True),
        ("compute.fused", "0", False),
        ("compute.fused", "Auto", "auto"),
        ("train.accumulate", "4", 4),
        ("compute.device", "CPU", "cpu"),
        ("compute.device", '"cpu"', "cpu"),
        ("data.path", r"C:\new\my text.txt", r"C:\new\my text.txt"),
        ("data.path", "https://example.org/a?b=c", "https://example.org/a?b=c"),
        ("run.dir", "1.10", "1.10"),
        ("run.dir", "007", "007"),
        ("run.dir", "2030-01-02", "2030-01-02"),
    ],
)
def test_ordinary_spellings(key, typed, value, saved):
    section, name = key.split(".")
    path = saved(f"[{section}]\r\n{name} = {typed}  # why\r\n", "utf-8-sig")
    for config in (load_config(path), apply_overrides(Config(), [f"{key}={typed}"])):
        assert repr(getattr(getattr(config, section), name)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        '"""\na = b\n[train]\nc = False # why\n"""',
        "'''a = b\nc = C:\\new\n'''",
        '"""\na = \\"""\nb = c""""',
        '[ # a = b\n[1],\n"a = b",\n{a = 1},\n"""\nb = c\n""",\n]',
        '{a = [\n1], b = """\nc = d\n"""}',
        '"a # b" # """',
        "0x10",
    ],
    ids=range(7),
)
def test_toml_between_bare_values_stays_as_it_is(value, saved):
    path = saved(f'a.before = a[1 """\nvalue = {value}\n  after=.5\t# it\'s a = b\n')
    bare = {"a": {"before": 'a[1 """'}, "after": ".5"}
    assert read_toml(path) == tomllib.loads(f"value = {value}") | bare


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.stpes=1", "'train.stpes': did you mean train.steps"),
        ("train.lr=1", "did you mean optim.lr"),
        ("vocab_size=1", "did you mean data.vocab_size or model.vocab_size"),
        ("run.colour=1", "expected one of run.dir"),
        ("train.steps", "expected section.key=value"),
        ("train.steps=1.5", "train.steps = '1.5': expected a whole number, at least 1"),
        ("optim.lr=0,001", "optim.lr = '0,001': expected a number"),
        ("optim.betas=0.9", "two values"),
        ("model.dropout=1", "below 1"),
        ("model.width=130", r"model.width = 130: expected a multiple of model.heads \(4\)"),
        ("model.kv_heads=2", "llama"),
        ("model.family=llama model.kv_heads=3", "a divisor"),
        ("model.family=llama model.width=12", "even"),
        ("model.family=llama model.bias=true", "gpt2"),
        ("model.experts=1", "model.active_experts = 2"),
        ("train.accumulate=17", "train.batch"),
        ("compute.device=gpu", '"cpu" or "cuda"'),
        ("data.vocab_size=256", "at least 257"),
        ("data.encoding=base64", "a text encoding"),
        ("data.sha256=abc", "64 hex digits"),
        ("data.path=", "data.path"),
        ("train.prompt=\udcff", "train.prompt"),
    ],
)
def test_errors_name_the_cause(overrides, message):
    with pytest.raises(XtrainError, match=message):
        apply_overrides(Config(), overrides.split())


@pytest.mark.parametrize("key", [k for k, v in DEFAULTS.items() if type(v) in (int, float)])
def test_every_number_has_edges(key):
    for value in ["nan", "inf", "-1", "1e99", "9" * 5000, "true", ""]:
        with pytest.raises(XtrainError, match=key):
            apply_overrides(Config(), [f"{key}={value}"])


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("[train]\nsteps = 5", "utf-16", "UTF-8"),
        ("[train]\nsteps = 5\nsteps = 6\n", "utf-8", "line 3"),
        ('[data]\npath = "C:\\Users"\n', "utf-8", "single quotes"),
        ('[data]\npath = "C:\\new"\n', "utf-8", "single quotes"),
        ("[trian]\nsteps = 5", "utf-8", "did you mean train.steps"),
        ("a = " + "[" * 9999, "utf-8", "not valid TOML"),
        ("#" * (2**20 + 1), "utf-8", "too large"),
        ("[run]\ndir = a\ndir = b\n", "utf-8", "overwrite.*line 3.*'dir = b'"),
        ("[run]\nseed = 007\ndir = a#b\n", "utf-8", "line 3.*'dir = a#b'"),
        ("[run]\ndir = it's\n", "utf-8", "line 2"),
        ("[run]\ndir = “a”\n", "utf-8", "line 2"),
        ("[run]\ndir =\n", "utf-8", "line 2"),
        ("[optim]\nbetas = [.9, .95]\nlr = .5\n", "utf-8", "line 2"),
        ('[train]\nprompt = """\na = b # C:\\dir\n"""', "utf-8", "line 3"),
        ("First Citizen: [aside]\n" * 40_000, "utf-8", "line 1,"),
    ],
    ids=range(15),
)
def test_bad_files(text, encoding, message, saved):
    with pytest.raises(XtrainError, match=message):
        load_config(saved(text, encoding))


def test_presets_and_override_order(tmp_path, monkeypatch):
    monkeypatch.setattr("xtrain.config.loading.PRESETS", {"small": tmp_path / "small.toml"})
    (tmp_path / "small.toml").write_text("[model]\nlayers = 2\nwidth = 64")
    config = load_config("small", ["model.heads=3", "--model.width=33"])
    assert config.model == ModelConfig(layers=2, heads=3, width=33)
    with pytest.raises(XtrainError, match="did you mean small"):
        load_config("smal")


def test_built_from_python():
    assert TrainConfig(steps=1e3, batch=np.int64(4)) == TrainConfig(steps=1000, batch=4)
    assert RunConfig(dir=Path("a")).dir == "a"
    assert OptimConfig(lr=1e-5).final_lr == 1e-5 and OptimConfig().final_lr == 1e-4
    with pytest.raises(XtrainError, match="model.layers = 0"):
        ModelConfig(layers=0)
    with pytest.raises(XtrainError, match="expected a TrainConfig"):
        Config(train={"steps": 5})


@seeded
@given(st.text() | st.text("\"'\\\r\n\t #=[]\ufeff\x7f\x00False"))
def test_any_text_survives(saved, text):
    config = apply_overrides(Config(), [f"train.prompt={text}"])
    assert config.train.prompt == text
    assert load_config(saved(config_to_toml(config))) == config
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config)))) == config


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()


@seeded
@given(st.sampled_from(list(DEFAULTS)), scalars | st.lists(scalars, max_size=3))
def test_any_value_is_kept_or_refused(saved, key, value):
    section, name = key.split(".")
    for build in (
        lambda: config_from_dict({section: {name: value}}),
        lambda: config_from_dict({section: value}),
        lambda: config_from_dict(value),
        lambda: load_config(saved(f"{key} = {value}")),
    ):
        config = Config()
        with suppress(XtrainError):
            config = build()
        assert load_config(saved(config_to_toml(config))) == config


def test_the_reference_lists_every_key_with_its_default_and_range():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+\.\w+) = (.*?)` \| .+<br>Accepts (.*)\. \|$", page, re.MULTILINE)
    assert [key for key, _, _ in rows] == list(DEFAULTS)
    for key, default, accepts in rows:
        section, name = key.split(".")
        assert config_from_dict(tomllib.loads(f"{key} = {default}")) == Config(), key
        assert accepts == accepted(types_of(types_of(Config)[section])[name]), key
