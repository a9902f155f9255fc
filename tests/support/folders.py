"""Small random models in folders, written by transformers ("their") and by xtrain ("our")."""

import json

import numpy as np
import tokenizers
import torch
import transformers

import xtrain
from xtrain import checkpoint, evaluate
from xtrain.config import Config, ModelConfig
from xtrain.data import Tokenizer
from xtrain.models import build_model
from xtrain.pretrained import load_model
from xtrain.train import train

TEXT = "The tide comes in , and the tide goes out.\n  Ça va? 潮 isn't  late!\n" * 12
CONTEXT = 80
LLAMA = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 32,
    "intermediate_size": 40,
    "max_position_embeddings": CONTEXT,
}
GPT2 = {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": CONTEXT}
KINDS = {
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": (
        "gpt2",
        GPT2 | {"tie_word_embeddings": False, "n_inner": 24, "layer_norm_epsilon": 0.01},
    ),
    "llama": (
        "llama",
        LLAMA | {"num_key_value_heads": 2, "rope_theta": 50.0, "rms_norm_eps": 0.01},
    ),
    "llama-tied": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", LLAMA | {"num_key_value_heads": 1, "num_local_experts": 3}),
    "gpt2-relu": ("gpt2", GPT2 | {"activation_function": "relu"}),
    "llama-gelu": ("llama", LLAMA | {"head_dim": 12, "hidden_act": "gelu_pytorch_tanh"}),
    "mistral": ("mistral", LLAMA | {"num_key_value_heads": 2, "sliding_window": 5}),
    "qwen2": ("qwen2", LLAMA | {"num_key_value_heads": 2}),
    "qwen3": ("qwen3", LLAMA | {"num_key_value_heads": 2, "head_dim": 16}),
}


def their_model(folder, kind="llama", dtype=torch.float32, **saving):
    """Saves a random model. Every weight is disturbed, so that no bias is 0 and no gain is 1."""
    model_type, sizes = KINDS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=257, bos_token_id=256, eos_token_id=256, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **saving)
    (folder / "tokenizer.json").write_text(Tokenizer.from_bytes().to_json(), "utf-8")
    return open_theirs(folder)


def open_theirs(source):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval().requires_grad_(False)


def their_logits(model, ids):
    return model(torch.tensor(np.array([ids], np.int64))).logits[0].numpy()


def our_logits(source, ids):
    model, tokenizer = load_model(source)
    with xtrain.no_grad():
        return model(xtrain.tensor([ids])).numpy()[0, :, : tokenizer.vocab_size]


def their_nats(model, ids, context):
    """The loss of each token but the first."""
    starts = range(0, len(ids) - 1, context)
    logits = np.concatenate([their_logits(model, ids[:-1][at : at + context]) for at in starts])
    targets = torch.tensor(ids[1:]).long()
    return torch.nn.functional.cross_entropy(torch.tensor(logits), targets, reduction="none")


def their_greedy(model, ids, count):
    model.generation_config.eos_token_id = None
    made = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return made[0, len(ids) :].tolist()


def our_run(folder, tokenizer, **keys):
    """A run folder whose checkpoint holds random weights."""
    sizes = {"layers": 2, "heads": 4, "width": 32, "context": CONTEXT, "vocab_size": 320}
    config, rng = ModelConfig(**sizes | keys), np.random.default_rng(0)
    weights = {
        name: x + 0.15 * rng.standard_normal(x.shape, np.float32)
        for name, x in build_model(config).state_dict().items()
    }
    folder.mkdir(exist_ok=True)
    saved = checkpoint.Checkpoint(Config(model=config), tokenizer, 1, weights, {})
    checkpoint.save(folder / "checkpoint.safetensors", saved)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


IDS = Tokenizer.from_bytes().encode(TEXT)[:CONTEXT].tolist()


def name_another_end(folder, named=255):
    """Token 255, a byte that UTF-8 never uses, becomes a second special token."""
    spec = json.loads((folder / "tokenizer.json").read_text("utf-8"))
    spec["model"]["vocab"]["<|turn|>"] = spec["model"]["vocab"].pop("ÿ")
    spec["added_tokens"].insert(0, spec["added_tokens"][0] | {"id": 255, "content": "<|turn|>"})
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    edit_config(folder, eos_token_id=named)


def metaspace_tokenizer():
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.train_from_iterator(
        [TEXT], vocab_size=70, special_tokens=["<unk>", "</s>"], show_progress=False
    )
    return Tokenizer.from_json(backend.to_str())


TOKENIZERS = {
    "byte": Tokenizer.from_bytes,
    "char": lambda: Tokenizer.from_characters(TEXT),
    "char-with-end": lambda: Tokenizer.from_characters(TEXT, end_of_text=True),
    "bpe": lambda: Tokenizer.train_bpe([TEXT], 280),
    "file": metaspace_tokenizer,
}


def scores(capsys, *argv, device="cpu"):
    capsys.readouterr()
    evaluate.main([*map(str, argv), "--json", f"compute.device={device}", "compute.precision=fp32"])
    return json.loads(capsys.readouterr().out)


def tune(start, data, run, *more, device="cpu"):
    keys = [f"model.init={start}", f"data.path={data}", f"run.dir={run}", "model.context=32"]
    keys += ["train.steps=10", "train.batch=4", "train.sample_tokens=0", "optim.warmup=0"]
    return train(Config(), *keys, f"compute.device={device}", "compute.precision=fp32", *more)
