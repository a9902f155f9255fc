"""Run lm-eval's tasks on a MODEL."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from xtrain import cli, nn, tasks
from xtrain.data import Tokenizer
from xtrain.errors import XtrainError
from xtrain.evaluate import context_for, scorer_for
from xtrain.generate import generate
from xtrain.pretrained import load_model
from xtrain.scoring import Ending

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import simple_parse_args_string
except ModuleNotFoundError as error:
    error.msg += '. In xtrain\'s folder, run: pip install ".[lm-eval]"'
    if __name__ == "__main__":
        sys.exit(f"xtrain: {error}")
    raise

__all__ = ["XtrainLM"]


@register_model("xtrain")
class XtrainLM(LM):
    """A model as lm-eval wants it. It works on the device in use, and makes its own batches."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, context: int = 0) -> None:
        super().__init__()
        self.model, self._tokenizer = model, tokenizer
        self.max_length = context_for(model, context)
        self._scorer = scorer_for(model, tokenizer)

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict, additional_config: Any = None) -> "XtrainLM":
        if "pretrained" not in arg_dict:
            raise XtrainError("the model's arguments need pretrained=MODEL")
        loaded = load_model(str(arg_dict["pretrained"]), *arg_dict.get("overrides", []))
        return cls(*loaded, arg_dict.get("context", 0))

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> "XtrainLM":
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string))

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Each request is encoded by itself, so that its score does not depend on the others."""
        pairs = [tuple(request.args) for request in requests]
        endings: list[Ending] = []
        for prompt, choice in pairs:
            encoded, notes = tasks.encode_choices(
                self._tokenizer, prompt, [choice], self.max_length
            )
            endings += encoded
            for note in notes:
                warnings.warn(f"in some requests, {note}", stacklevel=1)  # which is shown once
        scores = self._scorer.endings(endings, greedy=True)
        for pair, score in zip(pairs, scores, strict=True):
            self.cache_hook.add_partial("loglikelihood", pair, score)
        return scores

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        windows = [self._windows(*request.args) for request in requests]
        scores = iter(self._scorer.endings([window for some in windows for window in some]))
        return [sum((next(scores)[0] for _ in some), 0.0) for some in windows]

    def _windows(self, text: str) -> list[Ending]:
        """Every token is predicted once. The last window reaches back, so that it too is full."""
        start, size = tasks.opening(self._tokenizer), self.max_length
        ids, windows = (*start, *self._tokenizer.encode(text).tolist()), []
        for at in range(len(start), len(ids), size):
            end = min(at + size, len(ids))
            windows.append(Ending(ids[max(0, end - 1 - size) : end - 1], ids[at:end]))
        return windows

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts = []
        for request in tqdm(requests, disable=None, leave=False):
            texts.append(self._continuation(*request.args))
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts

    def _continuation(self, prompt: str, asked: dict[str, Any]) -> str:
        options: dict[str, Any] = dict(normalize_gen_kwargs(asked))
        stop, tokens = list(filter(None, options.pop("until"))), options.pop("max_gen_toks")
        temperature = options.pop("temperature", 1.0 if options.pop("do_sample") else 0.0)
        top_k, top_p = options.pop("top_k", 0), options.pop("top_p", 1.0)
        if options:
            warnings.warn(f"not used in generating: {', '.join(options)}", stacklevel=1)
        # The prompt is cut so that the answer fits. If none of it would be left, the window slides.
        ids = self._tokenizer.encode(prompt)
        kept = self.max_length - tokens - len(self._tokenizer.begin_tokens)
        if 0 < kept < len(ids):
            prompt = self._tokenizer.decode(ids[-kept:]).lstrip("\ufffd")  # half a character
        options = dict(stop=stop, tokens=tokens, temperature=temperature, top_k=top_k, top_p=top_p)
        options |= dict(context=self.max_length, seed=np.random.randint(2**31))  # lm-eval seeds it
        return "".join(generate(self.model, self._tokenizer, prompt, **options))


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m xtrain.harness",
        usage="%(prog)s MODEL --tasks NAME,... [--context N] [section.key=value ...] [OPTION ...]",
        description=__doc__,
        epilog="The keys are those of evaluate. For the other options, see: lm-eval run --help",
        allow_abbrev=False,
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a Hugging Face folder or a hub name, before any option",
    )
    parser.add_argument(
        "--context",
        type=int,
        default=0,
        metavar="N",
        help="the most tokens that the model sees (default: its context)",
    )
    args, rest = parser.parse_known_args(argv)
    keys = [word for word in rest if word.startswith(("compute.", "model."))]
    for option, instead in [("--device", "compute.device"), ("--model", "MODEL")]:
        if any(word.startswith(option) for word in rest):
            raise XtrainError(f"{option} is not used here: set {instead} in its place")
    if any(word.startswith("--apply_chat_template") for word in rest):
        raise XtrainError("--apply_chat_template is not supported")
    overrides = cli.use_compute_keys(keys, "")
    model = json.dumps(dict(pretrained=args.model, overrides=overrides, context=args.context))
    ours, theirs = sys.argv, ["lm-eval", "run", "--model", "xtrain", "--model_args", model]
    sys.argv = theirs + [word for word in rest if word not in keys]  # it reads no other list
    try:
        cli_evaluate()
    except ValueError as error:
        if not str(error).startswith(("Tasks not found", "No tasks")):
            raise
        raise XtrainError(
            f"{str(error).rstrip('.')}. Name them after MODEL, as --tasks NAME,..."
        ) from None
    finally:
        sys.argv = ours


if __name__ == "__main__":
    main()
