"""A plan in force while a user calls their own model: the live cache, and `applied` for any forward pass."""

import inspect
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal
from weakref import WeakKeyDictionary, ref

import torch
from transformers import Cache

from kvlab.attention.readers import LiveReader, OnePassReader
from kvlab.cache.accounting import EXACT_BYTES, exact_bytes_at
from kvlab.cache.shelves import Shelves
from kvlab.errors import require
from kvlab.models.configs import CACHE_ARGUMENT
from kvlab.models.hooks import ReaderCache, hooked, text_configs
from kvlab.policies.plan import Plan

log = logging.getLogger(__name__)
Prefill = Literal["stored", "exact"]


def _check_prefill(prefill: str) -> None:
    require(prefill in ("stored", "exact"), f"prefill must be 'stored' or 'exact', not {prefill!r}.")


def check_holds_bytes(plan: Plan) -> None:
    require(
        not plan.has("declared"),
        "A codec that only declares its bits has no bytes for a live cache to hold. Give it encode and decode.",
    )


class LiveCache(ReaderCache):
    """A transformers cache that holds packed pages, and only the exact tokens that the plan's schedule keeps."""

    def __init__(self, model: Any, plan: Plan, prefill: Prefill = "stored") -> None:
        _check_prefill(prefill)
        check_holds_bytes(plan)
        exact_queries = sys.maxsize if prefill == "exact" else 0
        super().__init__(model.config, plan.layout, lambda: LiveReader(plan, exact_queries), each_alone=True)
        self.plan, self.model, self.broken = plan, ref(model), False
        _router(model)

    def _shelves(self) -> list[Shelves]:
        return [shelves for reader in self.readers if isinstance(reader, LiveReader) for shelves in reader.shelves()]

    @property
    def nbytes(self) -> int:
        """The bytes of the keys and values held. Exact tokens are in the model's dtype."""
        return sum(x.nbytes for own in self._shelves() for x in (*own.exact_tensors(), *own.packed_tensors()))

    @property
    def nbytes_16bit(self) -> int:
        """`nbytes` with exact tokens at 16 bits, as results count them. For a 16-bit model the two are equal."""
        exact = sum(x.numel() for own in self._shelves() for x in own.exact_tensors())
        return EXACT_BYTES * exact + sum(x.nbytes for own in self._shelves() for x in own.packed_tensors())

    @property
    def bits_per_value(self) -> float:
        firsts = [next(reader.shelves(), None) for reader in self.readers if isinstance(reader, LiveReader)]
        whole = sum(exact_bytes_at(self.plan, shelves.length) for shelves in firsts if shelves)
        return 8 * EXACT_BYTES * self.nbytes_16bit / whole if whole else float("nan")

    def reset(self) -> None:
        super().reset()
        self.readers, self.broken = [], False


class _Router:
    """Hooks on a model that switch its attention for the calls that carry a kvlab cache, and leave the rest alone."""

    def __init__(self, model: Any) -> None:
        self.applied: tuple[Plan, Prefill] | None = None
        self.longest = 0  # the longest sequence so far under `applied`
        self._names = list(inspect.signature(model.forward).parameters)
        self._configs = text_configs(model)
        self._running: ReaderCache | None = None
        self._stack = ExitStack()
        model.register_forward_pre_hook(_before, with_kwargs=True)
        model.register_forward_hook(_after, always_call=True)

    def before(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._stack.close()  # an interrupt skips the hook that would have done this
        inputs = {**dict(zip(self._names, args, strict=False)), **kwargs}
        given = [inputs.pop(name, None) for name in ("cache", "past_key_values")]
        cache = next((item for item in given if isinstance(item, Cache)), None)
        if not isinstance(cache, ReaderCache) and self.applied is None:
            return None
        tokens = inputs["input_ids"] if inputs.get("input_ids") is not None else inputs["inputs_embeds"]
        mask: Any = inputs.get("attention_mask")
        count = tokens.shape[1]
        flat = mask is None or (isinstance(mask, torch.Tensor) and mask.ndim == 2)
        require(flat, "kvlab needs a 2D attention_mask, or none; it cannot follow a mask of your own.")
        require(not inputs.get("output_attentions"), "kvlab's attention keeps no weights. Drop output_attentions.")
        padded = mask is not None and not bool(mask.all())
        if not isinstance(cache, ReaderCache):
            cache = self._new_cache(model, cache, keep=bool(inputs.get("use_cache")), padded=padded)
        if isinstance(cache, LiveCache):
            require(cache.model() is model, "This cache was made for another model.")
            require(not cache.broken, "A pass through this cache failed part-way. Call its reset(), or make a new one.")
        if padded:
            positions = (mask.long().cumsum(1) - 1).clamp_min(0)[:, -count:]
            cache.real_tokens = [row.nonzero()[:, 0] for row in mask[:, -count:]]
        else:
            positions = cache.get_seq_length() + torch.arange(count, device=tokens.device)[None]
            cache.real_tokens = None
        if inputs.get("position_ids") is None:
            inputs["position_ids"] = positions
        else:
            differ = inputs["position_ids"].to(positions.device) != positions
            differ = differ & mask[:, -count:].bool() if padded else differ
            require(
                not differ.any(),
                f"The positions of these tokens do not follow the {cache.get_seq_length()} in the cache. Use a new "
                "cache for a new prompt, keep use_cache on in generate, and leave out position_ids of your own.",
            )
        self.longest = max(self.longest, cache.get_seq_length() + count if mask is None else int(mask.sum(1).max()))
        self._stack.enter_context(hooked(self._configs, cache))
        self._running = cache
        if isinstance(cache, LiveCache):
            cache.broken = True
        return (), {**inputs, CACHE_ARGUMENT: cache, "use_cache": True}

    def after(self, output: Any) -> None:
        cache, self._running = self._running, None
        self._stack.close()
        if cache is not None and output is not None:
            cache.check_every_layer_ran()
            if isinstance(cache, LiveCache):
                cache.broken = False

    def refuse_bypass(self, *_: Any) -> None:
        require(
            self._running is not None,
            "Under kvlab.apply, call the model itself, as model(...) or model.generate(...). "
            "Its forward method and its parts would skip the policy.",
        )

    def _new_cache(self, model: Any, foreign: Any, *, keep: bool, padded: bool) -> ReaderCache:
        assert self.applied is not None
        plan, prefill = self.applied
        if foreign is not None:
            require(
                type(foreign).__name__ == "DynamicCache" and foreign.get_seq_length() == 0 and foreign not in _replaced,
                "Under kvlab.apply, pass no cache, a kvlab.PagedCache, or the cache that the last call returned.",
            )
            _replaced[foreign] = None
        if keep or foreign is not None:
            return LiveCache(model, plan, prefill)
        require(
            prefill == "stored", "With prefill='exact' a single pass never reads the cache, so it would show no drift."
        )
        return ReaderCache(model.config, plan.layout, lambda: OnePassReader(plan), each_alone=padded)


_routers: WeakKeyDictionary[Any, _Router] = WeakKeyDictionary()
_replaced: WeakKeyDictionary[Any, None] = WeakKeyDictionary()


def _router(model: Any) -> _Router:
    if model not in _routers:
        # A deep copy of a model brings these hooks along without a router.
        for hooks in (model._forward_pre_hooks, model._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_before, _after)]:
                del hooks[key]
        _routers[model] = _Router(model)
    return _routers[model]


def _before(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _routers[model].before(model, args, kwargs) if model in _routers else None


def _after(model: Any, args: tuple[Any, ...], output: Any) -> None:
    if model in _routers:
        _routers[model].after(output)


@contextmanager
def applied(model: Any, plan: Plan, prefill: Prefill = "stored") -> Iterator[None]:
    """Within the block, every call of `model` runs under `plan`."""
    router = _router(model)
    require(router.applied is None, "A policy is already applied to this model. Leave that block first.")
    _check_prefill(prefill)
    router.applied, router.longest = (plan, prefill), 0
    guard = model.base_model.register_forward_pre_hook(router.refuse_bypass)
    try:
        yield
    finally:
        guard.remove()
        router.applied = None
        router.after(None)
    recents = [stage.recent for group in plan.all_groups() for stage in group.stages]
    if recents and not plan.schedule.units(router.longest, min(recents)):
        log.warning(
            "The policy stored no token, so it changed nothing: the longest sequence had %d. "
            "Use longer inputs, or lower policy.recent or policy.page_size.",
            router.longest,
        )
