"""What a job is, as a user or a model declares it."""

import numbers
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Generic, Literal, TypeVar, get_args

from nnxfit._base.checks import brief

Kind = Literal["classes", "tags", "regression", "next_token", "other"]
M = TypeVar("M")

PADDING = -100  # the label of padding, as in PyTorch and Hugging Face


@dataclass(frozen=True)
class Task:
    """Says what a job is, so that nothing is inferred. Pass it as `task=`, or make it a model's attribute `task`.

    Attributes:
        kind: "classes", "tags" (a yes or no for each output), "regression", "next_token", or "other" for a loss of your
            own that gets the labels as they are, with no accuracy.
        outputs: "logits", or "probabilities" for a model that ends in a sigmoid or a softmax.
        labels: the field of a batch that holds the labels, by name or position. None finds it by its usual name.
        ignore: a label that the loss and the metrics leave out, beside -100. With None, a `loss_fn` gets every label as
            it is, and a regression counts targets of -100.
        shift: for "next_token", whether each output is scored against the label at the next position. False says that
            the labels or the model are shifted already.

    >>> from nnxfit import Task, evaluate
    >>> model = nnx.Sequential(nnx.sigmoid)
    >>> data = {"x": np.array([[-2.0, 1.0], [3.0, 1.0]]), "topics": np.array([[0, 1], [0, 255]])}
    >>> task = Task("tags", outputs="probabilities", labels="topics", ignore=255)
    >>> round(evaluate(model, data, task=task)["accuracy"], 3)
    0.667
    """

    kind: Kind
    _: KW_ONLY
    outputs: Literal["logits", "probabilities"] = "logits"
    labels: str | int | None = None
    ignore: int | None = PADDING
    shift: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str) or self.kind not in get_args(Kind):
            raise ValueError(f"A task's kind must be one of {get_args(Kind)}, got {brief(self.kind)}.")
        if not isinstance(self.outputs, str) or self.outputs not in ("logits", "probabilities"):
            raise ValueError(f"outputs must be 'logits' or 'probabilities', got {brief(self.outputs)}.")
        if not isinstance(self.labels, str | int | None):
            raise TypeError(f"labels must be the name or the position of a field, got {brief(self.labels)}.")
        if self.ignore is not None:
            if not isinstance(self.ignore, numbers.Integral) or isinstance(self.ignore, bool):
                raise TypeError(f"ignore must be one label, such as 255, or None, got {brief(self.ignore)}.")
            object.__setattr__(self, "ignore", int(self.ignore))
        if not isinstance(self.shift, bool):
            raise TypeError(f"shift must be True or False, got {brief(self.shift)}.")
        if not self.shift and self.kind != "next_token":
            raise ValueError(f"Only the task 'next_token' shifts its labels, so leave shift out for {self.kind!r}.")
        if self.outputs != "logits" and self.kind in ("regression", "other"):
            raise ValueError(f"The task {self.kind!r} takes its outputs as they are, so leave outputs out.")


def as_task(value: Task | Kind | None) -> Task | None:
    if value is None or isinstance(value, Task):
        return value
    if not isinstance(value, str):
        raise TypeError(f"task must be a Task, or a kind such as 'classes', got {brief(value)}.")
    return Task(value)


def ignored_by(task: Task | None) -> tuple[int, ...]:
    """The labels that are left out."""
    if task is None:
        return (PADDING,)
    if task.ignore is None:
        return () if task.kind in ("regression", "other") else (PADDING,)
    return tuple(dict.fromkeys((PADDING, task.ignore)))


# What a pretrained model is usually trained for. The same model may serve another job, as a new head of five outputs
# may serve five tags, so these very objects yield to what the labels and the user's own loss show.
USUAL = {kind: Task(kind) for kind in ("classes", "next_token", "other")}


def is_usual(task: Task | None) -> bool:
    return task is not None and task is USUAL.get(task.kind)


class CarriedTask(Generic[M]):
    """A model's attribute `task`. It follows the model's present head, unless the user has set another."""

    def __init__(self, task_of: Callable[[M], Task]) -> None:
        self._task_of = task_of

    def __get__(self, model: M | None, owner: type) -> "Task | CarriedTask[M]":
        return self if model is None else self._task_of(model)
