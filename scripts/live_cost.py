"""What policies hold, lose and take in a live cache, whose pages are really written and decoded.

    python scripts/live_cost.py wiki.test.raw none llamacpp search/policy.yaml

It feeds one window to `kvlab.PagedCache`: half as a prompt, then pieces of 64, then the last tokens one by one. KL is
against the stock model's logits, over the second half; the time is the median of those last steps.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch

import kvlab
from kvlab.data.sources import Data, load_corpus
from kvlab.models.backend import Backend
from kvlab.models.loading.source import ModelSource

WINDOW, PIECES = 1024, [512, *[64] * 7, 48, *[1] * 16]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("policies", nargs="+", help="as PagedCache takes them")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    source = ModelSource(args.model)
    ids = load_corpus(Data("file", WINDOW, 1, path=args.text), source.tokenizer()).windows[0].ids[None]
    model = source.load(Backend(device="cpu"), WINDOW)
    reference = model(ids).logits[0, PIECES[0] : -1].log_softmax(-1)
    print("| policy | bits per value held | KL | ms a token |\n| --- | --- | --- | --- |")
    for policy in args.policies:
        cache, logits, seconds = kvlab.PagedCache(model, policy), [], []
        for piece in ids.split(PIECES, 1):
            started = time.perf_counter()
            logits.append(model(piece, cache=cache).logits[0])
            seconds.append(time.perf_counter() - started)
        kl = (reference.exp() * (reference - torch.cat(logits[1:-1]).log_softmax(-1))).sum(-1).mean()
        step = 1000 * statistics.median(seconds[-PIECES.count(1) :])
        print(f"| {policy} | {cache.bits_per_value:.2f} | {kl.clamp_min(0):.2g} | {step:.0f} |", flush=True)


if __name__ == "__main__":
    main()
