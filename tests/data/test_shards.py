import json
import pickle
import random
import shutil

import numpy as np
import pytest

from tests.support.data import json_lines, load, prose, text_of, tokens
from tests.support.runs import posix
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    header = np.array([magic, version, len(ids)] + [0] * 253, "<i4")
    return header.tobytes() + np.array(ids, dtype).tobytes()


@pytest.fixture
def ours(write, tmp_path):
    made = load(write("a.txt", prose(300)), tokenizer="char")
    return made, shutil.copytree(made.folder, tmp_path / "copy")


def test_our_shards_travel_with_their_tokenizer(ours):
    made, folder = ours
    found = load(folder, tokenizer="bpe")
    assert found.fingerprint == made.fingerprint
    assert found.tokenizer.fingerprint == made.tokenizer.fingerprint
    assert np.fromfile(folder / "val.bin", "<u2").tolist() == tokens(found.val)
    with pytest.raises(XtrainError, match="another tokenizer"):
        load(folder, given=Tokenizer.from_bytes())


def test_a_large_vocabulary_takes_four_bytes(write):
    text = "".join(map(chr, range(0x10000, 0x10000 + 66_000)))
    found = load(write("a.txt", text), tokenizer="char", val_fraction=0)
    assert tokens(found.train) == list(range(66_000))


def test_newer_and_damaged_shards_are_refused(ours, write):
    _, folder = ours
    write("copy/val.bin", (folder / "val.bin").read_bytes()[:-2])
    with pytest.raises(XtrainError, match=r"val\.bin is damaged"):
        load(folder, tokenizer="bpe")
    write("copy/shards.json", '{"format": 2, "files": "anything"}')
    with pytest.raises(XtrainError, match="format 2"):
        load(folder, tokenizer="bpe")


@posix  # Windows deletes no file that is mapped
def test_a_shard_that_has_left_the_cache_is_named(ours):
    made, folder = ours
    (made.folder / "val.bin").unlink()
    with pytest.raises(XtrainError, match="Delete"):
        load(folder.parent / "a.txt", tokenizer="char")


@posix
@pytest.mark.parametrize("name", ["train.bin", "tokenizer.json", "shards.json"])
def test_links_out_of_the_folder_are_refused(name, ours):
    made, folder = ours
    (folder / name).unlink()
    (folder / name).symlink_to(made.folder / name)
    with pytest.raises(XtrainError, match="leads out"):
        load(folder, tokenizer="bpe")


def test_nanogpt(write):
    folder = write("n/train.bin", np.array([0, 1, 2] * 5, "<u2").tobytes()).parent
    write("n/val.bin", np.array([2, 1] * 5, "<u2").tobytes())
    write("n/input.txt", "not read")
    with pytest.raises(XtrainError, match="data.tokenizer"):
        load(folder, tokenizer="bpe")
    with pytest.raises(XtrainError, match="token 2, but the tokenizer has only 2"):
        load(folder, tokenizer=write("t.json", Tokenizer.from_characters("ab").to_json()))
    itos = dict(enumerate("\naé"))
    meta = {"vocab_size": 3, "itos": itos, "stoi": {c: i for i, c in itos.items()}}
    write("n/meta.pkl", pickle.dumps(meta))
    found = load(folder, tokenizer="bpe")
    assert (text_of(found), text_of(found, "val")) == ("\naé" * 5, "éa" * 5)


def test_meta_pkl_is_never_run(write, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    write("n/meta.pkl", pickle.dumps(Touch()))
    with pytest.raises(XtrainError, match="meta.pkl"):
        load(write("n/train.bin", bytes(999)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", [(), (20240801, 7, "<u4")])
def test_llmc(form, write):
    write("c/web_train_000002.bin", llmc(range(30, 40), *form))
    write("c/web_train_000001.bin", llmc(range(30), *form))
    folder = write("c/web_val_000000.bin", llmc(range(50, 70), *form)).parent
    pattern, val = folder / "*_train_*.bin", folder / "*_val_*.bin"
    for found in [load(folder), load(folder / "*.bin"), load(pattern, val_path=val)]:
        assert (tokens(found.train), tokens(found.val)) == (list(range(40)), list(range(50, 70)))
    found = load(pattern, val_fraction=0.5)
    assert tokens(found.train) + tokens(found.val) == list(range(40)) and len(found.val) == 20
    assert load(folder, val_fraction=0).val is None


def test_random_damage_ends_in_batches_or_our_error(write, tmp_path):
    path = write("a.jsonl", json_lines([{"prompt": "ab", "completion": "cd"}] * 20))
    made = load(path, tokenizer="char").folder
    originals = [made, write("c/train.bin", llmc([1] * 99)).parent]
    shutil.copy(made / "tokenizer.json", originals[1])
    rng, refused = random.Random(0), 0
    for trial in range(150):
        folder = shutil.copytree(rng.choice(originals), tmp_path / str(trial))
        victim = rng.choice(sorted(folder.iterdir()))
        content = bytearray(victim.read_bytes())
        if victim.name == "shards.json" and trial % 2:
            manifest = json.loads(content)
            key = rng.choice(["dtype", "tokens", "examples"])
            manifest["files"]["train.bin"][key] = rng.choice([-1, 0, 1, 2**70, "O", "<u4", None])
            content = json.dumps(manifest).encode()
        elif trial % 3:
            content[rng.randrange(rng.choice([12, len(content)]))] = rng.randrange(256)
        else:
            del content[rng.randrange(len(content)) :]
        victim.write_bytes(content)
        try:
            found = load(folder, tokenizer="bpe")
        except XtrainError:
            refused += 1
        else:
            assert found.train.batch(0, 0, 40, 8)[1].max() < found.tokenizer.vocab_size
    assert 50 < refused < 150
