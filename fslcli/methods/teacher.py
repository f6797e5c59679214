"""The teacher of Label Hallucination and FeLMi, used as a classifier by itself. Inductive."""

from fslcli.engine.head import LinearHead
from fslcli.engine.task import Task
from fslcli.settings.methods import TeacherSettings


def fit(task: Task, settings: TeacherSettings) -> LinearHead:
    assert task.teacher is not None
    return task.teacher
