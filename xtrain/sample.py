"""Write a prompt and the model's continuation of it, and nothing else, to standard output."""

import argparse
import itertools
import sys
from collections.abc import Sequence

from xtrain import cli
from xtrain.errors import XtrainError
from xtrain.generate import generate, generate_batch
from xtrain.pretrained import load_model
from xtrain.user_model.interface import max_context


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    """Each is parsed to the keyword of `generate` that has its name."""
    add = parser.add_argument
    add("--tokens", type=int, default=200, metavar="N", help="at most this many (200)")
    add("--temperature", type=float, default=0.8, metavar="X", help="0 is greedy (0.8)")
    add("--top-k", type=int, default=0, metavar="K", help="sample from the K likeliest")
    add("--top-p", type=float, default=1.0, metavar="P", help="and from those that add up to P")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this; repeatable")
    add("--seed", type=int, metavar="N", help="without it, each sample differs")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain sample", description=__doc__)
    cli.add_model(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="what to continue")
    parser.add_argument(
        "--samples", type=int, default=1, metavar="N", help="this many at once, with --- between"
    )
    add_sampling_options(parser)
    cli.add_compute_keys(parser)
    options = vars(parser.parse_intermixed_args(argv))
    overrides = cli.use_compute_keys(
        options.pop("compute"), 'Give a prompt as --prompt "two words"'
    )
    prompt, samples = options.pop("prompt"), options.pop("samples")
    if samples < 1:
        raise XtrainError(f"samples is {samples}: expected 1 or more")

    model, tokenizer = load_model(options.pop("model"), *overrides)
    if len(tokenizer.encode_prompt(prompt)) > (longest := max_context(model)):
        print(f"xtrain: the model sees only the prompt's last {longest} tokens", file=sys.stderr)
    if samples == 1:
        for chunk in itertools.chain([prompt], generate(model, tokenizer, prompt, **options)):
            print(chunk, end="", flush=True)
    else:
        completions = generate_batch(model, tokenizer, [prompt] * samples, **options)
        print(*(prompt + completion.text for completion in completions), sep="\n---\n", end="")
    if sys.stdout.isatty():
        print()


if __name__ == "__main__":
    main()
