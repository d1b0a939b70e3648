"""Tasks: everything that depends on the kind of label, with one file for each kind.

To add a task, subclass `Task` and `Predictions` in a new file, and list the task in `TASKS`.
"""

from collections.abc import Sequence

from classifiers.checkpoint.targets import Target
from classifiers.tasks.base import Part, Task, Thresholds
from classifiers.tasks.classification import Classification
from classifiers.tasks.multi_label import MultiLabel
from classifiers.tasks.multi_output import MultiOutput
from classifiers.tasks.predictions import Predictions
from classifiers.tasks.regression import Regression
from classifiers.tasks.single_label import SingleLabel
from classifiers.utils.errors import require

__all__ = [
    "DEFAULT_TASK",
    "TASKS",
    "Classification",
    "Part",
    "Predictions",
    "Task",
    "Thresholds",
    "task_named",
    "task_type",
]

TASKS: dict[str, type[Task]] = {
    SingleLabel.name: SingleLabel,
    MultiLabel.name: MultiLabel,
    Regression.name: Regression,
    MultiOutput.name: MultiOutput,
}
DEFAULT_TASK = SingleLabel.name  # for a dataset or a model that names no task


def task_type(name: str) -> type[Task]:
    """Returns the class of a registered task. Raises `UserError` for any other name."""
    require(
        isinstance(name, str) and name in TASKS, f"task must be {' or '.join(TASKS)}, not {name!r}."
    )
    return TASKS[name]


def task_named(name: str, targets: Sequence[Target] = ()) -> Task:
    """Returns a new instance of a registered task, for the `targets` of a card or a dataset."""
    return task_type(name)(targets)
