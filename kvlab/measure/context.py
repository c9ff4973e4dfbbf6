"""What a job works with, each made when it is first asked for and shared with the next job where it can be."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

import kvlab
from kvlab.cache.tables import calibrated_stages, load_tables
from kvlab.data.mix import with_mix
from kvlab.data.sources import load_calibration, load_corpus
from kvlab.data.windows import Corpus
from kvlab.errors import require
from kvlab.files.disk import hash_file, hash_json
from kvlab.layout import Layout
from kvlab.measure.seeds import check_calibration_seed
from kvlab.measure.settings import Settings
from kvlab.models.configs import context_length, layout_from_config
from kvlab.models.identity import load_model_tables
from kvlab.models.model import Model
from kvlab.models.paged import check_holds_bytes
from kvlab.policies.engines.preset import ScaledPreset
from kvlab.policies.plan import Plan, make_plan
from kvlab.policies.policy import Policy
from kvlab.traces.foreign import ForeignTrace, open_trace
from kvlab.traces.trace import Trace

T = TypeVar("T")
_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "gguf", "constriction")
_CALIBRATION_WINDOW = 1024
# No edit in these packages changes a trace, so work on a codec or a plot keeps the cached ones.
_NOT_IN_A_TRACE = (
    "cache",
    "cli",
    "codecs",
    "config",
    "jobs",
    "pages",
    "policies",
    "prefix",
    "results",
    "runners",
    "search",
    "serving",
)


class Shared:
    """What the jobs of one sweep have in common in one process. It holds one model at a time."""

    def __init__(self) -> None:
        self._small: dict[Any, Any] = {}
        self._large: dict[str, tuple[Any, Any]] = {}

    def once(self, key: Any, make: Callable[[], T]) -> T:
        if key not in self._small:
            self._small[key] = make()
        return self._small[key]

    def latest(self, slot: str, key: Any, make: Callable[[], T]) -> T:
        """As `once`, but a new key frees what the slot held before making its own."""
        if slot in self._large and self._large[slot][0] != key:
            self.free(slot)
        if slot not in self._large:
            self._large[slot] = key, make()
        return self._large[slot][1]

    def free(self, slot: str) -> None:
        if self._large.pop(slot, None) is not None:
            gc.collect()
            torch.cuda.empty_cache()

    def take(self, slot: str, other: "Shared") -> None:
        """Move what `other` holds in `slot` here."""
        with suppress(KeyError):
            self._large[slot] = other._large.pop(slot)


class Context:
    """`scratch` is an empty folder that lasts until the job has landed; `prepare` does not get one."""

    def __init__(self, settings: Settings, shared: Shared | None = None, scratch: Path | None = None) -> None:
        self.settings, self.shared, self._scratch = settings, shared or Shared(), scratch

    def changed(self, **settings: Any) -> "Context":
        return Context(replace(self.settings, **settings), self.shared, self._scratch)

    def with_mix(self, window: int | None = None) -> "Context":
        """The context of a job that calibrates on the mix and on such a `window`, unless it is told otherwise."""
        options = self.settings.calibration
        return self.changed(calibration=replace(options, mix=options.mix is not False, window=options.window or window))

    def for_tables(self, plan: Plan) -> "Context":
        """The context in which the tables of `plan` are fitted. Gradients on prose alone would neglect recall."""
        return self.with_mix() if plan.has("needs_gradients") else self

    @cached_property
    def device(self) -> torch.device:
        """Not for `prepare`, which on a cluster runs on a machine that may lack the device."""
        return self.settings.backend.resolve()

    @property
    def scratch(self) -> Path:
        assert self._scratch is not None
        return self._scratch

    @property
    def config(self) -> Any:
        return self.shared.once(("config", self.settings.model), self.settings.model.config)

    @property
    def tokenizer(self) -> Any:
        return self.shared.once(("tokenizer", self.settings.model), self.settings.model.tokenizer)

    @property
    def model_hash(self) -> str:
        return self.shared.once(("hash", self.settings.model), self.settings.model.content_hash)

    def check_length(self, tokens: int, key: str) -> None:
        limit = context_length(self.config)
        require(
            limit is None or tokens <= limit,
            f"{key} asks for {tokens} tokens, past the context of {limit} of {self.settings.model.label}. Lower it.",
        )

    @property
    def corpus(self) -> Corpus:
        self.check_length(self.settings.data.window, "data.window")
        return self.shared.once(
            ("corpus", self.settings.model, self.settings.data), lambda: load_corpus(self.settings.data, self.tokenizer)
        )

    @property
    def calibration_corpus(self) -> Corpus:
        data, options = self.settings.data, self.settings.calibration
        window = min(data.window, _CALIBRATION_WINDOW) if options.window is None else options.window
        self.check_length(window, "calibration.window")
        scored = self.corpus

        def load() -> Corpus:
            own = load_calibration(data, self.tokenizer, scored, options.path, window, options.windows)
            return with_mix(own, scored, self.tokenizer, window) if options.mix else own

        return self.shared.once(("calibration", self.settings.model, data, options), load)

    @property
    def given_trace(self) -> Trace | ForeignTrace:
        return self._verified_trace[0]

    @property
    def trace_hash(self) -> str:
        return self._verified_trace[1]

    @property
    def _verified_trace(self) -> tuple[Trace | ForeignTrace, str]:
        path = self.settings.trace
        assert path is not None
        return self.shared.once(("trace", path), lambda: (trace := open_trace(path), trace.verify()))

    @cached_property
    def model(self) -> Model:
        """The loaded model. This is heavy work."""
        hf, length = self._loaded[0], self.settings.data.window
        return self.with_model.once(length, lambda: Model(hf, length))

    @property
    def with_model(self) -> Shared:
        """What lasts as long as the loaded model does."""
        return self._loaded[1]

    @cached_property
    def _loaded(self) -> tuple[Any, Shared]:
        source, backend, length = self.settings.model, self.settings.backend, self.settings.data.window
        files = self.model_hash, self.shared.once(("files", source), source.settings_hash)
        key = source, files, self.device, backend.dtype, str(backend.device_map)
        return self.shared.latest("model", key, lambda: (source.load(backend, length).requires_grad_(False), Shared()))

    @property
    def planned_layout(self) -> Layout:
        """The layout as far as it is known without loading weights."""
        return self.given_trace.layout if self.settings.trace else layout_from_config(self.config)

    @property
    def layout(self) -> Layout:
        return self.given_trace.layout if self.settings.trace else self.model.layout

    @cached_property
    def policy(self) -> Policy:
        policy = self.settings.policy
        if not self.settings.trace:
            return self.settings.model.complete(policy)
        source = self.given_trace.manifest.source if isinstance(self.given_trace, Trace) else {}
        return policy.for_trace(source, str(self.settings.trace)) if isinstance(policy, ScaledPreset) else policy

    @property
    def fits_tables(self) -> bool:
        return self.policy.tables is None and bool(calibrated_stages(make_plan(self.policy, self.planned_layout)))

    def check_policy(self, scored_hash: str | None = None) -> dict[str, Any]:
        """For `prepare`: refuse a policy that cannot run, and give hashes of what its tables come from.

        `scored_hash` is that of the text to be scored, where it is the job's data.
        """
        plan, fits = make_plan(self.policy, self.planned_layout), self.fits_tables
        if plan.evict and plan.evict.budget:
            check_holds_bytes(plan)
        require(
            not (self.settings.trace and plan.evict and plan.evict.needs_pass),
            "This eviction rule scores the context in a pass of the model. Use model= and data= in place of trace=.",
        )
        if not fits:
            self.settings.refuse("calibration.*", "here, as this policy fits no tables")
        check_calibration_seed(self.settings, [plan])
        if plan.policy.tables is not None:
            require(calibrated_stages(plan), "policy.tables has no effect, as no codec here is calibrated. Remove it.")
            self.with_saved_tables(plan, scored_hash)
            return {"tables": hash_file(plan.policy.tables)}
        require(
            not (fits and self.settings.trace),
            "This policy needs calibrated tables, and a trace has no unscored text to fit them on. "
            "Run it with model= and data= instead, or give it saved ones with policy.tables=FILE.",
        )
        return {"calibration_text": corpus_hash(self.for_tables(plan).calibration_corpus)} if fits else {}

    def with_saved_tables(self, plan: Plan, scored_hash: str | None = None) -> Plan:
        assert plan.policy.tables is not None
        if self.settings.trace is None:
            return load_model_tables(plan, self.settings.model, scored_hash)
        trace = self.given_trace
        source = trace.manifest.source if isinstance(trace, Trace) else {}
        return load_tables(plan, plan.policy.tables, source.get("model_hash"), source.get("text_hash"))

    def input_hashes(self) -> dict[str, Any]:
        """For `prepare`: hashes of the trace, or of the model and the text."""
        if self.settings.trace:
            return {"trace": self.trace_hash}
        self.settings.data.check()
        corpus = self.corpus
        return {"text": corpus.text_hash, "tokens": corpus_hash(corpus), "model": self.model_hash}

    def run_key(self, *more: Any) -> str:
        """A hash of all that decides the unquantized model's numbers, and of `more`.

        For a figure that is worked out from those numbers, add `source_hash()`.
        """
        sources, backend = source_hash(without=_NOT_IN_A_TRACE), self.settings.backend
        model = self.model_hash, self.settings.model.settings_hash()
        user = psutil.Process().username()  # only its owner can read a cached trace, so users must not share a key
        facts = [model, backend.dtype, backend.attention, backend.describe(), versions(), sources, user]
        return hash_json([*facts, *more])[:32]


def corpus_hash(corpus: Corpus) -> str:
    return hash_json([(window.ids.tolist(), window.scored.tolist()) for window in corpus.windows])


@cache
def versions() -> dict[str, str]:
    return {"kvlab": kvlab.__version__, **{name: version(name) for name in _LIBRARIES}, "cuda": str(torch.version.cuda)}


@cache
def source_hash(package: str = "", without: tuple[str, ...] = ()) -> str:
    """A hash of kvlab's source, or of one package's, less the packages in `without`."""
    root = Path(kvlab.__file__).parent / package
    assert root.is_dir(), f"kvlab has no package {package}"
    names = (path.relative_to(root) for pattern in ("*.py", "support.yaml") for path in root.rglob(pattern))
    return hash_json({name.as_posix(): hash_file(root / name) for name in names if name.parts[0] not in without})
