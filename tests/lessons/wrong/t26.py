import numpy as np

from lessons.solutions import t26


def normalised(text):
    return " ".join(text.lower().split())


def copies_by(key):
    def drop_copies(documents):
        keys = list(map(key, documents))
        return [text for i, text in enumerate(documents) if keys.index(keys[i]) == i]

    return drop_copies


def keeps_the_last(documents):
    return list({normalised(text): text for text in documents}.values())


def drops_the_first_too(documents):
    return [text for text in documents if documents.count(text) == 1]


def shingles_with(mistake):
    def shingles(text, n):
        words = {"case": text, "space": text.lower()}.get(mistake, normalised(text))
        words = words.split(" ") if mistake == "space" else words.split()
        count = len(words) - n + (mistake != "last")
        starts = range(0, count if mistake == "short" else max(count, 1), n ** (mistake == "apart"))
        return {" ".join(words[i : i + n]) for i in starts}

    return shingles


def table(shingles, hashes):
    return np.array([hashes(shingle) for shingle in shingles])


def least_of_all(shingles, hashes):
    return np.sort(table(shingles, hashes), None)[:128]


def starts_too_low(shingles, hashes):
    return table(shingles, hashes).min(0, initial=2**31 - 1)


def near_copies_with(mistake):
    def drop_near_copies(documents, signatures, rows):
        seen, kept = set(), []
        for text, signature in zip(documents, signatures, strict=True):
            parts = (
                signature.reshape(rows, -1) if mistake == "count" else signature.reshape(-1, rows)
            )
            key = sum if mistake == "sum" else tuple
            bands = [(i * (mistake != "place"), key(part)) for i, part in enumerate(parts)]
            matches = [band in seen for band in bands]
            is_copy = all(matches) if mistake == "all" else any(matches)
            if not is_copy:
                kept.append(text)
            elif mistake == "forgets":
                continue
            elif mistake == "breaks":
                bands = bands[: matches.index(True)]
            seen.update(bands)
        return kept

    return drop_near_copies


def prose_with(mistake):
    def is_prose(text):
        words = text.split() if mistake == "case" else text.lower().split()
        if len(words) < 20 + (mistake == "more than"):
            return False
        test = all if mistake == "isalpha" else any
        letters = np.mean([test(map(str.isalpha, word)) for word in words])
        stops = [x for x in t26.STOP_WORDS if x in (text.lower() if mistake == "inside" else words)]
        if mistake == "counts twice":
            stops = [word for word in words if word in stops]
        lines = [line for line in text.splitlines() if line.strip() or mistake == "blank"]
        repeats = len(lines) - len(set(lines))
        if mistake == "first too":
            repeats = sum(lines.count(line) > 1 for line in lines)
        return letters >= 0.8 and len(stops) >= 2 and repeats <= len(lines) / 4

    return is_prose


def drops_if(is_dirty):
    def decontaminate(documents, validation, n):
        return [x for x in documents if not any(is_dirty(x, text, n) for text in validation)]

    return decontaminate


def is_similar(document, text, n):
    a, b = t26.shingles(document, n), t26.shingles(text, n)
    return len(a & b) / len(a | b) > 0.1


def holds_a_shingle(document, text, n):
    return any(shingle in normalised(document) for shingle in t26.shingles(text, n))


def removes_as_it_reads(documents, validation, n):
    for text in documents:
        if not t26.decontaminate([text], validation, n):
            documents.remove(text)
    return documents


WRONG = [
    ("drop_copies", lambda documents: sorted(t26.drop_copies(documents)), "order has changed"),
    ("drop_copies", lambda documents: t26.drop_copies(map(normalised, documents)), "the original"),
    ("drop_copies", copies_by(str), "case was not ignored"),
    ("drop_copies", copies_by(lambda x: x.lower().strip()), "white space"),
    ("drop_copies", copies_by(lambda x: "".join(x.lower().split())), "spaces were removed"),
    ("drop_copies", copies_by(lambda x: set(x.lower().split())), "order, repeats"),
    ("drop_copies", copies_by(lambda x: normalised(x)[:100]), "only the start"),
    ("drop_copies", keeps_the_last, "not the first that stays"),
    ("drop_copies", drops_the_first_too, "exactly one should stay"),
    ("shingles", shingles_with("last"), "the last counts too"),
    ("shingles", shingles_with("apart"), "starts at every word"),
    ("shingles", shingles_with("case"), "lower()"),
    ("shingles", shingles_with("space"), "split()"),
    ("shingles", shingles_with("short"), "fewer than n words"),
    ("shingles", lambda text, n: list(t26.shingles(text, n)), "Return a set"),
    ("minhash", lambda *given: table(*given).min(1), "each column's least"),
    ("minhash", lambda *given: table(*given).max(0), "the largest"),
    ("minhash", lambda *given: min(table(*given).tolist()), "its own winner"),
    ("minhash", least_of_all, "all the hashes together"),
    ("minhash", starts_too_low, "too small"),
    ("drop_near_copies", near_copies_with("all"), "one equal band is enough"),
    ("drop_near_copies", near_copies_with("count"), "a band has `rows` numbers"),
    ("drop_near_copies", near_copies_with("place"), "different places"),
    ("drop_near_copies", near_copies_with("sum"), "ignores its order"),
    ("drop_near_copies", near_copies_with("forgets"), "not remembered"),
    ("drop_near_copies", near_copies_with("breaks"), "not remembered"),
    ("drop_near_copies", lambda documents, signatures, rows: [0], "not their indices"),
    ("is_prose", prose_with("more than"), "just enough"),
    ("is_prose", prose_with("isalpha"), "some letter in every word"),
    ("is_prose", prose_with("case"), "lower case"),
    ("is_prose", prose_with("inside"), "only one stop word"),
    ("is_prose", prose_with("counts twice"), "though it repeats it"),
    ("is_prose", prose_with("blank"), "blank lines"),
    ("is_prose", prose_with("first too"), "just 1 line of 4"),
    ("decontaminate", drops_if(lambda document, text, n: text in document), "a part of a text"),
    ("decontaminate", drops_if(is_similar), "however low the similarity"),
    ("decontaminate", drops_if(holds_a_shingle), "parts of words"),
    ("decontaminate", lambda x, texts, n: t26.decontaminate(x, texts[:1], n), "every validation"),
    ("decontaminate", lambda x, texts, n: t26.decontaminate(x, [" ".join(texts)], n), "joined"),
    ("decontaminate", removes_as_it_reads, "shrank"),
]
