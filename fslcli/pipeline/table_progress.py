"""While a table runs: which row it is at, and the time that all of it still needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fslcli.pipeline.plan import Plan
from fslcli.pipeline.row_jobs import RowJob, RowSurvey
from fslcli.report.text import printable
from fslcli.runtime import distributed
from fslcli.runtime.progress import clock_time, note, part_of
from fslcli.store.kinds import FeaturesFile

# A job is timed beforehand only from these sizes on, where the trial is a small part of it.
MIN_BACKBONE_EPISODES = 5
MIN_OWN_EPISODES = 200
MIN_IMAGES = 2000
MIN_OPERATIONS = 2**37

SETTLING_SECONDS = 30.0
"""The trials are corrected by how they compare with the real run, once that is about this long."""


@dataclass
class _Pending:
    """A job that has something to compute, and how far it has come."""

    row: int
    title: str
    units: int
    fine_tunes: bool
    expected: float | None
    """Its trial's estimate."""
    has_begun: bool = False
    done: float = 0.0
    spent: float = 0.0


class TableProgress:
    def __init__(self, plan: Plan, features: list[FeaturesFile]) -> None:
        """`features` has a file for each of the plan's inputs."""
        self.names = [
            printable(plan.row_name(inputs, cell)) for inputs in plan.inputs for cell in plan.cells
        ]
        self.row = 0
        is_shown = len(self.names) > 1 and distributed.is_main()
        self.jobs = _pending_jobs(plan, features) if is_shown else []
        self.current: _Pending | None = None

    @contextmanager
    def at_row(self, row: int) -> Iterator[None]:
        """Rows count from 0. One that is cached says nothing."""
        self.row, self.current = row, None
        if not any(job.row == row for job in self.jobs):
            yield
            return
        note(self._line(self._seconds_after_current()))
        with part_of(self):
            yield

    def begin(self, title: str) -> None:
        waiting = (job for job in self.jobs if job.row == self.row and not job.has_begun)
        self.current = next((job for job in waiting if job.title == title), None)
        if self.current:
            self.current.has_begun = True

    def status(self, done: float, spent: float, left: float | None) -> str:
        if self.current:
            self.current.done, self.current.spent = done, spent
            left = self._estimate(self.current) if left is None else left
        later = self._seconds_after_current()
        return self._line(None if left is None or later is None else left + later)

    def _line(self, seconds: float | None) -> str:
        line = f"Row {self.row + 1} of {len(self.names)}: {self.names[self.row]}"
        return f"{line} ({clock_time(seconds)} left in all)" if seconds and seconds >= 1 else line

    def _seconds_after_current(self) -> float | None:
        waiting = [job for job in self.jobs if job.row >= self.row and not job.has_begun]
        estimates = [self._estimate(job) for job in waiting]
        return None if None in estimates else sum(filter(None, estimates))

    def _estimate(self, job: _Pending) -> float | None:
        """From the job's trial, or else from the pace of the most similar jobs so far."""
        begun = [other for other in self.jobs if other.done]
        if job.expected is not None:
            timed = [other for other in begun if other.expected is not None]
            expected = sum((other.expected or 0) * other.done / other.units for other in timed)
            spent = sum(other.spent for other in timed)
            return job.expected * (spent + SETTLING_SECONDS) / (expected + SETTLING_SECONDS)
        similar = [other for other in begun if other.title == job.title]
        if job.fine_tunes:
            similar = similar or [other for other in begun if other.fine_tunes]
        if not similar:  # Of the jobs too small for a trial, only fine-tuning can take long.
            return None if job.fine_tunes else 0.0
        pace = sum(other.spent for other in similar) / sum(other.done for other in similar)
        return job.units * pace


def _pending_jobs(plan: Plan, features: list[FeaturesFile]) -> list[_Pending]:
    surveyed = []
    for inputs, file in zip(plan.inputs, features, strict=True):
        survey = RowSurvey(plan, inputs, file)
        surveyed += [(file, survey.jobs(cell)) for cell in plan.cells]
    to_do = [
        (row, file, job) for row, (file, jobs) in enumerate(surveyed) for job in jobs if job.trial
    ]
    pending, has_said_so = [], False
    for row, file, job in to_do:
        expected = None
        if len(to_do) > 1 and job.trial and _is_long(job, file):
            if not has_said_so:
                note("Timing a few steps of each long row.")
                has_said_so = True
            expected = job.trial() / distributed.world_size()
        pending.append(
            _Pending(row, job.title, job.job.left, job.config.method.fine_tunes, expected)
        )
    return pending


def _is_long(job: RowJob, features: FeaturesFile) -> bool:
    if job.job.kind == "features":
        return job.job.left >= MIN_IMAGES
    if job.job.kind == "labels" or job.config.method.fine_tunes:
        return job.job.left >= MIN_BACKBONE_EPISODES
    if job.config.method.code_hash:  # Nothing tells what the user's own code costs.
        return job.job.left >= MIN_OWN_EPISODES
    dimension = features.shapes[f"{features.splits[0]}/features"][-1]
    return job.job.left * job.config.settings.cost(dimension)[1] >= MIN_OPERATIONS
