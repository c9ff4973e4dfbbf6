"""What a bfloat16 decoder and ten turns of unpack, extend and pack cost a prefix codec.

python scripts/prefix_checks.py prefix.safetensors wiki.test.raw
"""

import argparse
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvlab
from kvlab.data.sources import Data, load_corpus
from kvlab.measure.prefixes import CONTINUATION
from kvlab.models.configs import CACHE_ARGUMENT

TURNS = 10


def costs(model: Any, codec: kvlab.PrefixCodec, ids: torch.Tensor) -> list[dict[str, Any]]:
    prefix, after = ids[:-CONTINUATION], ids[-CONTINUATION:]

    def feed(cache: Any, tokens: torch.Tensor, kept: int = 1) -> torch.Tensor:
        return model(tokens[None], logits_to_keep=kept, **{CACHE_ARGUMENT: cache}).logits[0].log_softmax(-1)

    feed(exact := DynamicCache(config=model.config), prefix)
    once, turns, done = codec.pack(exact, prefix), None, 0
    for turn in prefix.tensor_split(TURNS):
        feed(cache := codec.unpack(turns)[0] if turns else DynamicCache(config=model.config), turn)
        turns = codec.pack(cache, prefix[: (done := done + len(turn))], base=turns)
    log_p, rows = feed(exact, after, CONTINUATION), []
    ways = {"once": (once, torch.float32), "bfloat16": (once, torch.bfloat16), "ten turns": (turns, torch.float32)}
    for way, (data, compute) in ways.items():
        log_q = feed(codec.unpack(data, compute=compute)[0], after, CONTINUATION)
        rows.append({"way": way, "bytes": len(data), "kl": float((log_p.exp() * (log_p - log_q)).sum(-1).mean())})
    return rows


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codec", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=4)
    given = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    data = Data("file", given.tokens + CONTINUATION, given.windows, path=given.text)
    codec, corpus = (
        kvlab.PrefixCodec.load(given.codec, model),
        load_corpus(data, AutoTokenizer.from_pretrained(given.model)),
    )
    rows = pd.DataFrame(row for window in corpus.windows for row in costs(model, codec, window.ids))
    print(rows.groupby("way", sort=False).mean())


if __name__ == "__main__":
    main()
