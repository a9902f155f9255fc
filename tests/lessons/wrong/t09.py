import numpy as np


def by_shape(name, array):
    table = "wte" in name or "wpe" in name
    return array if table or array.shape[0] == array.shape[-1] else array.T


def attending_to(slots):
    def attend_next(q, k, v, keys, values, t):
        keys[t], values[t] = k, v
        weights = np.exp(keys[slots(t)] @ q / np.sqrt(len(q)))
        return weights @ values[slots(t)] / weights.sum()

    return attend_next


WRONG = [
    ("convert", by_shape, "A square one"),
    ("convert", lambda name, array: array.T, "an embedding is a table"),
    ("convert", lambda name, array: array.reshape(array.shape[::-1]), "reshape keeps"),
    ("attend_next", attending_to(lambda t: slice(None)), "rubbish"),
    ("attend_next", attending_to(slice), "does not attend to itself"),
    ("attend_next", lambda q, k, v, keys, values, t: v, "store k and v"),
]
