import numpy as np

from lessons.judge import compare, require
from xtrain import nn, tensor
from xtrain.config import ModelConfig
from xtrain.data import Tokenizer
from xtrain.data.chat import encode_conversation
from xtrain.data.messages import Conversation
from xtrain.models import build_model


def _lists(found, count, names):
    fits = hasattr(found, "__len__") and len(found) == count
    require(fits and all(np.ndim(x) == 1 for x in found), f"Return {count} lists: {names}.")
    return [np.asarray(x) for x in found]


def check_lay_out(lay_out):
    characters = Tokenizer.from_characters("UserAssistantSystem:\n Hi?No.", end_of_text=True)
    for tokenizer, turns in [
        (Tokenizer.from_bytes(), [("user", "Hi?"), ("assistant", "No.")]),
        (characters, [("system", "Hi"), *[("user", "No."), ("assistant", "No.")] * 2]),
        (characters, [("user", "Hi\n\nAssistant:\nNo"), ("assistant", "Hi\n\nUser:\nNo")]),
        (Tokenizer.from_bytes(), [("user", "Ça va?"), ("assistant", "Très"), ("assistant", "")]),
    ]:
        messages = [{"role": role, "content": content} for role, content in turns]
        # The engine's own layout.
        ((ids, spans),) = encode_conversation(tokenizer, Conversation(messages), context=1024)
        labels = np.full(len(ids), -1)
        for start, stop in spans:
            labels[start:stop] = ids[start:stop]
        given = f"the messages {turns}"
        inputs, targets = _lists(lay_out(messages, tokenizer), 2, "the inputs and the targets")
        end, wanted = tokenizer.end_of_text, labels[1:]
        causes = {
            "the last token is only a target, and not an input": ids,
            "no end-of-text follows the assistant's content": ids[ids != end][:-1],
        }
        hint = f"the inputs should spell {tokenizer.decode(ids[:-1])!r}"
        compare(inputs, ids[:-1], given, causes, hint, "`inputs`")
        last = np.where(np.arange(len(ids)) < spans[-1, 0], -1, labels)[1:]
        causes = {
            "nothing is masked": ids[1:],
            "a position's target is the next token, and not its own": labels[:-1],
            "the end of the turn is no target, so the model would never learn to stop": np.where(
                wanted == end, -1, wanted
            ),
            "only the last of the assistant's turns has targets": last,
            "the mask is one place late: it goes by the target, and not by the input": np.where(
                labels[:-1] == -1, -1, ids[1:]
            ),
        }
        hint = "only the assistant's content and its end are targets. Go by where they were put"
        compare(targets, wanted, given, causes, hint, "`targets`")


def check_arrange(arrange):
    for lengths, context, fewest in [
        ([5, 5], 10, 1),
        ([3, 3, 3, 7, 7, 7], 10, 3),
        ([8], 8, 1),
        ([2, 11, 5, 16, 7, 9, 14, 4, 12, 1, 15, 6, 10], 16, 7),
        ([4, 9, 4, 12, 4, 9, 2, 12, 3], 20, 3),
    ]:
        given = f"With lengths {lengths} and a context of {context}"
        rows = arrange(list(lengths), context)
        require(rows is not None, f"{given}, the result is None.\nLikely cause: no `return`.")
        rows = [[int(i) for i in row] for row in rows]
        given += f", the rows are {rows}."
        placed = sorted(i for row in rows for i in row)
        require(placed == [*range(len(lengths))], f"{given} Each index should occur just once.")
        fullest = max(sum(lengths[i] for i in row) for row in rows)
        require(fullest <= context, f"{given} One of them holds {fullest} tokens.")
        require(
            len(rows) <= fewest,
            f"{given} They could go into {fewest}.\nHint: take the longest first, try every row "
            "so far, and let a row be exactly full.",
        )


def check_pack(pack):
    three = [([5, 6, 7], [-1, 7, 9]), ([5, 0], [0, 9]), ([8, 9, 3, 4], [9, -1, -1, 9])]
    for examples, context in (three[:2], 8), (three, 9), (three, 11), (three[2:], 6):
        given = f"the examples {examples} and a context of {context}"
        found = pack([(list(x), list(y)) for x, y in examples], context)
        found = _lists(found, 4, "inputs, targets, positions and documents")
        sizes = [len(x) for x, _ in examples]
        spare = context - sum(sizes)
        inputs, targets = ([token for x in examples for token in x[i]] for i in (0, 1))
        compare(found[0], inputs + [0] * spare, given, what="`inputs`", hint="pad with 0")
        causes = {"the padding has targets, which the model would learn": targets + [0] * spare}
        compare(found[1], targets + [-1] * spare, given, causes, what="`targets`")
        positions = [place for size in sizes for place in range(size)] + [0] * spare
        hint = "positions start again from 0 in each example, and the padding's are all 0"
        compare(found[2], positions, given, hint=hint, what="`positions`")
        documents, owners = found[3], np.repeat(range(len(sizes) + 1), [*sizes, spare])
        require(
            len(documents) == context
            and ((documents[:, None] == documents) == (owners[:, None] == owners))[
                : sum(sizes)
            ].all(),
            f"With {given}, `documents` is {documents.tolist()}. The tokens of an example should "
            f"share an id that no other token has, as in {owners.tolist()}.",
        )


def _layer(rng, inputs, outputs, bias):
    layer = nn.Linear(inputs, outputs, bias)
    for parameter in layer.parameters():
        parameter.assign(rng.standard_normal(parameter.shape))
        parameter.requires_grad = False
    return layer


def _plain(layer, x):
    return x @ layer.weight.numpy().T + (0 if layer.bias is None else layer.bias.numpy())


def check_LoRA(LoRA):
    rng = np.random.default_rng(0)
    for inputs, outputs, rank, scale, bias in (5, 3, 2, 3.0, True), (4, 4, 1, 0.5, False):
        given = f"a layer from {inputs} to {outputs}, a rank of {rank} and a scale of {scale}"
        layer = _layer(rng, inputs, outputs, bias)
        x = rng.standard_normal((2, 3, inputs)).astype(np.float32)
        plain, adapter = _plain(layer, x), LoRA(layer, rank, scale)
        require(
            getattr(adapter, "layer", None) is layer and getattr(adapter, "scale", None) == scale,
            "Keep `layer` and `scale` as attributes, since `merge` will need them.",
        )
        trained = {name: p.shape for name, p in adapter.named_parameters() if p.requires_grad}
        shapes = {"a": (rank, inputs), "b": (outputs, rank)}
        require(trained == shapes, f"With {given}, it trains {trained}, and should train {shapes}.")
        hint = "a new adapter should change nothing, so `b` starts at zero"
        compare(adapter(tensor(x)), plain, given, hint=hint, what="the first output")
        require(adapter.a.numpy().any(), "`a` starts at zero, so neither matrix would ever move.")

        a, b = (rng.standard_normal(shape) for shape in shapes.values())
        adapter.a.assign(a)
        adapter.b.assign(b)
        given += ", once `a` and `b` have been trained"
        y, change = adapter(tensor(x)), x @ (b @ a).T
        causes = {
            "the adapter's part is not added": plain,
            "the scale is missing": plain + change,
            "the scale is for the adapter's part alone": scale * (plain + change),
        }
        compare(y, plain + scale * change, given, causes, tolerance=1e-4)
        hint = "stay with tensors in `forward`: the tape cannot follow `.numpy()`"
        require(getattr(y, "requires_grad", False), f"The output has no gradient.\nHint: {hint}.")
        y.sum().backward()
        slope = scale * np.outer(np.ones(outputs), x.sum((0, 1)))  # for b @ a
        for name, expected in ("a", b.T @ slope), ("b", slope @ a.T):
            grad = getattr(adapter, name).grad
            require(grad is not None, f"No gradient reaches `{name}`.\nHint: {hint}.")
            compare(grad, expected, given, what=f"`{name}`'s gradient", tolerance=1e-4)


class _Wrapped(nn.Module):
    def __init__(self, layer):
        self.layer, self.scale = layer, 1.0
        self.a, self.b = nn.Parameter([[1.0]]), nn.Parameter([[0.0]])


def check_adapt(adapt):
    for family, tied in ("gpt2", True), ("llama", False):
        sizes = dict(layers=2, heads=2, width=8, context=4, vocab_size=8)
        model = build_model(ModelConfig(family=family, tied=tied, **sizes))
        old = dict(model.named_parameters())
        layers = [x for x in model.modules() if isinstance(x, nn.Linear)]
        adapt(model, _Wrapped)
        adapters = [x for x in model.modules() if isinstance(x, _Wrapped)]
        require(
            sorted(id(x.layer) for x in adapters) == sorted(map(id, layers)),
            f"The model had {len(layers)} linear layers, and now has {len(adapters)} adapters. "
            "Each layer should be replaced by `wrap(layer)`, once, wherever it is.",
        )
        loose = [name for name, p in old.items() if p.requires_grad]
        require(not loose, f"These are not frozen: {', '.join(loose[:3])}.")
        require(
            all(x.a.requires_grad and x.b.requires_grad for x in adapters),
            "The adapters are frozen too, so nothing would be trained.\nHint: freeze first.",
        )


def check_merge(merge):
    from lessons.solutions.t23 import LoRA

    rng = np.random.default_rng(0)
    for inputs, outputs, scale, bias in (5, 3, 3.0, True), (4, 4, 0.5, False):
        given = f"a layer from {inputs} to {outputs}, bias={bias}, and a scale of {scale}"
        adapter = LoRA(layer := _layer(rng, inputs, outputs, bias), 2, scale)
        adapter.b.assign(rng.standard_normal((outputs, 2)))
        x = rng.standard_normal((3, inputs)).astype(np.float32)
        plain, change = _plain(layer, x), x @ (adapter.b.numpy() @ adapter.a.numpy()).T
        new = merge(adapter)
        require(type(new) is nn.Linear, f"Return a plain nn.Linear, not {type(new).__name__}.")
        hint = "the old layer was changed. Put the sum into a new one"
        compare(_plain(layer, x), plain, given, hint=hint, what="the base's output")
        causes = {
            "the scale is missing": plain + change,
            "the bias was left behind": x @ layer.weight.numpy().T + scale * change,
        }
        hint = "the new weight is W + scale * B @ A"
        compare(new(tensor(x)), plain + scale * change, given, causes, hint, "its output", 1e-4)
        require(bias or new.bias is None, f"With {given}, the new layer has gained a bias.")


class _Reader(nn.Module):
    """A stand-in for a model, whose logits depend on every token so far, and on their order."""

    def __init__(self, offset):
        self.table, self.offset = np.random.default_rng(0).standard_normal((8, 6, 6)), offset

    def logits(self, ids):
        return self.table[np.arange(ids.shape[-1]), ids].cumsum(-2)

    def forward(self, ids):
        return tensor((self.logits(ids.numpy()) + self.offset).astype(np.float32))


def check_score(score):
    for prompt, choice, offset in ([1, 4, 2], [3, 0, 5], 0), ([2], [2], 0), ([5, 1], [0, 3], 1000):
        model, ids = _Reader(offset), np.array(prompt + choice)
        logits = model.logits(ids)
        log_p = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        places = np.arange(len(prompt), len(ids))
        each = log_p[places - 1, choice]
        causes = {
            "the prompt's tokens were scored too": log_p[range(len(ids) - 1), ids[1:]].sum(),
            "a token is predicted by the position before it": log_p[places, choice].sum(),
            "that is the mean, and not the sum": each.mean(),
            "that is the loss, which has the other sign": -each.sum(),
            "logits are not yet log-probabilities": logits[places - 1, choice].sum(),
            "`exp` overflowed: subtract the largest logit first": lambda x: not np.isfinite(x),
        }
        given = f"the prompt {prompt}, the choice {choice} and logits near {offset}"
        with np.errstate(all="ignore"):
            found = score(model, list(prompt), list(choice))
        compare(found, each.sum(), given, causes, what="the score", tolerance=1e-3)


def check_accuracies(accuracies):
    cases = [  # choices, scores, the answer, and whether it wins: in all, and for each character
        (["no", "certainly"], [-3, -4.5], 1, (0, 1)),
        (["a b", "cdefgh", "i"], [-3, -4, -5], 1, (0, 1)),
        (["yes", "nay"], [-2, -2], 0, (1, 1)),
        (["yes", "nay"], [-2, -2], 1, (0, 0)),
        (["a", "bcde", "fg", "hij"], [-9, -8, -1, -7], 2, (1, 1)),
        (["é", "ab"], [-2, -3], 1, (0, 1)),
        (["so", "perhaps"], [-1, -2], 0, (1, 0)),
    ]
    for some in cases, cases[:4]:
        questions = [{"prompt": "Well? ", "choices": x[0], "answer": x[2]} for x in some]
        found, n = accuracies(questions, [list(map(float, x[1])) for x in some]), len(some)
        given = f"(choices, scores, answer) of {[x[:3] for x in some]}"
        hints = {
            "accuracy": "the highest score wins, and of equal ones the first",
            "accuracy_norm": "divide each score by the number of its own choice's characters",
        }
        for (name, hint), marks in zip(
            hints.items(), np.array([x[3] for x in some]).T, strict=True
        ):
            for key in name, f"{name}_stderr":
                require(isinstance(found, dict) and key in found, f"Return a dict with {key!r}.")
            compare(found[name], marks.mean(), given, hint=hint, what=name)
            causes = {
                "divide by n - 1, and not by n": marks.std() / n**0.5,
                "the square root is missing": marks.var(ddof=1) / n,
            }
            key, hint = f"{name}_stderr", "each kind of accuracy has its own p"
            compare(found[key], marks.std(ddof=1) / n**0.5, given, causes, hint, key)
