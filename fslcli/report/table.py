"""The table that `fslcli.benchmark` returns."""

from fslcli.report import formats
from fslcli.report.comparison import Comparison


class Table(Comparison):
    def render(self, format: str = "table") -> str:
        return formats.render(self, format)

    def __str__(self) -> str:
        return self.render()
