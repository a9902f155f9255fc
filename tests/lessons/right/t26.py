import functools
import hashlib
from collections import Counter

import numpy as np

from lessons.solutions.t26 import STOP_WORDS


def by_digest(documents):
    seen = set()
    for text in documents:
        digest = hashlib.sha256(repr(text.lower().split()).encode()).digest()
        if digest not in seen:
            seen.add(digest)
            yield text


def by_zip(text, n):
    words = text.lower().split()
    runs = list(zip(*(words[i:] for i in range(n)), strict=False)) or [words]
    return frozenset(map(" ".join, runs))


def running_minimum(shingles, hashes):
    return functools.reduce(np.minimum, map(hashes, shingles), np.inf).tolist()


def first_in_every_band(documents, signatures, rows):
    is_first = np.ones(len(documents), bool)
    for band in np.split(signatures, signatures.shape[1] // rows, axis=1):
        firsts = np.unique(band, axis=0, return_index=True)[1]
        is_first &= np.isin(range(len(documents)), firsts)
    return np.array(documents)[is_first]


def in_whole_numbers(text):
    words = text.lower().split()
    lines = Counter(line for line in text.split("\n") if line.split())
    return np.all(
        [
            len(words) > 19,
            5 * sum(word.upper() == word for word in words) <= len(words),
            sum(word in words for word in STOP_WORDS) > 1,
            4 * (lines.total() - len(lines)) <= lines.total(),
        ]
    )


def by_search(documents, validation, n):
    banned = [f" {shingle} " for text in validation for shingle in by_zip(text, n)]
    spaced = {text: f" {' '.join(text.lower().split())} " for text in documents}
    return [text for text in documents if not any(x in spaced[text] for x in banned)]


RIGHT = [
    ("drop_copies", by_digest),
    ("shingles", by_zip),
    ("minhash", running_minimum),
    ("drop_near_copies", first_in_every_band),
    ("is_prose", in_whole_numbers),
    ("decontaminate", by_search),
]
