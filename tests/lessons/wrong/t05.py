import numpy as np

from lessons.solutions import t05 as right
from tests.lessons.wrong.slips import slip
from xtrain import ops, tensor


def overflows(logits, targets):
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    return -np.log(probabilities[np.arange(len(targets)), targets]).mean()


def every_target(logits, targets):
    return -np.log(np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[:, targets].mean()


def norms_the_stream(x, attention_norm, attention, mlp_norm, mlp):
    x = attention_norm(x)
    x = mlp_norm(x + attention(x))
    return x + mlp(x)


def log_of_softmax(epsilon, dtype=None):
    def cross_entropy(logits, targets):
        shares = right.probabilities(np.asarray(logits, dtype))[np.arange(len(targets)), targets]
        return -np.log(np.maximum(shares, epsilon)).mean()

    return cross_entropy


WRONG = [
    ("cross_entropy", log_of_softmax(0), "rounds to 0"),
    ("cross_entropy", log_of_softmax(1e-30), "an epsilon only hides that"),
    ("cross_entropy", log_of_softmax(1e-300, np.float64), "rounds to 0"),
    slip(
        "mean_loss",
        "cross_entropy(rows, targets)",
        "-np.log(probabilities(rows)[range(len(rows)), targets]).mean()",
        "rounds to 0",
    ),
    slip("Attention", "self.k = Linear(width, width, rng)", "self.k = self.q", "are the same"),
    slip("MLP", "4 * width, rng)", "4 * width, np.random.default_rng(0))", "a seed fixes them"),
    slip("Block", "MLP(width, rng", "MLP(width, np.random.default_rng()", "a seed fixes them"),
    slip("GPT", "0.02 * rng.", "0.02 * np.random.default_rng().", "a seed fixes them"),
    slip("GPT", " for _ in range(layers)]", "] * layers", "are the same"),
    ("cross_entropy", overflows, "exp overflowed"),
    ("cross_entropy", every_target, "every target from every row"),
    ("cross_entropy", lambda x, targets: len(x) * right.cross_entropy(x, targets), "the mean"),
    ("attend", lambda q, k, v: ops.softmax(q @ k.T / q.shape[1] ** 0.5) @ v, "see their future"),
    ("attend", lambda q, k, v: ops.softmax(q @ k.T, causal=True) @ v, "not divided by √size"),
    ("attend", lambda q, k, v: right.attend(k, q, v), "transposed"),
    ("attend", lambda q, k, v: tensor(right.attend(q, k, v).numpy()), "no gradient reaches"),
    ("layer", lambda x, a, b, c, d: d(c(b(a(x)))), "replaces the stream"),
    ("layer", lambda x, a, b, c, d: x + b(a(x)) + d(c(x)), "reads the old stream"),
    ("layer", norms_the_stream, "the stream itself was normed"),
    ("attend", lambda q, k, v: right.attend((q + q.detach()) / 2, k, v), "the gradient of q"),
    slip("cross_entropy", "logits.max(", "logits.mean(", "own largest logit"),
    slip("cross_entropy", "logits.max(1, keepdims=True)", "logits[:, :1]", "own largest logit"),
    slip("cross_entropy", "logits.max(1, keepdims=True)", "logits.max()", "own largest logit"),
    slip("probabilities", "scores.max(", "scores.mean(", "own largest score"),
    slip("probabilities", "powers.sum(-1, keepdims=True)", "powers.sum()", "axis -1"),
    slip("mean_loss", " / len(targets)", "", "divide by the number of questions"),
    slip("mean_loss", " * grad", "", "multiplies by `grad`"),
    slip("softmax", "y * (grad - average)", "grad * y * (1 - y)", "every share of its row"),
    slip("attention", "scores + future", "scores", "see their future"),
    slip("attention", "(q * scale)", "Tensor(q.data * scale.data)", "never arrives"),
    slip("attention", "np.float32(size**-0.5)", "1 / np.sqrt(size)", "became float64"),
    slip("standardize", " - shift - stretch", "", "depend on x too"),
    slip("standardize", " + 1e-5)", ") + 1e-5", "under the root"),
    slip("gelu", " + x.data * gate_slope", "", "a second road"),
    slip("gelu", "3 * 0.044715", "0.044715", "two factors"),
    slip("Linear", "std * rng", "0.02 * rng", "should start with 0 and 0.5"),
    slip("Linear", "transpose(self.weight, 0, 1)", "self.weight", "transpose"),
    slip("Linear", "transpose(self.weight, 0, 1)", "Tensor(self.weight.data.T)", "never arrives"),
    slip("LayerNorm", " * self.weight", "", "multiply by the weight"),
    slip("Attention", "transpose(y, 1, 2), (B", "y, (B", "transpose first"),
    slip("Attention", "rng, std)\n", "rng)\n", "`out`"),
    slip("MLP", "gelu(self.up(x))", "self.up(x)", "then gelu"),
    slip("Block", "self.mlp_norm, self.mlp", "self.attention_norm, self.mlp", "of their own"),
    slip("GPT", " / math.sqrt(2 * layers)", "", "8 layers"),
    slip("GPT", " + embedding(self.positions, places)", "", "two embeddings"),
    slip(
        "GPT",
        "embedding(self.tokens.weight, ids)",
        "Tensor(self.tokens.weight.data[ids])",
        "used twice",
    ),
    (
        "parameters",
        lambda part: [x for x in vars(part).values() if hasattr(x, "grad")],
        "every attribute",
    ),
]
