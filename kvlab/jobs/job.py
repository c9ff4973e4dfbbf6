"""A job: a runner with its settings, and how it was asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from kvlab.measure.context import Context
from kvlab.measure.outcome import Outcome
from kvlab.measure.settings import Settings
from kvlab.results.gate import Gate


@dataclass(frozen=True)
class Runner:
    """A kind of job. `runner=NAME` is the subclass of that name in `runners/`; its fields are the keys `NAME.*`."""

    name: ClassVar[str]
    uses: ClassVar[tuple[str, ...]]  # the top-level config keys that it reads, beside those that every job has
    ignores: ClassVar[tuple[str, ...]] = ()  # of the keys that every job has, those that do nothing here
    resumable: ClassVar[bool] = True  # whether a finished job is skipped on a rerun
    tabulated: ClassVar[bool] = True  # whether the run ends with the summary table, plots and a report
    irreplaceable: ClassVar[str] = ""  # a file that it puts in `out`, without which the user's stored data is lost

    def prepare(self, context: Context) -> Mapping[str, Any]:
        """Check the input without heavy work, and give hashes of all the files that the result depends on."""
        raise NotImplementedError

    def run(self, context: Context) -> Sequence[Outcome]:
        """The job's own row, then any that it sets beside it, each with a `label` in its summary."""
        raise NotImplementedError


@dataclass(frozen=True)
class JobMetadata:
    """How a job was asked for. `config` is resolved, and holds nothing from the environment."""

    label: str
    overrides: str
    command: str
    config: Mapping[str, Any]
    settings_hash: str  # of the config, less what cannot change a result
    named: bool = False  # the user chose the label, so a finished job takes it too
    method: str | None = None  # if the user chose one, which a finished job takes too
    inputs: tuple[Path, ...] = ()  # the files that the config names, which no output may replace


@dataclass(frozen=True)
class Job:
    runner: Runner
    settings: Settings
    gate: Gate
    metadata: JobMetadata
    rebuild: Callable[[], "Job"]  # for another process, to which a codec from a user's file cannot be pickled

    @property
    def may_skip(self) -> bool:
        return self.runner.resumable and not self.settings.force
