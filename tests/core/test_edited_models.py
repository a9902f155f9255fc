"""An edit to a stock model counts everywhere."""

import inspect
import textwrap

import numpy as np
import pytest
import torch

import xtrain
from tests.support.decoding import cached_logits, random_model
from tests.support.helpers import assert_close, slow, toy_config, toy_corpus
from xtrain import ops, tensor
from xtrain.fusion import head
from xtrain.models import Transformer, build_model, transformer
from xtrain.trainer import Trainer


@pytest.mark.parametrize("most_logits", [1 << 28, 600])
def test_an_edit_to_forward_counts_at_every_size(device, most_logits, monkeypatch):
    plain = Transformer.forward
    monkeypatch.setattr(head, "MOST_LOGITS", most_logits)
    monkeypatch.setattr(Transformer, "forward", lambda *args: 3 * ops.tanh(plain(*args) * 9))
    trainer = Trainer(toy_config(device), corpus=toy_corpus())

    def loss_of(inputs, targets):
        logits = torch.tensor(plain(trainer.model, tensor(inputs)).numpy()).double()[..., :65]
        capped, wanted = 3 * torch.tanh(logits * 9).flatten(0, 1), torch.tensor(targets).long()
        return torch.nn.functional.cross_entropy(capped, wanted.ravel()).item()

    scored, trained = (
        loss_of(*trainer.corpus.val.windows(8, 64)),
        loss_of(*trainer.corpus.train.batch(0, 0, 4, 8)),
    )
    assert trainer.evaluate()["val_loss"] == pytest.approx(scored, rel=1e-5)
    trainer.step()
    assert trainer.metrics()["loss"] == pytest.approx(trained, rel=1e-5)


@pytest.mark.parametrize(
    "keys",
    [dict(bias=True), slow(dict(family="llama")), slow(dict(family="llama", experts=2))],
    ids=str,
)
def test_replacing_any_layer_changes_the_loss_and_the_sample(keys):
    def results(number):
        def build(config):
            model = build_model(config)
            if number:
                layer = model.modules()[number]

                class Changed(type(layer)):
                    def forward(self, *args):
                        y = super().forward(*args)
                        return y + ops.tanh(y * 5)

                layer.__class__ = Changed
            return model

        config = toy_config("cpu", model=dict(tied=False, layers=2, **keys))
        trainer = Trainer(config, corpus=toy_corpus(), model=build)
        with xtrain.no_grad():
            cached = cached_logits(trainer.model.eval(), 8)([1, 2, 3]).sum()
        scored = trainer.evaluate()["val_loss"]
        trainer.step()
        return np.array([cached, scored, trainer.metrics()["loss"]]), len(trainer.model.modules())

    unchanged, count = results(0)
    for number in range(1, count):
        assert (results(number)[0] != unchanged).all(), number


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_edit_to_the_attention_call_is_sampled_with_a_cache_too(family, monkeypatch):
    ids, model = [3, 1, 4, 1, 5, 9], random_model(family).eval()
    unedited = model(tensor([ids])).numpy()[0, 1:]
    source = textwrap.dedent(inspect.getsource(transformer.Attention.forward))
    assert source.count("ops.attention(q,") == 1
    exec(source.replace("ops.attention(q,", "-ops.attention(q * 3,"), vars(transformer), made := {})
    monkeypatch.setattr(transformer.Attention, "forward", made["forward"])
    with xtrain.no_grad():
        uncached, predict = model(tensor([ids])).numpy()[0, 1:], cached_logits(model, 8)
        assert_close([predict(ids[:end]) for end in range(2, 7)], uncached, 2e-5)
    assert np.abs(uncached - unedited).max() > 0.1
