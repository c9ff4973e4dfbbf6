"""Answer a question about a document, whose cache is kept packed in a store for the next question.

python examples/prefix_generate.py MODEL prefix.safetensors document.txt "The ship was named"
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvlab


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "codec", "document", "question"):
        parser.add_argument(name)
    parser.add_argument("--store", default="prefixes")
    given = parser.parse_args(arguments)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(given.model), AutoTokenizer.from_pretrained(given.model)
    codec = kvlab.PrefixCodec.load(given.codec, model)
    store = kvlab.PrefixStore(given.store, codec, limit_gb=1)

    document = tokenizer(Path(given.document).read_text(encoding="utf-8"), return_tensors="pt").input_ids
    question = tokenizer(given.question, add_special_tokens=False, return_tensors="pt").input_ids
    if not question.numel():
        parser.error("the question is empty")
    ids, cache, reused = torch.cat([document, question], 1), DynamicCache(config=model.config), 0
    if found := store.get(ids[:, : document.shape[1] + 1]):  # a hit leaves out the last token that it is asked for
        cache, reused = codec.unpack(*found)[0], found[1]
    if reused < document.shape[1]:
        model(document[:, reused:], cache=cache, logits_to_keep=1)
        store.put(codec.pack(cache, document))

    written = model.generate(ids, cache=cache, max_new_tokens=24, do_sample=False)
    print(f"Reused {reused} of {document.shape[1]} tokens.\n{tokenizer.decode(written[0, ids.shape[1] :])}")


if __name__ == "__main__":
    main()
