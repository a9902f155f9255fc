"""Continue a prompt with a model, and write the whole text to standard output."""

import argparse
import itertools
import sys
from collections.abc import Sequence

from xtrain import backend, cli, memory
from xtrain.backend.settings import Settings
from xtrain.errors import XtrainError
from xtrain.generate import generate, generate_batch
from xtrain.pretrained import load_model
from xtrain.user_model.interface import max_context

SAMPLE_BYTES = 2000  # at least, for one sample's random generator, tokens and text


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    """Each is parsed to the keyword of `generate` that has its name."""
    add = parser.add_argument
    add(
        "--tokens",
        type=int,
        default=200,
        metavar="N",
        help="the most tokens to generate (default: 200)",
    )
    add(
        "--temperature",
        type=float,
        default=0.8,
        metavar="X",
        help="divide the logits by X; 0 always takes the likeliest token (default: 0.8)",
    )
    add("--top-k", type=int, default=0, metavar="K", help="sample only from the K likeliest tokens")
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample only from the fewest tokens whose probabilities add up to P",
    )
    add(
        "--stop",
        action="append",
        default=[],
        metavar="TEXT",
        help="stop just before TEXT would appear; it may be given several times",
    )
    add("--seed", type=int, metavar="N", help="make the result repeatable (default: a random seed)")


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain sample", description=__doc__)
    cli.add_model(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument(
        "--samples",
        type=int,
        default=1,
        metavar="N",
        help="generate N continuations, separated by lines of --- (default: 1)",
    )
    add_sampling_options(parser)
    cli.add_compute_keys(parser)
    options = vars(cli.parse_with_keys(parser, argv))
    overrides = cli.use_compute_keys(
        options.pop("overrides"), 'Give a prompt as --prompt "two words"'
    )
    prompt, samples = options.pop("prompt"), options.pop("samples")
    if samples < 1:
        raise XtrainError(f"samples is {samples}: expected 1 or more")
    with backend.using(Settings()):  # the texts are kept on the host
        memory.require(samples * SAMPLE_BYTES, backend.free_memory(), "Lower --samples")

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
