"""Prune a sentiment classifier, convert it, and compare it with the masked dense model. It needs `transformers`.

Pruning alone costs accuracy: at 90% the model is no longer useful until it is trained again, which this example does
not do. Conversion costs none, as the converted model computes what the masked one does.
"""

import argparse
import copy
import tempfile
import timeit
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, logging

import sparsa

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = [
    "A warm, funny film that I would happily watch again.",
    "The cast is superb, and the ending is earned.",
    "I expected little, and left the cinema grinning.",
    "Beautifully shot, with a score to match.",
    "Two hours that I will never get back.",
    "The plot makes no sense, and the jokes fall flat.",
    "Even the actors look bored.",
    "A loud, lazy sequel to a much better film.",
]


@torch.no_grad()
def prune(model: nn.Module, sparsity: float) -> None:
    """Zero the smallest weights of each linear layer but the head's."""
    for layer in model.base_model.modules():
        if isinstance(layer, nn.Linear) and (count := round(sparsity * layer.weight.numel())):
            sizes = layer.weight.abs()
            layer.weight[sizes <= sizes.flatten().kthvalue(count).values] = 0


def megabytes(model: nn.Module, layers: list[str]) -> float:
    """Of some layers, in a checkpoint."""
    return sum(each.nbytes for name in layers for each in model.get_submodule(name).state_dict().values()) / 1e6


@torch.inference_mode()
def milliseconds(model: nn.Module, tokens: Tensor) -> float:
    return 1e3 * min(timeit.repeat(lambda: model(tokens).logits.sum().item(), number=1, repeat=3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--batch", type=int, default=16, help="sequences of 128 tokens to time")
    options = parser.parse_args()
    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    masked = AutoModelForSequenceClassification.from_pretrained(options.model).to(device)
    reviews = AutoTokenizer.from_pretrained(options.model)(REVIEWS, padding=True, return_tensors="pt").to(device)

    @torch.no_grad()
    def logits(model: nn.Module) -> Tensor:
        return model(reviews["input_ids"], reviews["attention_mask"]).logits

    original = logits(masked)
    prune(masked, options.sparsity)
    converted = sparsa.nn.sparsify(copy.deepcopy(masked), min_sparsity=options.sparsity)
    layers = [name for name, layer in converted.named_modules() if isinstance(layer, sparsa.nn.SparseLinear)]
    tokens = torch.randint(masked.config.vocab_size, (options.batch, 128), device=device)

    print(f"{len(layers)} layers converted at {options.sparsity:.0%} sparsity")
    print(f"{'':14}{'these layers':>14}{'checkpoint':>14}{f'{options.batch} × 128 tokens':>18}")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "model.safetensors"
        for name, model in (("masked dense", masked), ("converted", converted)):
            model.save_pretrained(folder)
            sizes = f"{megabytes(model, layers):11.1f} MB{file.stat().st_size / 1e6:11.1f} MB"
            print(f"{name:14}{sizes}{milliseconds(model, tokens):15.0f} ms")
        loaded = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder)).to(device).eval()
        sparsa.nn.load_sparse(loaded, safetensors.torch.load_file(file))

    expected, actual = logits(masked), logits(loaded)
    for name, other in (("masked dense", expected), ("unpruned", original)):
        same = int((actual.argmax(1) == other.argmax(1)).sum())
        print(
            f"Saved and loaded, it gives the {name} model's label for {same} of {len(REVIEWS)} reviews; "
            f"logits differ by at most {(actual - other).abs().max():.1e}."
        )
    print("Pruning alone costs accuracy: train the pruned model before you use it.")


if __name__ == "__main__":
    main()
