"""Pack a slot file of llama-server, or unpack it for the server to restore."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from kvlab.errors import InputError, JobError
from kvlab.files.disk import atomic


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m kvlab.slots", description=__doc__)
    parser.add_argument("action", choices=["pack", "unpack"])
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--codec", type=Path, required=True, help="the prefix.safetensors of runner=prefix")
    parser.add_argument("--model", required=True, help="the GGUF file that the codec was fitted on")
    given = parser.parse_args(arguments)
    from kvlab.packing import PrefixCodec  # after --help, which need not wait for torch

    try:
        data, codec = given.input.read_bytes(), PrefixCodec.load(given.codec, given.model)
        written = codec.pack_slot(data) if given.action == "pack" else codec.unpack_slot(data)
        with atomic(given.output) as draft:
            draft.write_bytes(written)
    except (InputError, JobError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1 if isinstance(error, JobError) else 2
    print(f"{given.input}, {len(data):,} bytes, to {given.output}, {len(written):,} bytes")
    return 0


if __name__ == "__main__":
    sys.exit(main())
