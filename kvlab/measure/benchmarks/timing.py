"""Timing with a warm-up, device synchronisation and peak memory."""

import copy
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import psutil
import torch

from kvlab.measure.progress import progress

Row = dict[str, Any]
_SAMPLE_SECONDS = 0.002


@dataclass(frozen=True)
class Task:
    """One thing to time. `work` is how many values, windows or steps a call of `run` gets through."""

    part: str
    name: str
    step: str
    work: int
    run: Callable[[], object]
    warm_up: Callable[[], object] | None = None  # a shorter call than `run`
    set_up: Callable[[], object] | None = None  # an untimed call before each timed one


class MemoryWatch(threading.Thread):
    """Within the block, samples a process's resident memory. Its `peak` is in bytes."""

    def __init__(self, pid: int | None = None) -> None:
        super().__init__(daemon=True)
        self._process, self._done = psutil.Process(pid), threading.Event()
        self.peak = 0

    def run(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while True:
                self.peak = max(self.peak, self._process.memory_info().rss)
                if self._done.wait(_SAMPLE_SECONDS):
                    return

    def __enter__(self) -> "MemoryWatch":
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self.join()


def row(part: str, name: str, step: str, work: int, repeat: int, seconds: float, cpu: float, peak: int) -> Row:
    """A row of the table `bench`."""
    times = {"seconds": seconds, "cpu_seconds": cpu}
    return {"part": part, "name": name, "step": step, "work": work, "repeat": repeat, **times, "peak_bytes": peak}


def measure(tasks: Sequence[Task], repeats: int, device: torch.device) -> list[Row]:
    """Warm each task up, then time them in rounds, so that a change in the machine's load falls on all alike.

    Memory is watched during the warm-up alone, since watching takes time.
    """
    peaks = [_peak_bytes(task.warm_up or task.run, device) for task in tasks]
    rows = []
    for repeat in progress(range(repeats), "timing", "round"):
        for task, peak in zip(tasks, peaks, strict=True):
            if task.set_up:
                task.set_up()
            _synchronize(device)
            wall, cpu = time.perf_counter(), time.process_time()
            task.run()
            _synchronize(device)
            times = time.perf_counter() - wall, time.process_time() - cpu
            rows.append(row(task.part, task.name, task.step, task.work, repeat, *times, peak))
    return rows


def measure_once(task: Task, device: torch.device) -> Row:
    """For a task so long that it needs no warm-up, and that watching its memory does not show in its time."""
    _synchronize(device)
    wall, cpu = time.perf_counter(), time.process_time()
    peak = _peak_bytes(task.run, device)
    _synchronize(device)
    return row(
        task.part, task.name, task.step, task.work, 0, time.perf_counter() - wall, time.process_time() - cpu, peak
    )


def _peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """What torch allocates on a CUDA device, or else the resident memory of the whole process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        run()
        return torch.cuda.max_memory_allocated(device)
    with MemoryWatch() as watch:
        run()
    return watch.peak


def tensor_bytes(make: Callable[[], Any], use: Callable[[Any], object], device: torch.device) -> int:
    """The most that what `make` gives and the tensors of its `use` take at once. Resident memory is too coarse."""
    before, made = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0, make()
    if device.type == "cuda":
        return _peak_bytes(lambda: use(made), device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        use(copy.deepcopy(made))
    events = sorted(profile.events() or (), key=lambda event: event.time_range.start)
    return max(accumulate(event.self_cpu_memory_usage for event in events))


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
