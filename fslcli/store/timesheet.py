"""The seconds that interrupted commands have put into a folder of unfinished work."""

from pathlib import Path

from fslcli.store.atomic import replacing

TIMESHEET = "seconds.txt"


def open_timesheet(scratch: Path) -> float:
    """Begin a sitting, and return the seconds of all earlier ones.

    A killed command cannot write down when it stopped. So a sitting counts from the timesheet's
    modification time to that of the last file that it saved, which is the work that was kept.
    """
    sheet, seconds = scratch / TIMESHEET, 0.0
    if sheet.exists():
        last_saved = max(path.stat().st_mtime for path in scratch.rglob("*") if path.is_file())
        seconds = float(sheet.read_text()) + last_saved - sheet.stat().st_mtime
    write_timesheet(scratch, seconds)
    return seconds


def write_timesheet(scratch: Path, seconds: float) -> None:
    with replacing(scratch / TIMESHEET) as draft:
        draft.write_text(str(seconds))
