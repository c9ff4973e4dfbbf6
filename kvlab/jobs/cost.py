"""A guess at what jobs will take, made before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from timeit import repeat

import torch

from kvlab.hf.linears import fast_linears
from kvlab.jobs.context import Context
from kvlab.models.backend import Backend

Passes = Sequence[tuple[int, float]]  # the tokens in a forward pass, and how many such passes there are

# A pass takes this many times as long as its products alone, and a layer takes the host so long in a decoding step.
_OVERHEAD, _HOST_SECONDS = 1.6, 0.002
_ATTENTION_COST = 3  # an operation of attention takes as long as so many of a large product
_WIDTH, _ROWS, _STREAMED = 2048, 512, 16384  # of the products that are timed; the last is too large for a CPU's caches


@dataclass(frozen=True)
class Work:
    passes: Passes = ()
    further: Passes = ()  # the passes that a verdict may need beyond those
    steps: int = 0  # tokens that are generated one by one

    def __add__(self, other: "Work") -> "Work":
        return Work([*self.passes, *other.passes], [*self.further, *other.further], self.steps + other.steps)

    def __mul__(self, factor: float) -> "Work":
        """The work if each pass takes `factor` times as long."""
        passes, further = ([(length, factor * count) for length, count in x] for x in (self.passes, self.further))
        return replace(self, passes=passes, further=further)


def cost_text(work: Work, context: Context, on_this_machine: bool) -> str:
    """The size of `work` on the context's model, and the time that it may take on this machine's device."""
    ends = (work.passes, [*work.passes, *work.further])
    tokens = _span([f"{round(sum(length * count for length, count in passes), -3):,.0f}" for passes in ends])
    text = f"{context.settings.model.label} will read about {tokens} tokens and write up to {work.steps:,}"
    if not on_this_machine:
        return f"{text}."
    backend, config = context.settings.backend, context.config.get_text_config(decoder=True)
    weights = context.settings.model.footprint(backend, 1).weights / backend.torch_dtype.itemsize
    with backend.configured():
        in_pass, in_step = _seconds_a_weight(backend, _ROWS, _WIDTH), _seconds_a_weight(backend, 1, _STREAMED)
    # Attention to one earlier token takes as many products as this many weights do.
    attended = _ATTENTION_COST * config.num_hidden_layers * config.hidden_size
    stepping = work.steps * (weights * in_step + config.num_hidden_layers * _HOST_SECONDS)
    seconds = [
        stepping + _OVERHEAD * in_pass * sum(count * length * (weights + attended * length) for length, count in passes)
        for passes in ends
    ]
    return f"{text}. That takes roughly {_span([f'{max(x / 60, 1):,.0f}' for x in seconds])} min here."


def _span(ends: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys(ends))


@torch.no_grad()
def _seconds_a_weight(backend: Backend, rows: int, outputs: int) -> float:
    """How long a linear layer takes for each of its weights and each of `rows` tokens."""
    layer = torch.nn.Linear(_WIDTH, outputs, bias=False, device="meta", dtype=backend.torch_dtype)
    weight = layer.to_empty(device=backend.resolve()).weight.fill_(1 / _WIDTH)
    x = weight.new_ones(rows, _WIDTH)
    with fast_linears(layer):
        return min(repeat(lambda: layer(x)[0, 0].item(), number=1, repeat=5)) / (rows * weight.numel())
