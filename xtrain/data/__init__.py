"""Text to tokens to batches. `prepare` does it all, and docs/your-own-text.md is the manual.

Data flows through the modules in this order:

    sources             a path names files, for training and for validation
    formats, records    the files become one stream of records
    messages            a conversation, in whichever shape, becomes `messages`
    from_text           the stream is cut in two, and a `tokenizer` is made for it
    streaming, chat     records become token ids, a conversation's by way of its `template`
    shards              the ids are stored in the `cache`, and mapped into memory
    splits, examples    the ids become batches
    mixture             a batch may take its sequences from several corpora

`corpus` drives that. `replies` goes the other way, from a model's text to a message.
"""

from xtrain.data.arrays import from_arrays
from xtrain.data.chat import chat_prompt
from xtrain.data.corpus import Corpus, prepare
from xtrain.data.examples import Conversations, Examples
from xtrain.data.formats import Undecodable, read_text
from xtrain.data.records import Reader
from xtrain.data.splits import Split, windows
from xtrain.data.streaming import evaluation_batches
from xtrain.data.tokenizer import Tokenizer

__all__ = [
    "Conversations",
    "Corpus",
    "Examples",
    "Reader",
    "Split",
    "Tokenizer",
    "Undecodable",
    "chat_prompt",
    "evaluation_batches",
    "from_arrays",
    "prepare",
    "read_text",
    "windows",
]
