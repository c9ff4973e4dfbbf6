"""Compare the KL that `policy=llamacpp` predicts with what an installed llama-perplexity measures.

    python scripts/compare_llamacpp.py --text wiki.test.raw --work outputs/llamacpp

The engine's runs are kept in the work folder, so a second call repeats only what is missing. The exit code is 1 if
any prediction is further from the engine's figure than the tolerance.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import kvlab
from kvlab.errors import InputError, JobError, require
from kvlab.files.disk import atomic, hash_file, hash_json
from kvlab.models.loading.source import ModelSource
from kvlab.write_gguf import write_gguf

_UNROTATED = "-unrotated"
ROWS = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", f"q8_0{_UNROTATED}", f"q4_0{_UNROTATED}")


@dataclass(frozen=True)
class Measured:
    kl: float
    kl_error: float  # llama-perplexity's standard error
    seconds: float
    threads: int


class LlamaPerplexity:
    """Runs llama-perplexity on one model and text, and remembers each result."""

    def __init__(self, args: argparse.Namespace, gguf: Path) -> None:
        program = shutil.which(args.program)
        if program is None:
            raise InputError(f"There is no '{args.program}'. Install llama.cpp, or give its path as --program.")
        self.threads = args.threads
        self.command = [program, "-m", str(gguf), "-f", str(args.text), "-c", str(args.window), "-b", str(args.window)]
        self.command += ["--chunks", str(args.windows), "-t", str(args.threads), "-fa", "on", "-ngl", "0"]
        inputs = [*(hash_file(Path(path)) for path in (program, gguf, args.text)), args.window, args.windows]
        self.folder = args.work / f"engine-{hash_json(inputs)[:12]}"

    def base(self) -> Path:
        """The file of the unquantized cache's logits."""
        path = self.folder / "base.kld"
        if not path.exists():
            with atomic(path, private=True) as draft:  # it holds the token ids
                self._run("base", ["-ctk", "f32", "-ctv", "f32", "--kl-divergence-base", str(draft)], rotate=True)
        return path

    def perplexity(self) -> float:
        """With the unquantized cache."""
        log = self.base().with_suffix(".log")
        found = re.search(r"Final estimate: PPL = ([\d.]+)", log.read_text(errors="replace"))
        if found is None:
            raise JobError(f"llama-perplexity printed no perplexity. See {log}.")
        return float(found[1])

    def measure(self, cache_type: str, rotate: bool) -> Measured:
        name = cache_type if rotate else cache_type + _UNROTATED
        path = self.folder / f"{name}.json"
        if not path.exists():
            flags = ["-ctk", cache_type, "-ctv", cache_type, "--kl-divergence-base", str(self.base())]
            start = time.perf_counter()
            output = self._run(name, [*flags, "--kl-divergence"], rotate)
            seconds = time.perf_counter() - start
            found = re.search(r"Mean\s+KLD:\s+([\d.]+)\s+\S+\s+([\d.]+)", output)
            if found is None:
                raise JobError(f"llama-perplexity printed no mean KLD. See {self.folder / name}.log.")
            with atomic(path) as draft:
                draft.write_text(json.dumps(asdict(Measured(float(found[1]), float(found[2]), seconds, self.threads))))
        return Measured(**json.loads(path.read_text()))

    def _run(self, name: str, flags: list[str], rotate: bool) -> str:
        print(f"llama-perplexity: {name}", file=sys.stderr)
        environment = {**os.environ, "LLAMA_ATTN_ROT_DISABLE": "0" if rotate else "1"}
        done = subprocess.run(
            self.command + flags, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
        )
        log = self.folder / f"{name}.log"
        with atomic(log) as draft:
            draft.write_bytes(done.stdout)
        if done.returncode:
            raise JobError(f"llama-perplexity ended with code {done.returncode}. See {log}.")
        return done.stdout.decode(errors="replace")


def predict(args: argparse.Namespace, cache_type: str, rotate: bool) -> dict[str, Any]:
    """kvlab's summary row under the same protocol."""
    with tempfile.TemporaryDirectory() as out:  # a folder of its own, so that it holds no row of an earlier call
        summary = kvlab.run(
            *("model=hf", f"model.name={args.model}", "backend=cpu", "measures=[logits]", "yardstick=false"),
            *("data=file", f"data.path={args.text}", f"data.window={args.window}", f"data.windows={args.windows}"),
            *("policy=llamacpp", f"policy.type_k={cache_type}", f"policy.type_v={cache_type}"),
            *(f"policy.rotate={str(rotate).lower()}", f"out={out}"),
        ).summary
    return dict(summary.iloc[0])


def gguf_file(args: argparse.Namespace) -> Path:
    if args.gguf:
        require(args.gguf.is_file(), f"There is no file {args.gguf}. Check --gguf.")
        return Path(args.gguf)
    source = ModelSource(args.model)
    path = args.work / f"model-{hash_json([source.content_hash(), args.pre_tokenizer])[:12]}.gguf"
    if not path.exists():
        write_gguf(source.files(), path, args.pre_tokenizer)
    return path


def compare(args: argparse.Namespace) -> bool:
    """Print the table, and say whether every row is within the tolerance."""
    require(args.text.is_file(), f"There is no file {args.text}. Check --text.")
    engine = LlamaPerplexity(args, gguf_file(args))
    rows, agree = [], True
    for row in args.rows:
        cache_type, rotate = row.removesuffix(_UNROTATED), not row.endswith(_UNROTATED)
        measured, predicted = engine.measure(cache_type, rotate), predict(args, cache_type, rotate)
        require(
            abs(predicted["ppl_ref"] / engine.perplexity() - 1) < 0.005,
            f"Unquantized, llama.cpp's perplexity is {engine.perplexity()} and kvlab's {predicted['ppl_ref']:.4f}, so "
            "they read other tokens or weights. Check --pre-tokenizer and --gguf.",
        )
        difference = predicted["kl"] / measured.kl - 1
        agree &= abs(difference) <= args.tolerance
        rows.append(
            f"| {cache_type} | {'yes' if rotate else 'no'} | {measured.kl:.3g} ± {measured.kl_error:.6f} "
            f"| {predicted['kl']:.3g} | {difference:+.1%} | {measured.seconds:.0f} (-t {measured.threads}) "
            f"| {predicted['seconds']:.0f} |"
        )
    print("| K and V | rotated | llama.cpp's KL | kvlab's KL | difference | llama.cpp's seconds | kvlab's seconds |")
    print("| --- " * 7 + "|", *rows, sep="\n")
    return agree


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="the text to score, such as WikiText-2's test split")
    parser.add_argument("--work", type=Path, default=Path("outputs/llamacpp"), help="about 1 GB is kept here")
    parser.add_argument("--program", default="llama-perplexity")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub id or a folder")
    parser.add_argument("--gguf", type=Path, help="the same model in f32; by default it is written from --model")
    parser.add_argument("--pre-tokenizer", default="smollm", help="tokenizer.ggml.pre of the file that is written")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="by default, all")
    parser.add_argument("--window", type=int, default=1024)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--threads", type=int, default=2, help="for llama-perplexity")
    parser.add_argument("--tolerance", type=float, default=0.15, help="as a share of llama.cpp's KL")
    try:
        return 0 if compare(parser.parse_args(arguments)) else 1
    except (InputError, JobError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1


if __name__ == "__main__":
    sys.exit(main())
