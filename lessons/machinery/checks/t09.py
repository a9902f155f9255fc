import numpy as np

from lessons.judge import compare


def check_convert(convert):
    for name, shape, linear in [
        ("h.0.mlp.c_fc.weight", (2, 8), True),
        ("h.0.mlp.c_proj.weight", (8, 2), True),
        ("h.0.attn.c_attn.weight", (2, 6), True),
        ("h.11.attn.c_proj.weight", (2, 2), True),
        ("wte.weight", (5, 2), False),
        ("wpe.weight", (2, 2), False),
        ("h.0.mlp.c_fc.bias", (8,), False),
        ("ln_f.weight", (2,), False),
        # Another model, so that neither a layer's number nor a shape gives the answer away.
        ("h.7.mlp.c_fc.weight", (3, 3), True),
        ("h.10.mlp.c_proj.weight", (5, 2), True),
        ("h.3.attn.c_attn.weight", (3, 9), True),
        ("h.3.attn.c_attn.bias", (9,), False),
        ("h.3.ln_1.weight", (3,), False),
        ("wte.weight", (3, 3), False),
        ("wpe.weight", (2, 8), False),
    ]:
        x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        causes = {"an embedding is a table with a row for each id, and stays as it is": x.T}
        if linear:
            causes = {
                "this is a linear layer's matrix, and it was not transposed. A square one needs "
                "that as much as any other": x,
                "reshape keeps the numbers in their order, where a transpose exchanges rows "
                "and columns": x.reshape(shape[::-1]),
            }
        given = f"transformer.{name} of shape {shape}, holding 0, 1, 2, ..."
        compare(convert(f"transformer.{name}", x.copy()), x.T if linear else x, given, causes)


def _attend(q, keys, values, scaled=True):
    weights = np.exp(keys @ q / (np.sqrt(len(q)) if scaled else 1))
    return weights @ values / max(weights.sum(), 1e-30)


def check_attend_next(attend_next):
    rng = np.random.default_rng(0)
    for slots, size, t in [(6, 4, 2), (6, 4, 0), (6, 4, 5), (40, 9, 33)]:
        q, k, v, *rubbish = rng.standard_normal((5, slots, size), np.float32)
        filled = np.arange(slots)[:, None]
        keys, values = np.where(filled < t, (k, v), rubbish)
        after = np.where(filled <= t, (k, v), rubbish)
        given = f"{slots} slots of size {size}, and the token at t = {t}"
        found = attend_next(q[t].copy(), k[t].copy(), v[t].copy(), keys, values, t)
        hint = "store k and v in slot t of the arrays that you were given, and change no other"
        compare(keys, after[0], given, hint=hint, what="`keys`")
        compare(values, after[1], given, hint=hint, what="`values`")
        causes = {
            "the slots after t took part, and they hold rubbish": _attend(q[t], *after),
            "the token does not attend to itself: [:t] stops short of t": _attend(
                q[t], k[:t], v[:t]
            ),
            "the scores were not divided by √size": _attend(q[t], k[: t + 1], v[: t + 1], False),
        }
        hint = "score slots 0 to t against q, take the softmax, and average those slots' values"
        compare(found, _attend(q[t], k[: t + 1], v[: t + 1]), given, causes, hint)
