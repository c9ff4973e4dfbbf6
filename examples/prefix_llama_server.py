"""Complete a prompt on a running llama-server, and keep its slot packed in a store across restarts.

llama-server -m model.gguf -fa on --slot-save-path slots --cache-ram 0
python examples/prefix_llama_server.py http://127.0.0.1:8080 slots model.gguf prefix.safetensors prompt.txt
"""

import argparse
import json
import struct
import tempfile
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import kvlab


def post(url: str, **body: Any) -> Any:
    with urlopen(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


def slot_format(url: str, slot: Path) -> dict[str, int]:
    """The version and the count of slots that this server expects in a file, read from an empty one that it saves."""
    post(f"{url}/slots/0?action=erase")
    post(f"{url}/slots/0?action=save", filename=slot.name)
    empty = slot.read_bytes()
    _, version, words = struct.unpack_from("<3I", empty)
    return {"version": version, "slots": struct.unpack_from("<I", empty, 12 + 4 * words)[0]}


def complete(url: str, slot: Path, codec: kvlab.PrefixCodec, store: kvlab.PrefixStore, ids: list[int], new: int) -> Any:
    """`slot` is a file in the server's --slot-save-path."""
    slot.touch(mode=0o600)  # it will hold the prompt, and the server keeps the mode of a file that exists
    if found := store.get(ids):
        slot.write_bytes(codec.unpack_slot(*found, **slot_format(url, slot)))
        post(f"{url}/slots/0?action=restore", filename=slot.name)
    reply = post(f"{url}/completion", prompt=ids, n_predict=new, temperature=0, id_slot=0, cache_prompt=True)
    post(f"{url}/slots/0?action=save", filename=slot.name)
    store.put(codec.pack_slot(slot.read_bytes(), base=found))  # so the tokens that it reused gain no error
    return reply


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("url", "slots", "model", "codec", "prompt"):
        parser.add_argument(name)
    parser.add_argument("--store", default="prefixes")
    given = parser.parse_args()
    codec, text = kvlab.PrefixCodec.load(given.codec, given.model), Path(given.prompt).read_text(encoding="utf-8")
    ids = post(f"{given.url}/tokenize", content=text, add_special=True)["tokens"]
    with tempfile.NamedTemporaryFile(dir=given.slots, prefix="kvlab-") as slot:
        reply = complete(given.url, Path(slot.name), codec, kvlab.PrefixStore(given.store, codec), ids, 24)
    print(f"Reused {reply['timings']['cache_n']} of {len(ids)} tokens.\n{reply['content']}")


if __name__ == "__main__":
    main()
