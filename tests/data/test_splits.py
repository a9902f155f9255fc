import itertools

import numpy as np
import pytest

from tests.support.data import json_lines, load
from xtrain.data import Reader, Split, Tokenizer, evaluation_batches, windows
from xtrain.data.examples import Examples
from xtrain.data.mixture import Mixture
from xtrain.data.splits import shuffled, shuffled_rows
from xtrain.errors import XtrainError


@pytest.mark.parametrize("length", [0, 1, 2, 8, 9, 10, 17, 30])
def test_windows_predict_every_token_but_the_first_once(length):
    ids = np.arange(1, length + 1)
    inputs, targets = windows(ids, 8)
    assert inputs.dtype == targets.dtype == np.int32
    assert inputs.shape == targets.shape == (len(range(1, length, 8)), 8)
    assert targets[targets >= 0].tolist() == ids[1:].tolist()
    assert (inputs == targets.clip(min=1) - 1).all()


def test_windows_stop_near_the_limit():
    split = Split(np.arange(100))
    assert split.windows(8, limit=20)[1].ravel().tolist() == list(range(1, 25))
    assert split.windows(8, limit=999)[1].max() == 99


def test_a_batch_depends_on_its_arguments_alone():
    ids = np.arange(40, dtype=np.uint16)
    whole, parts = Split(ids), Split(*np.split(ids, [0, 3, 3, 5, 22]))
    inputs, targets = whole.batch(1, 2, 500, 8)
    assert inputs.dtype == np.int32 and inputs.flags.c_contiguous and targets.flags.c_contiguous
    assert (inputs == inputs[:, :1] + np.arange(8)).all() and (targets == inputs + 1).all()
    assert set(inputs[:, 0]) == set(range(32))
    assert (whole.batch(1, 5, 200, 8)[0] == inputs[:200]).all()  # the order ignores the batch size
    assert (parts.batch(1, 2, 500, 8)[0] == inputs).all()
    for seed, step in [(1, 3), (2, 2), (2, 1)]:
        assert (whole.batch(seed, step, 500, 8)[0] != inputs).any()


@pytest.mark.parametrize("count", [1, 2, 3, 5, 16, 17, 1000])
def test_an_epoch_is_a_permutation(count):
    for epoch in range(3):
        assert sorted(shuffled_rows(7, epoch, count, count)) == list(range(count))


def test_the_order_looks_random():
    assert len({tuple(shuffled_rows(0, epoch, 4, 4)) for epoch in range(300)}) == 24
    first, second = np.reshape(shuffled_rows(0, 0, 10_000, 5000), (2, 5000))
    correlations = np.corrcoef([np.arange(5000), first, np.roll(first, 1), second])
    assert np.abs(correlations - np.eye(4)).max() < 0.06  # four standard deviations
    # Of n random gaps between neighbours, 1 - 1/e are distinct. A fixed stride has only one.
    assert len(set(np.diff(first) % 5000)) == pytest.approx(0.632 * 5000, rel=0.03)


def test_the_order_stays_as_stored_runs_expect_it():
    assert [shuffled(1, visit, 10**9) for visit in (0, 1, 10**9)] == [
        170698815,
        631195327,
        811295609,
    ]


@pytest.mark.parametrize("length", [9, 10, 16, 17, 18, 25, 100, 201])
def test_each_epoch_predicts_every_token_and_only_the_ends_again(length):
    split = Split(*np.array_split(np.arange(length), 3))
    rows = len(range(0, length + 6, 8))
    for epoch in range(8):
        inputs, targets = split.batch(3, epoch, rows, 8)
        assert (targets == inputs[:, :1] + np.arange(1, 9)).all()
        times = np.bincount(targets.ravel(), minlength=length)
        assert (times[1:] >= 1).all() and (times[9:-8] == 1).all()


def test_each_epoch_has_its_own_order_and_its_own_cuts():
    split = Split(np.arange(794))  # 100 rows
    starts = np.array([split.batch(0, epoch, 100, 8)[0][:, 0] for epoch in range(8)])
    assert sorted(np.sort(starts)[:, 50] % 8) == list(range(8))
    assert np.abs(np.corrcoef(starts) - np.eye(8)).max() < 0.4


def test_each_text_of_a_mixture_has_epochs_of_its_own():
    mixture = Mixture([Split(np.arange(234)), Split(np.arange(1000, 1074))], [3, 1])
    targets = np.concatenate([mixture.batch(0, step, 5, 8)[1] for step in range(8)])
    assert set(targets.flat) == {*range(1, 234), *range(1001, 1074)}


def test_a_text_shorter_than_a_row_is_refused():
    with pytest.raises(XtrainError, match="has 8 tokens and needs at least 9"):
        Split(np.arange(8)).batch(0, 0, 1, 8)


def examples(write, pairs, **keys):
    path = write("a.jsonl", json_lines({"prompt": p, "completion": c} for p, c in pairs))
    return load(path, **keys)


def picture(batch):
    glyphs = {0: "_", -1: ".", 256: "$"}
    return [[("".join(glyphs.get(i, chr(abs(i))) for i in row)) for row in rows] for rows in batch]


def test_only_completions_are_targets(write):
    pairs = [("AB", "cd"), ("ABCDEFGH", "ij"), ("AB", "cdefghij"), ("", "ab"), ("A", ""), ("", "")]
    assert picture(examples(write, pairs, val_fraction=0).train.windows(6)) == [
        ["ABcd__", "EFGHij", "ABcdef", "defghi", "efghij", "ab____", "A_____"],
        [".cd$..", "...ij$", ".cdefg", "...hij", ".....$", "b$....", "$....."],
    ]


def test_each_epoch_shows_every_training_example_once(write):
    found = examples(write, [(letter, "x") for letter in "ABCDEFGHIJ"], val_fraction=0.25)
    seen = "".join(row[0] for s in range(7) for row in picture(found.train.batch(0, s, 2, 4))[0])
    assert sorted(seen[:7]) == sorted(seen[7:]) == list("ABCDEFG") and seen[:7] != seen[7:]
    assert picture(found.val.windows(3)) == [["Hx_", "Ix_", "Jx_"], ["x$."] * 3]
    assert picture(load(found.folder).val.windows(3, limit=4))[0] == ["Hx_", "Ix_"]
    recut = load(found.folder / "train.bin", val_fraction=0.25)
    assert picture(recut.val.windows(3)) == [["Fx_", "Gx_"], ["x$."] * 2]


@pytest.mark.parametrize("context", [1, 2, 7, 8])
def test_each_target_comes_once_and_after_as_much_as_fits(context):
    for prompt, completion in itertools.product(range(1, 20), repeat=2):
        length = prompt + completion
        one = Examples(np.arange(length), np.array([[prompt, length]]))
        inputs, targets = one.windows(context)
        assert targets[targets >= 0].tolist() == list(range(prompt, length))
        assert (inputs + 1 == targets)[targets >= 0].all()
        seen = np.nonzero(targets >= 0)[1] + 1
        assert (seen >= np.minimum(targets[targets >= 0], context // 2 + 1)).all()
        assert prompt > context or inputs[0, 0] == 0
        assert (len(inputs) == 1) >= (length <= context + 1)


def test_cut_examples_are_counted_and_so_are_epochs(write):
    pairs = [("A", "b")] * 6 + [("AB", "cdefghij"), ("ABCDEFGHIJ", "k")]
    found = examples(write, pairs, val_fraction=0)
    assert found.notes == (
        "2 of 8 training examples are cut to fit model.context = 8, "
        "and 1 of their prompts lose their start",
    )
    assert found.passes(steps=3, batch=3, context=8) == 1  # one example takes two rows
    whole = examples(write, pairs, val_fraction=0, context=32)
    assert (whole.notes, whole.passes(2, 4, 32)) == ((), 1)
    assert load(write("a.txt", "x" * 64), val_fraction=0).passes(2, 4, 8) == 1


def test_a_packed_corpus_says_how_full_its_sequences_are(write):
    # These take 3, 3, 5 and 5 positions: an example's length, less the end token.
    found = examples(write, [("A", "bc")] * 2 + [("AB", "cde")] * 2, val_fraction=0)
    assert found.describe_rows(8) == ["4 examples, 0 of them cut, padded to 4 sequences, 50% full"]
    packed = found.packed(8)
    assert packed.describe_rows(8) == [
        "4 examples, 0 of them cut, packed into 2 sequences, 100% full"
    ]
    assert (found.passes(1, 2, 8), packed.passes(1, 2, 8)) == (0.5, 1)
    inputs, targets, positions, documents = packed.train.batch(0, 0, 1, 8)
    assert picture([inputs, targets]) == [["ABcdeAbc"], [".cde$bc$"]]
    assert positions.tolist() == [[0, 1, 2, 3, 4, 0, 1, 2]]
    assert documents.tolist() == [[0, 0, 0, 0, 0, 1, 1, 1]]

    text = load(write("a.txt", "x" * 64), val_fraction=0)
    assert text.describe_rows(8) == []
    with pytest.raises(XtrainError, match="can be packed"):
        text.packed(8)


def test_evaluation_predicts_each_document_by_itself(write):
    path = write("a.jsonl", json_lines({"text": text} for text in ["abcdefgh", "", "i", "jk"]))
    batches = evaluation_batches(Tokenizer.from_bytes(), Reader([path], "utf-8", "text"), 2, 3)
    assert [picture(batch)[1] for batch in batches] == [["bcd", "efg"], ["h.."], ["k.."]]
