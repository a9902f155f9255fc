"""The training command's failures: odd files, signals, kills, full disks and unusable GPUs."""

import gc
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.support import runs
from tests.support.runs import (
    FOREVER,
    NO_PLOT,
    TEXT,
    bits,
    command,
    contents,
    lines,
    logged,
    one_message,
    posix,
    refusal,
    started,
    succeeds,
    wait_until,
    words_of,
)
from xtrain import backend, checkpoint, load_config, sample
from xtrain.backend import hardware
from xtrain.config import config_to_toml
from xtrain.data import prepare
from xtrain.errors import quoted
from xtrain.run import report
from xtrain.train import main, train

pytestmark = pytest.mark.usefixtures("no_plot")
LAST = Path("run/checkpoint.safetensors")
CUDA_PACKAGES = ("numba_cuda", "nvmath")

# ---- Input ----


def test_files_as_they_are_saved_give_the_same_run(on_each):
    text, config = TEXT.replace("shop", "café"), Path("tiny.toml").read_text()
    Path("text.txt").write_text(text, "utf-8")
    train("tiny.toml", "run.dir=clean", "train.steps=2")
    Path("tiny.toml").write_text(config, "utf-8-sig", newline="\r\n")
    mixed = text.replace("\n", "\r\n", 9).replace(".\n\n", ".\r\r")
    for encoding in ("utf-8-sig", "cp1252", "utf-16"):
        Path("text.txt").write_bytes(mixed.encode(encoding))
        keys = ["tiny.toml", f"run.dir={encoding}", "train.steps=2"]
        if encoding != "utf-8-sig":
            message = refusal(*keys)
            assert "text.txt" in message and "data.encoding" in message
            keys.append(f"data.encoding={encoding}")
        main(keys)
        assert bits(encoding) == bits("clean")


@posix
def test_an_ascii_console_and_locale(on_each):
    Path("text.txt").write_text("Паром уходит с приливом. 潮が満ちる。\n" * 40, "utf-8")
    Path("tiny.toml").write_text(
        Path("tiny.toml").read_text().replace("sample_tokens = 0", 'prompt = "Паром"'), "utf-8"
    )
    plain = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    out = succeeds("tiny.toml", "run.dir=ascii", before=NO_PLOT, env=os.environ | plain)
    assert out.isascii() and "\\u041f\\u0430" in out
    train("tiny.toml", "run.dir=here")
    assert lines("ascii") == [pytest.approx(line) for line in lines("here")]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("tiny.toml data.path=empty.txt", ["empty.txt has 0 tokens", "at least 17"]),
        ("tiny.toml model.context=500", ["validation split", "has 170 tokens", "at least 501"]),
        ("tiny.toml model.context=2000", ["training split", "at least 2,001"]),
        ("tiny.toml data.path=nowhere", ["data.path: found no file"]),
        ("tiny.toml data.path=ids.bin data.tokenizer=byte", ["ids.bin", "300"]),
        ("tiny.toml model.vocab_size=5", ["model.vocab_size = 5", "at least the tokenizer's"]),
        ("tiny.toml optim.rl=1", ["optim.rl", "optim.lr"]),
        ("tiny.toml model.width=17", ["model.width = 17", "a multiple of model.heads (2)"]),
        ("tiny.toml train.steps 5", ["expected section.key=value"]),
        ("tiny.toml train.prompt=é train.sample_tokens=1", ["train.prompt", "U+00E9"]),
        ("tiny.toml compute.attention=flash", ["needs cuda and bf16"]),
        ("tiny.toml model.init=./nowhere", ["nowhere"]),
        ("tiny.toml run.dir=text.txt", ["text.txt is not a folder"]),
        ("tiny.toml run.dir=text.txt/a/b", ["text.txt is not a folder"]),
        pytest.param("tiny.toml run.dir=" + "x" * 300, ["too long"], marks=posix),
        ("tiny.toml run.dir=project", ["already holds config.toml"]),
        ("project", ["holds no run", "config.toml"]),
        ("weights.safetensors", ["not a config", "model.init="]),
        ("text.txt", ["not valid TOML"]),
        ("~nobody-at-all/x", ["unknown config file or preset"]),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(arguments, expected, on_each):
    Path("empty.txt").touch()
    Path("weights.safetensors").touch()
    np.full(999, 300, np.uint16).tofile("ids.bin")
    os.mkdir("project")
    shutil.copy("tiny.toml", "project/config.toml")
    before = contents("."), os.listdir()
    message = refusal(*arguments.split())
    assert all(words in message for words in expected), message
    assert (contents("."), os.listdir()) == before


def test_shards_of_another_tokenizer(on_each):
    shards = train("tiny.toml", "train.steps=1", "data.tokenizer=byte").corpus.folder
    train("tiny.toml", "run.dir=run", "train.steps=1")
    assert "another tokenizer" in refusal("run", f"data.path={shards}", "train.steps=2")


@posix
def test_a_read_only_folder(on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=1")
    for path in [*Path("run").iterdir(), Path("run")]:
        path.chmod(0o555)
    # Root may write anywhere, so it starts the command without that capability.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    if plain and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv for this")
    assert "run is read-only" in one_message(command("tiny.toml", "run.dir=run/a", launcher=plain))
    assert "cannot write run" in one_message(command("run", "train.steps=2", launcher=plain))


# ---- A stranger's folder ----


@pytest.mark.parametrize(
    "key", ["data.path", "data.val_path", "compute.tuning", "data.tokenizer", "model.init"]
)
def test_a_run_folder_cannot_choose_other_files(key, on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=1")
    train("tiny.toml", "run.dir=private", "train.steps=1")
    Path("private/tokenizer.json").write_text(checkpoint.load(LAST).tokenizer.to_json(), "utf-8")
    Path("private/diary.txt").write_text(Path("text.txt").read_text("utf-8")[1:], "utf-8")
    name = {"model.init": "", "data.tokenizer": "tokenizer.json"}.get(key, "diary.txt")
    choice = f"{key}={os.path.abspath(f'private/{name}')}"
    if key in ("data.tokenizer", "model.init"):
        LAST.unlink()  # or these would not be looked at
    config = load_config("run/config.toml", [choice, "train.steps=2"])
    Path("run/config.toml").write_text(config_to_toml(config), "utf-8")
    before = contents(".")
    assert refusal("run").endswith(f"add to the command: {quoted([choice])}")
    assert contents(".") == before
    assert train("run", choice).steps == 2


def test_a_run_folder_cannot_choose_where_to_write(on_cpu):
    train("tiny.toml", "run.dir=theirs", "train.steps=1")
    shutil.copytree("theirs", "run")
    before = contents("theirs")
    train("run", "train.steps=2")
    assert contents("theirs") == before and len(lines("run")) == 2


@posix
@pytest.mark.parametrize(
    "name",
    [
        "config.toml",
        "metrics.jsonl",
        "checkpoint.safetensors",
        "best.safetensors",
        "loss.png",
        ".lock",
        ".origin.json",
        "tensorboard",
    ],
)
def test_links_and_pipes_in_a_run_folder(name, on_cpu):
    train("tiny.toml", "run.dir=run", "train.steps=1")
    (path := Path("run", name)).unlink(missing_ok=True)
    path.symlink_to("../text.txt")
    assert f"{name} is a link that leads out" in refusal("run", "train.steps=2")
    assert Path("text.txt").read_text() == TEXT
    if name != "tensorboard":
        path.unlink()
        os.mkfifo(path)
        assert f"{name} is not a regular file" in refusal("run", "train.steps=2")


# ---- Clobbering and signals ----


def test_a_folder_that_holds_a_run(on_each):
    train("tiny.toml", "run.dir=run", "train.steps=1")
    before = contents("run")
    advice = one_message(command("tiny.toml", "run.dir=run")).partition("continue that run: ")[2]
    assert words_of(advice) == [sys.executable, "-m", "xtrain.train", "run"]
    assert "already holds" in refusal("run/config.toml")
    assert contents("run") == before


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_saves_at_a_step_boundary(name, on_each):
    default = f"{NO_PLOT}; import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"
    with started(
        "tiny.toml", "run.dir=run", FOREVER, "train.save_every=0", before=default
    ) as first:
        wait_until(lambda: logged("run") >= 3, first)
        first.send_signal(signal.SIGSTOP)  # or it would be far ahead when we have done
        assert "another process is training in run" in refusal("run")
        first.send_signal(getattr(signal, name))
        first.send_signal(signal.SIGCONT)
        result = runs.finished(first)
    step = checkpoint.load(LAST).step
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert ("Stopping after this step" in result.stderr) == (name == "SIGINT")
    assert f"Stopped and saved at step {step:,}." in result.stdout
    assert lines("run")[-1]["step"] == step
    main([*words_of(result.stdout.splitlines()[-1])[3:], f"train.steps={step + 3}"])
    train("tiny.toml", "run.dir=whole", f"train.steps={step + 3}")
    assert bits("run") == bits("whole") and lines("run") == lines("whole")


@posix
@pytest.mark.parametrize(
    "name, during",
    [
        ("SIGINT", "data.shards.write_manifest"),
        ("SIGTERM", "data.shards.write_manifest"),
        ("SIGINT", "run.folder.tidy"),
        ("SIGTERM", "run.run.config_to_toml"),
        ("SIGKILL", "run.report.describe"),
    ],
)
def test_a_signal_during_start_up(name, during, on_cpu):
    """It leaves no run, and the same command works again; or a run, and that continues."""
    send = f"""
import signal, xtrain.run.report
signal.signal(signal.SIGINT, signal.default_int_handler)
xtrain.{during} = lambda *args: signal.raise_signal(signal.{name})
"""
    result = command("tiny.toml", "run.dir=run", before=send)
    assert result.returncode == (130 if name == "SIGINT" else -getattr(signal, name))
    assert not result.stderr
    main(["run"] if Path("run/config.toml").exists() else ["tiny.toml", "run.dir=run"])
    assert [line["step"] for line in lines("run")] == list(range(1, 21))


def test_a_closed_console_does_not_end_the_run(on_cpu):
    with started("tiny.toml", "run.dir=run", before=NO_PLOT) as process:
        process.stdout.close()
        assert process.wait(runs.PATIENCE) == 0 and not process.stderr.read()
    assert checkpoint.load(LAST).step == 20


# ---- Crashes ----


def half_written():
    return [name for name in os.listdir("run") if name.endswith(".partial.safetensors")]


@posix
@pytest.mark.parametrize("kills", [4, pytest.param(50, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(kills, on_each):
    rng, torn = random.Random(kills), 0
    keys = "train.save_every=3", "optim.decay_steps=300"
    for kill in range(kills):
        before = logged("run")
        with started(*(["run"] if kill else ["tiny.toml", "run.dir=run", FOREVER, *keys])) as run:
            if kill % 5 == 2:  # as it starts and reads the folder
                time.sleep(rng.uniform(0, 1))
            else:
                target = before + rng.randint(1, 8)
                wait_until(lambda target=target: logged("run") >= target, run)
                time.sleep(rng.uniform(0, 0.01))
            while kill % 2 and kill % 5 != 2:  # hold it still, to be sure that it is in a save
                wait_until(half_written, run)
                run.send_signal(signal.SIGSTOP)
                os.waitpid(run.pid, os.WUNTRACED)
                if half_written():
                    torn += 1
                    break
                run.send_signal(signal.SIGCONT)
            run.kill()
            assert run.wait() == -signal.SIGKILL, run.stderr.read()
    end = f"train.steps={logged('run') + 10}"
    train("run", end)
    train("tiny.toml", "run.dir=whole", end, *keys)
    assert torn >= kills // 3 and lines("run") == lines("whole")
    for name in ("checkpoint.safetensors", "best.safetensors"):
        assert bits("run", name) == bits("whole", name)
    assert sorted(os.listdir("run")) == sorted(os.listdir("whole"))


@posix
@pytest.mark.parametrize(
    "most_bytes, name", [(30_000, "checkpoint.safetensors"), (2000, "metrics.jsonl")]
)
def test_a_full_disk(most_bytes, name, on_each):
    """The system refuses to let any file grow beyond `most_bytes`."""
    train("tiny.toml", "run.dir=whole", "train.eval_every=0")
    train("tiny.toml", "run.dir=run", "train.eval_every=0", "train.steps=5")
    before, names = LAST.read_bytes(), os.listdir("run")
    limit = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({most_bytes}, {most_bytes}))"
    )
    message = one_message(command("run", "train.steps=20", before=limit))
    assert f"cannot write run/{name}" in message and "checkpoint of step 5 is kept" in message
    assert LAST.read_bytes() == before and sorted(os.listdir("run")) == sorted(names)
    assert len(lines("run")) > 5
    train("run")
    assert bits("run") == bits("whole") and len(lines("run")) == 20


def test_damage_is_called_damage(on_each, capsys):
    train("tiny.toml", "run.dir=run", "train.steps=5")
    whole, expected = LAST.read_bytes(), lines("run")
    for damaged in (b"", whole[:100], whole[:-1], whole[:-1] + bytes([whole[-1] ^ 1])):
        LAST.write_bytes(damaged)
        assert "checkpoint.safetensors is damaged" in refusal("run", "train.steps=6")
        assert LAST.read_bytes() == damaged and lines("run") == expected

    train("tiny.toml", "run.dir=rescued", "model.init=run/best.safetensors", "train.steps=1")
    assert lines("rescued")[0]["loss"] < expected[0]["loss"]

    # Nothing else in the folder is needed to go on.
    LAST.write_bytes(whole)
    for name in ("best.safetensors", ".origin.json"):
        Path("run", name).write_bytes(b"\xff")
    with open("run/metrics.jsonl", "ab") as file:
        file.write(b'[]\n\xff\n{"step": 1, "loss": NaN}\n{"step": 2, "loss": "a"}\n{"step": 6, "l')
    train("run", "train.steps=6", "data.path=text.txt")
    assert "best.safetensors is damaged" in capsys.readouterr().out
    assert lines("run")[:-1] == expected and checkpoint.load(Path("run/best.safetensors")).step == 6


@pytest.mark.parametrize("every", [1, 0])
def test_divergence(every, on_each):
    train("tiny.toml", "run.dir=run", "train.steps=5")
    before = bits("run"), bits("run", "best.safetensors")
    keys = "train.steps=9", "optim.lr=1e30", f"train.log_every={every}"
    message = one_message(command("run", *keys)) if every else refusal("run", *keys)
    assert "diverged at step 7" in message and "checkpoint of step 5 is kept" in message
    assert (bits("run"), bits("run", "best.safetensors")) == before and lines("run")
    assert train("run", "optim.lr=1e-2").steps == 9


def test_a_last_step_that_ruins_the_weights_is_not_saved(on_each):
    train("tiny.toml", "run.dir=run", "train.steps=5")
    assert "diverged at step 6" in refusal("run", "train.steps=6", "optim.lr=1e30")
    assert checkpoint.load(LAST).step == 5


# ---- Memory ----


@pytest.mark.parametrize(
    "keys, remedy",
    [
        ("model.width=65536 model.layers=1000", "Lower model.width or model.layers"),
        ("model.context=1e6 model.width=1024 model.heads=64", "Lower model.context"),
        (
            "train.batch=1e5 model.context=160 model.layers=99 train.accumulate=1",
            "train.accumulate",
        ),
    ],
)
def test_what_cannot_fit_is_refused_before_the_data_is_read(keys, remedy, on_each):
    message = refusal("tiny.toml", "data.path=not read.txt", *keys.split())
    assert "GiB of memory" in message and "GiB free" in message and remedy in message


def test_absurd_sizes_are_refused_by_their_own_names(on_cpu, monkeypatch):
    assert "Lower --samples" in refusal("no run", "--samples", f"{10**10}", main=sample.main)
    assert "model.lora" in refusal("tiny.toml", "data.path=not read.txt", "model.lora=1048576")
    monkeypatch.setattr(backend, "free_memory", lambda: 20 << 20)
    assert "Lower model.lora" in refusal("tiny.toml", "model.lora=8192")


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_under_a_memory_cap(on_cpu):
    cap = """
import psutil, resource, xtrain.run.report
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20),) * 2)
"""
    message = one_message(command("tiny.toml", "model.width=2048", before=cap))
    assert "has 0.4 GiB free" in message and "model.width" in message
    assert not Path("runs").exists()
    for name, arguments, words in [
        ("huge.toml", ["huge.toml"], "over 1 MiB"),
        ("huge.json", ["tiny.toml", "data.tokenizer=huge.json"], "up to 64 MiB"),
    ]:
        with open(name, "wb") as file:
            file.truncate(1 << 30)
        assert words in one_message(command(*arguments, before=cap))
        os.remove(name)


@pytest.mark.slow
def test_ten_times_the_corpus_takes_about_ten_times_as_long(on_cpu, monkeypatch):
    monkeypatch.setenv("XTRAIN_CACHE", os.path.abspath("cache"))
    seconds = []
    for copies in (1, 1000, 10_000):  # the first pays for imports
        Path("text.txt").write_text(TEXT * copies, "utf-8")
        began = time.process_time()
        prepare(load_config("tiny.toml", ["data.tokenizer=bpe"]).data, 4)
        seconds.append(time.process_time() - began)
    assert seconds[2] < 15 * seconds[1]


@pytest.mark.slow
def test_memory_stays_flat_over_5000_steps(on_each, monkeypatch):
    seen, show = {}, report.Report.show

    def look(self, line):
        show(self, line)
        if line["step"] in (1000, 5000):
            pool = sys.modules["xtrain.backend.cuda.memory"].pool if on_each == "cuda" else None
            gc.collect()  # this empties the free lists of CPython, whose blocks would count too
            objects = sys.getallocatedblocks()
            in_pool = (pool.reserved, len(pool.live)) if pool else 0
            seen[line["step"]] = psutil.Process().memory_info().rss, objects, in_pool

    monkeypatch.setattr(report.Report, "show", look)
    keys = "train.eval_every=100", "train.save_every=100", "train.sample_every=200"
    train("tiny.toml", "train.steps=5000", "train.sample_tokens=4", *keys)
    (early, early_objects, early_pool), (late, late_objects, late_pool) = seen.values()
    print(seen)
    assert late - early < 4 << 20 and late_objects - early_objects < 4000  # under one a step
    assert late_pool == early_pool


# ---- GPUs ----


@pytest.fixture
def machine(monkeypatch):
    """Pretend what the driver and the installed packages say."""

    def pretend(capability=(9, 0), driver=(13, 0), toolkit=lambda: 13, missing=""):
        find = hardware.importlib.util.find_spec
        gpu = hardware.GPU("Some GPU", capability, driver, 1)
        monkeypatch.setattr(hardware, "ask_driver", lambda: (gpu, ""))
        monkeypatch.setattr(hardware, "_toolkit_major", toolkit)
        monkeypatch.setattr(hardware.np, "__version__", "2.4.0")
        monkeypatch.setattr(
            hardware.importlib.util,
            "find_spec",
            lambda name, *more: name != missing if name in CUDA_PACKAGES else find(name, *more),
        )

    hardware.find_gpu.cache_clear()
    yield pretend
    hardware.find_gpu.cache_clear()


def no_library():
    raise OSError("libcublasLt.so.13: cannot open shared object file")


@pytest.mark.parametrize(
    "facts, expected",
    [
        ({"driver": (12, 4)}, ["CUDA 12.4", "CUDA 13 packages are newer", '".[cu12]"']),
        ({"driver": (11, 8)}, ["CUDA 11.8", "update the driver"]),
        ({"toolkit": no_library}, ["CUDA 13.0", "libcublasLt.so.13", '".[cu13]"']),
        ({"missing": "numba_cuda"}, ["numba_cuda is not installed", '".[cu13]"']),
        ({"capability": (6, 1)}, ["compute capability 6.1", "needs 7.5"]),
    ],
)
def test_a_gpu_that_is_present_but_unusable(facts, expected, on_cpu, machine, capsys):
    machine(**facts)
    assert train("tiny.toml", "compute.device=auto", "train.steps=1").settings.device == "cpu"
    for text in capsys.readouterr().out, refusal("tiny.toml", "compute.device=cuda"):
        assert all(words in text for words in ["Some GPU", *expected]), text


def test_no_driver(on_cpu, machine, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "ask_driver", pytest.fail)
    train("tiny.toml", "train.steps=1")  # compute.device = "cpu" does not even ask
    monkeypatch.setattr(hardware, "ask_driver", lambda: (None, "no NVIDIA driver is installed"))
    train("tiny.toml", "compute.device=auto", "train.steps=1")
    assert "using the CPU: no NVIDIA driver" in capsys.readouterr().out
    assert "no NVIDIA driver" in refusal("tiny.toml", "compute.device=cuda")


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
def test_an_older_gpu_refuses_what_it_lacks(precision, on_cpu, machine):
    machine(capability=(7, 5))
    message = refusal("tiny.toml", "compute.device=auto", f"compute.precision={precision}")
    assert "needs compute capability 8.0, and Some GPU has 7.5" in message


@pytest.mark.parametrize("cuda", ["emulated"], indirect=True)
@pytest.mark.slow_to_emulate
def test_an_older_gpu_trains_in_fp16_and_says_so(cuda, on_cpu, monkeypatch, capsys):
    monkeypatch.setattr(
        "tests.emulator.driver.PROPERTIES", hardware.GPU("Tesla T4", (7, 5), (13, 0), 1)
    )
    keys = "train.steps=1", "model.context=4", "train.eval_tokens=8"
    train("tiny.toml", "run.dir=cpu", *keys)
    train("tiny.toml", "run.dir=run", "compute.device=auto", "compute.precision=auto", *keys)
    out = capsys.readouterr().out
    assert "compute  cuda, fp16, gemm cublas, attention recomputed" in out
    assert "using fp16 with loss scaling: bf16 needs compute capability 8.0" in out
    speeds = [line for line in out.splitlines() if "tokens/s" in line]
    assert ["MFU" in line for line in speeds] == [False, True]  # only the T4's peak is known
    for name in "loss", "val_loss":  # within one rounding to fp16
        assert lines("run")[-1][name] == pytest.approx(lines("cpu")[-1][name], rel=2.0**-11)
    assert load_config("run/config.toml").compute.precision == "auto"
