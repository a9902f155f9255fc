"""Text to tokens to batches. `prepare` does it all, and docs/data.md is the manual.

Data flows through the modules in this order:

    sources, selection          a path names files, for training and for validation
    formats, records, reader    the files become one stream of records
    text_splits, vocabulary     the stream is cut in two, and a tokenizer is made for it
    tokenizing                  records become token ids, through `streaming` or `chat`
    shards                      the ids are stored in the cache, and mapped into memory
    splits, examples, packed    the ids become batches

`preparation` drives that, through `from_text` or `from_shards`, and returns a `Corpus`.
"""

from xtrain.data.chat import chat_prompt
from xtrain.data.corpus import Corpus
from xtrain.data.evaluation import evaluation_batches
from xtrain.data.examples import Conversations, Examples
from xtrain.data.formats import Undecodable, read_text
from xtrain.data.preparation import prepare
from xtrain.data.reader import Reader
from xtrain.data.splits import Split, windows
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
    "prepare",
    "read_text",
    "windows",
]
