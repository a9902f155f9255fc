import numpy as np

STOP_WORDS = {"the", "be", "to", "of", "and", "that", "have", "with", "a", "is"}


def is_prose(text):
    words = text.lower().split()
    if len(words) < 20:
        return False
    with_letters = sum(any(x.isalpha() for x in word) for word in words)
    if with_letters / len(words) < 0.8:
        return False
    if len(STOP_WORDS.intersection(words)) < 2:
        return False
    lines = [line for line in text.splitlines() if line.strip()]
    repeats = len(lines) - len(set(lines))
    return repeats / len(lines) <= 0.25


def drop_copies(documents):
    first = {}
    for text in documents:
        first.setdefault(" ".join(text.lower().split()), text)
    return list(first.values())


def shingles(text, n):
    words = text.lower().split()
    count = max(len(words) - n + 1, 1)
    return {" ".join(words[i : i + n]) for i in range(count)}


def minhash(shingles, hashes):
    return np.min([hashes(shingle) for shingle in shingles], axis=0)


def drop_near_copies(documents, signatures, rows):
    seen, kept = set(), []
    for text, signature in zip(documents, signatures, strict=True):
        # A band's place is part of its key, since other places hold other hash functions.
        bands = {(i, *signature[i : i + rows]) for i in range(0, len(signature), rows)}
        if seen.isdisjoint(bands):
            kept.append(text)
        seen |= bands
    return kept


def decontaminate(documents, validation, n):
    banned = set()
    for text in validation:
        banned |= shingles(text, n)
    return [text for text in documents if banned.isdisjoint(shingles(text, n))]
