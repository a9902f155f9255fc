import numpy as np

from lessons.judge import compare, require


def _require_kept(found, expected, given, cause):
    require(found is not None, f"With {given}, the result is None.\nLikely cause: no `return`.")
    found = list(found)
    require(all(isinstance(x, str) for x in found), "Return the documents, and not their indices.")
    if found != expected and sorted(found) == sorted(expected):
        cause = "the order has changed. A set keeps none"
    require(
        found == expected,
        f"With {given}, you keep {found}, and should keep {expected}.\nLikely cause: {cause}.",
    )


def _text(*more, words=20):
    """A line of so many different words, which ends with `more`."""
    return " ".join([*(f"w{chr(97 + i) * 3}" for i in range(words - len(more))), *more])


def check_is_prose(is_prose):
    good, stops = _text("of", "the"), ("of", "the")
    lines = [f"{good} {x}" for x in "bcdefg"]
    for text, expected, why in [
        (_text(*stops, words=25), True, "breaks no rule"),
        (good, True, "has 20 words, which is just enough"),
        (_text(*stops, words=19), False, "has only 19 words"),
        (_text(*stops, words=19).replace(" ", "  "), False, "has only 19 words"),
        ("", False, "has no words"),
        (good.replace(" ", "\n"), True, "has 20 words, on a line each"),
        (_text(*stops, "1", "2", "-", "=="), True, "has a letter in just 80% of its words"),
        (_text(*stops, "1", "2", "-", "==", "3"), False, "has a letter in only 75% of its words"),
        (_text(*stops, *["(x),", "12345678b"] * 5), True, "has some letter in every word"),
        (_text("the"), False, "has only one stop word"),
        (_text("the", "the", "the"), False, "has only one stop word, though it repeats it"),
        (_text("other", "toffee", "band"), False, "has stop words only inside other words"),
        (_text("The", "WITH"), True, "has two stop words, once it is in lower case"),
        ("\n".join([*lines[:3], lines[0]]), True, "repeats an earlier line in just 1 line of 4"),
        ("\n".join([*lines[:2], lines[0]]), False, "repeats an earlier line in 1 line of 3"),
        ("\n".join([*lines[:2], *[lines[0]] * 3]), False, "repeats a line in 3 lines of 5"),
        ("\n\n \n \n".join(lines), True, "repeats only blank lines, which do not count"),
        ("\n\n".join([*lines[:2], lines[0]]), False, "repeats 1 of 3 lines that are not blank"),
    ]:
        found = is_prose(text)
        require(found is not None, "The result is None.\nLikely cause: a missing `return`.")
        shown = text if len(text) < 70 else f"{text[:15]}...{text[-50:]}"
        require(
            bool(found) == expected,
            f"You {'keep' if found else 'drop'} {shown!r}.\nBut it {why}.",
        )


def check_drop_copies(drop_copies):
    start = "the same long opening " * 10
    for documents, keep, cause in [
        (["e", "c", "f", "a", "d", "b"], range(6), "documents that differ were dropped"),
        (["a", "a", "b"], [0, 2], "of equal documents, exactly one should stay"),
        (["b", "a", "b", "b", "b"], [0, 1], "a copy need not come straight after the first"),
        (["Big  cat\n"], [0], "the normalised text is only for comparing. Keep the original"),
        (["Big cat", "big CAT"], [0], "case was not ignored, or it is not the first that stays"),
        (["a b", " a \t b\n", "a\nb"], [0], "some white space was not normalised. Try `split()`"),
        (["a part", "apart"], [0, 1], "the spaces were removed, where one should stay"),
        (["a b", "b a", "a b b", "a b!"], range(4), "order, repeats and punctuation all count"),
        ([start + "a", start + "b"], [0, 1], "only the start of each was compared"),
        (["a", "c"], [0, 1], "what was seen is remembered from one call to the next"),
    ]:
        expected = [documents[i] for i in keep]
        _require_kept(drop_copies(list(documents)), expected, documents, cause)


def check_shingles(shingles):
    for text, n, expected, cause in [
        ("a b c d", 2, {"a b", "b c", "c d"}, "one starts at every word, and the last counts too"),
        ("to be or not", 3, {"to be or", "be or not"}, "a shingle has `n` words"),
        ("The  Cat\nsat. ", 2, {"the cat", "cat sat."}, "use `lower()`, and `split()` as it is"),
        ("ha ha ha", 1, {"ha"}, "a shingle has `n` words"),
        ("a b c", 3, {"a b c"}, "n words make one shingle"),
        ("Too  short", 5, {"too short"}, "fewer than n words make one shingle, of all of them"),
    ]:
        found = shingles(text, n)
        require(
            isinstance(found, set | frozenset) and all(isinstance(x, str) for x in found),
            f"The result is {found!r}. Return a set of strings, with single spaces between words.",
        )
        require(
            found == expected,
            f"With {text!r} and n = {n}, the shingles are {sorted(found)}, and should be "
            f"{sorted(expected)}.\nHint: {cause}.",
        )


def check_minhash(minhash):
    rng = np.random.default_rng(0)
    for count, length in [(4, 128), (128, 128), (1, 128), (300, 128), (3, 16)]:
        table = rng.integers(2**32, size=(count, length), dtype=np.uint32)
        rows = {f"shingle {i}": row for i, row in enumerate(table.copy())}
        causes = {
            "that is each shingle's least hash, and we want each function's": lambda x, t=table: (
                sorted(x) == sorted(t.min(1))
            ),
            "those are the largest": table.max(0),
            "those are the least of all the hashes together": np.sort(table, None)[:length],
            "those are one shingle's hashes. Each function has its own winner": lambda x, t=table: (
                (t == x).all(1).any()
            ),
            "the minimum started from a number that is too small. Hashes reach 2**32": (
                lambda x, t=table: (x <= t.min(0)).all()
            ),
        }
        hint = "stack the shingles' hashes as the rows of a table, and take each column's least"
        found, given = minhash(set(rows), rows.get), f"{count} shingles and {length} functions"
        compare(found, table.min(0), given, causes, hint, "the signature", tolerance=0)


def check_drop_near_copies(drop_near_copies):
    first = [1, 2, 3, 4, 5, 6]
    for others, rows, keep, cause in [
        ([[11, 12, 13, 14, 15, 16]], 2, "AB", "a document was matched with itself"),
        ([first], 2, "A", "the first of the two should stay, and it alone"),
        ([[1, 2, 0, 0, 0, 0]], 2, "A", "one equal band is enough, and a band has `rows` numbers"),
        ([[0, 0, 0, 0, 5, 6]], 2, "A", "the last band was left out"),
        ([[1, 2, 0, 4, 5, 0]], 3, "AB", "a band matches only if all its `rows` numbers do"),
        ([[0, 2, 3, 0, 0, 0]], 2, "AB", "the bands overlap, where they should lie side by side"),
        ([[3, 4, 0, 0, 0, 0]], 2, "AB", "bands from different places were compared"),
        ([[2, 1, 0, 0, 0, 0]], 2, "AB", "a band's key ignores its order, as a sum or a set does"),
        ([[7] * 6, [0, 0, 3, 4, 0, 0]], 2, "AB", "only neighbours were compared"),
        (
            [[1, 2, 7, 7, 8, 8], [9, 9, 0, 0, 8, 8]],
            2,
            "A",
            "some bands of a dropped document were not remembered",
        ),
    ]:
        signatures = [first, *others]
        documents = list("ABC"[: len(signatures)])
        given = f"documents {documents}, signatures {signatures} and rows = {rows}"
        found = drop_near_copies(documents, np.array(signatures, np.uint32), rows)
        _require_kept(found, list(keep), given, cause)


def check_decontaminate(decontaminate):
    validation = ["one two three four five", "Red green  blue black"]
    padding = " ".join(f"w{i}" for i in range(30))
    for documents, n, keep, cause in [
        (["z y x", "c b a", "m n o"], 3, [0, 1, 2], "clean documents were changed or dropped"),
        ([validation[0], "x y z"], 3, [1], "it is the documents with no overlap that stay"),
        (["x two three four y"], 3, [], "a part of a text is enough, wherever it starts"),
        (["x three four five"], 3, [], "the last shingle was left out"),
        ([f"{padding} one two three"], 3, [], "one shingle is enough, however low the similarity"),
        (["green blue black"], 3, [], "every validation text counts, with its spaces normalised"),
        (["ONE two\nthree"], 3, [], "case or white space was not normalised"),
        (["x two three four y"], 4, [0], "fewer than `n` words in a row were taken for a match"),
        (["three one two"], 3, [0], "the words must be in a row"),
        (["someone two threefold"], 3, [0], "parts of words were matched"),
        (["four five red green"], 3, [0], "the validation texts were joined into one"),
        (["one two three", "two three four", "x"], 3, [2], "the list shrank while it was read"),
    ]:
        given = f"documents {documents}, validation {validation} and n = {n}"
        found = decontaminate(list(documents), list(validation), n)
        _require_kept(found, [documents[i] for i in keep], given, cause)
