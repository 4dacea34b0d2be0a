"""Hugging Face's models, converted. They are tiny and built from configurations, so nothing is downloaded."""

import copy
import re
import sys

import pytest
import safetensors.torch
import torch
from test_pruning import _assert_alike, _sparse_names, _zeroed
from torch import nn

from sparsa.nn import densify, load_sparse, sparsify

SIZES = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0},
    "distilbert": {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2},
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
}
HEADS = {"gpt2": "CausalLM", "distilbert": "SequenceClassification", "t5": "Seq2SeqLM"}


@pytest.mark.parametrize(
    ("name", "count"),
    [("gpt2", 4), *(pytest.param(*each, marks=pytest.mark.full) for each in [("distilbert", 8), ("t5", 16)])],
)
def test_a_model_converts_saves_and_comes_back(name, count, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(name, vocab_size=50, **SIZES[name])
    auto, tokens = getattr(transformers, f"AutoModelFor{HEADS[name]}"), torch.randint(50, (2, 7))

    def run(model):
        return model(tokens, **({"decoder_input_ids": tokens} if name == "t5" else {})).logits

    dense = auto.from_config(config).eval()
    for layer in dense.modules():
        if isinstance(layer, (nn.Linear, transformers.Conv1D)):
            _zeroed(layer)
    model = sparsify(copy.deepcopy(dense))
    assert len(_sparse_names(model)) == count  # a head that is tied to the embedding stays dense
    _assert_alike(model, dense, run)

    model.save_pretrained(tmp_path)
    fresh = auto.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    load_sparse(fresh, safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.equal(run(fresh), run(model))
    assert all(module.training is False for module in fresh.modules())

    assert repr(densify(fresh)) == repr(dense) and list(fresh.state_dict()) == list(dense.state_dict())
    torch.testing.assert_close(fresh.state_dict(), dense.state_dict(), rtol=0, atol=0)
    assert run(model.bfloat16()).dtype == model.dtype == torch.bfloat16


def test_the_distilbert_example(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    import pruned_distilbert

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "and"]
    config = transformers.DistilBertConfig(vocab_size=len(words), **SIZES["distilbert"])
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.DistilBertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pruned_distilbert.py", "--model", str(tmp_path), "--batch", "1"])
    pruned_distilbert.main()
    output = capsys.readouterr().out
    assert "6 layers converted" in output
    assert float(re.findall(r"masked dense model's label for 8 of 8 .* at most (\S+)\.", output)[0]) < 1e-6
