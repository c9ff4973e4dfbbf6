"""A job: a runner with its settings, and how it was asked for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from kvlab.calibration.seeds import uses_calibration_seed
from kvlab.errors import require
from kvlab.jobs.context import Context
from kvlab.jobs.cost import Work
from kvlab.jobs.identity import Identity
from kvlab.jobs.outcome import Outcome
from kvlab.jobs.settings import Settings
from kvlab.metrics.custom import CustomMetrics
from kvlab.policies.plan import Plan, make_plan
from kvlab.reference.shared import Shared
from kvlab.results.gate import Gate


@dataclass(frozen=True)
class Runner:
    """A kind of job. `runner=NAME` is the subclass of that name in `runners/`; its fields are the keys `NAME.*`."""

    name: ClassVar[str]
    uses: ClassVar[tuple[str, ...]]  # the top-level config keys that it reads, beside those that every job has
    writes: ClassVar[tuple[str, ...]] = ()  # the files that it may put in `out`, beside the usual tables and report
    irreplaceable: ClassVar[str] = ""  # a file that it puts in `out`, without which the user's stored data is lost
    resumable: ClassVar[bool] = True  # whether a finished job is skipped on a rerun
    tabulated: ClassVar[bool] = True  # whether the run ends with the summary table, plots and a report
    links_report: ClassVar[bool] = False  # whether a run that is not tabulated still ends with the report's path
    memory_remedy: ClassVar[str] = "a shorter data.window"  # the first advice for a job that runs out of memory

    @classmethod
    def with_defaults(cls, options: dict[str, Any], defaults_of: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """Complete the options of a runner that holds another, whose defaults `defaults_of(its name)` gives."""
        return options

    def idle_keys(self, context: Context) -> dict[str, str]:
        """The keys that would change nothing in this job, each with the words that complete "KEY has no effect".

        A key stands for all the keys under it too. A subclass adds to what this method gives. The top-level keys that
        `uses` leaves out need no entry.
        """
        idle: dict[str, str] = {}
        if {"policy", "calibration"} <= {*self.uses} and context.settings.was_given("calibration"):
            if not context.fits_tables:
                idle["calibration"] = "here, as this policy fits no tables"
            elif context.settings.was_given("calibration.seed"):
                idle |= idle_seed([make_plan(context.policy, context.planned_layout)])
        return idle

    def check_gate(self, gate: Gate) -> None:
        """Refuse a limit on a column that this job cannot give."""
        gate.check_runner(self.name)

    def prepare(self, context: Context) -> Mapping[str, Any]:
        """Check the input without heavy work, and give hashes of all the files that the result depends on."""
        raise NotImplementedError

    def work(self, context: Context) -> tuple[Work, Work] | None:
        """For a runner that says its cost first: the job's own work, and the unquantized model's, which jobs share."""
        return None

    def run(self, context: Context) -> Sequence[Outcome]:
        """Returns the job's row, then its other `part`s, or rivals' rows, which set `label`, `method` and `role`."""
        raise NotImplementedError


@dataclass(frozen=True)
class JobMetadata:
    """How a job was asked for. `config` is resolved, and holds nothing from the environment."""

    identity: Identity
    overrides: str
    command: str
    config: Mapping[str, Any]
    settings_hash: str  # a hash of the config, without the keys that cannot change a result
    for_hydra: tuple[str, ...] = ()  # the overrides of Hydra's own keys
    inputs: tuple[Path, ...] = ()  # the files that the config names, which no output may replace

    @property
    def label(self) -> str:
        return self.identity.label


@dataclass(frozen=True)
class Job:
    runner: Runner
    settings: Settings
    gate: Gate
    metrics: CustomMetrics
    metadata: JobMetadata
    rebuild: Callable[[], "Job"]  # builds the job in another process, as a codec from a user's file cannot be pickled

    @property
    def may_skip(self) -> bool:
        """The server behind a URL may have been restarted with another cache, so it is always asked again."""
        return self.runner.resumable and not (self.settings.force or self.settings.server.url)

    def check_effect(self, shared: Shared) -> None:
        """Refuse a given key that the runner declares idle, and a gate on a column that the runner cannot give."""
        for idle, reason in self.runner.idle_keys(Context(self.settings, shared)).items():
            for key in self.settings.given:
                require(not f"{key}.".startswith(f"{idle}."), f"{key} has no effect {reason}. Remove it.")
        self.runner.check_gate(self.gate)
        self.settings.server.check_gate(self.gate)


def idle_seed(plans: Iterable[Plan]) -> dict[str, str]:
    """For `Runner.idle_keys`: `calibration.seed`, if it changes the tables of none of `plans`."""
    reason = (
        "here: nothing is trained, and no codec's fit reads Sample.gradients, whose tokens it draws. "
        "A fit that draws numbers of its own takes site.seed, which policy.seed sets"
    )
    return {} if any(map(uses_calibration_seed, plans)) else {"calibration.seed": reason}
