"""What --dry-run reports: a command's jobs, how much of each is done, and the time of the rest."""

import json
from dataclasses import asdict, dataclass, field

from fslcli.report.grid import Grid
from fslcli.report.text import COLUMNS, paragraphs


def rough_duration(seconds: float) -> str:
    """No more digits than an estimate has."""
    if seconds < 1:
        return "1 s"
    for limit, length, unit in ((90, 1, "s"), (90 * 60, 60, "min"), (48 * 3600, 3600, "h")):
        if seconds < limit:
            count = seconds / length
            return f"{count:.1f} {unit}" if count < 10 and length > 1 else f"{count:.0f} {unit}"
    days = seconds / (24 * 3600)
    return f"{days:.1f} days" if days < 10 else f"{days:,.0f} days"


@dataclass(frozen=True)
class Job:
    kind: str
    """images, backbone, features, labels or results: the kind of file that it makes."""
    name: str
    cached: bool = False
    unit: str = ""
    total: int = 0
    done: int = 0
    """The units that an interrupted or a shorter run has finished. A cached job counts none."""
    seconds: float | None = 0.0
    """The estimated time of what is left. None for a download, which cannot be timed."""
    key: str = field(default="", repr=False, compare=False)
    """Equal for the jobs of several inputs that are one and the same."""

    @property
    def left(self) -> int:
        return self.total - self.done

    @property
    def state(self) -> str:
        if self.cached:
            return "cached"
        if not self.total:
            return "to do"
        units = self.unit if self.total == 1 else f"{self.unit}s"
        if self.done:
            return f"{self.done:,} of {self.total:,} {units} done"
        return f"{self.total:,} {units} to do"

    @property
    def time(self) -> str:
        if self.cached:
            return ""
        return "not timed" if self.seconds is None else rough_duration(self.seconds)


@dataclass(frozen=True)
class Forecast:
    jobs: list[Job]
    notes: list[str] = field(default_factory=list)
    title: str = ""

    @property
    def seconds(self) -> float:
        """The estimated time of all that is left, apart from downloads."""
        return sum(job.seconds or 0.0 for job in self.jobs)

    def render(self, format: str = "table") -> str:
        """JSON for `json`. Any other format of a results table gives the plain list."""
        if format != "json":
            return self.for_terminal(COLUMNS, colour=False)
        jobs = [asdict(job) for job in self.jobs]
        for job in jobs:
            del job["key"]
        return json.dumps({"jobs": jobs, "seconds": self.seconds, "notes": self.notes}) + "\n"

    def for_terminal(self, width: int, colour: bool) -> str:
        rows = [[job.name, job.state, job.time] for job in self.jobs]
        grid = Grid(self.title, ["Job", "State", "Time"], rows, frozenset({"State", "Time"}))
        summary = paragraphs([self._summary()], width)
        # A note may hold a command to copy, so it is not wrapped.
        notes = "".join(paragraphs([note], max(width, len(note))) for note in self.notes)
        return f"{grid.for_terminal(width, colour)}\n{summary}{notes}"

    def _summary(self) -> str:
        to_do = [job for job in self.jobs if not job.cached]
        if not to_do:
            return "Everything is cached."
        untimed = ", and what is not timed" if any(job.seconds is None for job in to_do) else ""
        return f"Time left: about {rough_duration(self.seconds)}{untimed}."

    def __str__(self) -> str:
        return self.render()
