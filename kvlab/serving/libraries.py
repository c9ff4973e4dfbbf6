"""The memory of MLX, ExLlamaV3 and transformers, from their sources. None was compared with a running engine."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from kvlab.layout import Layer
from kvlab.policies.engines.exllamav3 import ExLlamaV3Policy
from kvlab.serving.server import LOOPBACK, Server, round_up

_STEP, _CHUNK = 256, 2048  # MLX and ExLlamaV3 allocate, and read a prompt, by so many tokens
_RING_SPARE = 512


@dataclass(frozen=True)
class Mlx(Server):
    engine = "MLX"
    assumes = "steps of 256 tokens, prompts one at a time in chunks of 2048, and a prompt cache of none."

    @property
    def most_sequences(self) -> int:  # type: ignore[override]
        return Server.most_sequences if self.option.baseline else 1  # --kv-bits turns batching off

    def cells(self, layer: Layer) -> int:
        tokens, window = round_up(self.deployment.context, _STEP), self.window(layer)
        return min(tokens, window + _CHUNK) if window else tokens

    def working_bytes(self, sequences: int) -> float:
        """Quantized attention writes out a chunk's scores and their softmax. A batch copies a layer as it grows."""
        context = self.deployment.context
        chunk = min(_CHUNK, context)
        scores = 0 if self.option.baseline else 4 * self.model.query_heads * chunk * context
        return self.pass_bytes(chunk) + scores + self.decoded_layer_bytes(sequences * context)

    def command(self, sequences: int) -> str:
        batch = ["--decode-concurrency", sequences, "--prompt-concurrency", 1] * self.option.baseline
        rest = [*batch, "--prompt-cache-size", 0, *["--trust-remote-code"] * self.model.trust_remote_code]
        name = self.local_name if self.model.revision else self.model_name
        return self.download + self.line(["mlx_lm.server", "--model", name], rest)


@dataclass(frozen=True)
class ExLlama(Server):
    engine = "ExLlamaV3"
    assumes = (
        "pages of 256 tokens and chunks of 2048. It has no server of its own, so the line is TabbyAPI's, for a model "
        "that is on disk."
    )

    def cells(self, layer: Layer) -> int:
        window = self.window(layer)
        return round_up(window + _RING_SPARE if window else self.deployment.context, _STEP)

    def working_bytes(self, sequences: int) -> float:
        copy = 0 if self.option.baseline else self.decoded_layer_bytes(self.deployment.context)
        return self.pass_bytes(_CHUNK) + 4 * sequences * self.model.vocabulary + copy + self.cuda_context

    def command(self, sequences: int) -> str:
        policy, tokens, path = self.option.policy, round_up(self.deployment.context, _STEP), Path(self.model_name)
        mode = policy.cache_type if isinstance(policy, ExLlamaV3Policy) else "FP16"
        folder = ["--model-dir", path.parent if path.is_absolute() else "."] * bool(path.is_absolute() or self.download)
        words: list[object] = ["python", "main.py", *folder, "--model-name", self.local_name]
        words += ["--cache-mode", mode, "--max-seq-len", self.deployment.context, "--cache-size", sequences * tokens]
        return self.download + shlex.join(map(str, [*words, "--max-batch-size", sequences, *LOOPBACK]))


@dataclass(frozen=True)
class Transformers(Server):
    engine = "transformers"
    assumes = "one call of generate, whose batch reads its whole prompts in one pass. The line is such a call."

    def cells(self, layer: Layer) -> int:
        return self.deployment.context  # a sliding layer keeps a view of the prompt's tensor until the next step

    @property
    def state_bytes(self) -> int:
        state = self.model.state  # its convolution keeps the current input too
        return super().state_bytes + (2 * state.layers * state.channels if state else 0)

    def working_bytes(self, sequences: int) -> float:
        tokens = sequences * self.deployment.context
        return self.pass_bytes(tokens) + self.decoded_layer_bytes(tokens) + self.cuda_context

    def command(self, sequences: int) -> str:
        device = "cpu" if self.deployment.card.platform == "cpu" else "auto"
        keys = {"dtype": "bfloat16", "device_map": device, "revision": self.model.revision}
        given = "".join(f", {key}={json.dumps(value)}" for key, value in keys.items() if value)
        given += ", trust_remote_code=True" * self.model.trust_remote_code
        load = f'pipeline("text-generation", {json.dumps(self.model_name, ensure_ascii=False)}{given})'
        program = f'from transformers import pipeline; print({load}("Hello", {self.option.flags}))'
        return shlex.join(["python", "-c", program])
