"""A pandas table that holds both the inputs and the labels."""

import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from nnxfit._base.text import some
from nnxfit._types import Data
from nnxfit.data._fields import LABEL_NAMES, WEIGHTS


class Tables:
    """Takes apart the tables of one job. Later ones get the first one's order of columns.

    Args:
        known: the input columns that the model was trained on, if any.
    """

    def __init__(self, declared: Hashable | None, known: Sequence[str] = ()) -> None:
        self._declared, self._known = declared, known
        self.inputs: list[Hashable] = []

    def as_trained(self, table: Data) -> list[Hashable] | None:
        """The columns that the model was trained on, in that order, if the table has them all."""
        by_text = {str(name): name for name in table.columns}
        if absent := [name for name in self._known if name not in by_text]:
            warnings.warn(
                f"The model was trained on the columns {_listed(absent)}, which this table lacks, so its columns go by "
                "position.",
                stacklevel=1,
            )
        return [by_text[name] for name in self._known] if self._known and not absent else None

    def columns(self, table: Data) -> tuple[list[Hashable], Hashable | None, Hashable | None]:
        """The names of the inputs, and of the labels and the weights if it is clear which they are."""
        names, declared = list(table.columns), self._declared
        if table.columns.has_duplicates:
            raise ValueError(
                f"The table has several columns named {_listed(table.columns[table.columns.duplicated()])}."
            )
        usual = [name for name in names if str(name).strip().lower() in LABEL_NAMES]
        labels = usual if declared is None else [name for name in names if name == declared]
        label = labels[0] if len(labels) == 1 else None
        weights = next((name for name in names if str(name).strip().lower() == WEIGHTS), None)
        return [name for name in names if name not in (label, weights)], label, weights

    def inputs_in(self, table: Data, takes: Callable[[int], bool] | None) -> np.ndarray | None:
        """For `predict`: the inputs as one array, or None for all columns as they are.

        `takes` says whether the model runs on this many columns. One that takes x, y and z has no labels in y.
        """
        usual, label, weights = self.columns(table)
        if inputs := self.as_trained(table):
            if len(others := [name for name in usual if name not in inputs]) > (label is None):
                warnings.warn(f"The model was not trained on {_listed(others)}, so they are ignored.", stacklevel=1)
            return stacked(numbers_in(table, inputs), inputs)
        if label is None and weights is None:
            return None
        if takes and takes(len(table.columns)):
            if takes(len(usual)):
                warnings.warn("All columns are taken as inputs. If one holds labels or weights, drop it.", stacklevel=1)
            return None
        return stacked(numbers_in(table, usual), usual)

    def fields(self, table: Data) -> dict[Hashable, np.ndarray]:
        """The inputs as one array, and the labels and any weights under the names that a job looks for."""
        inputs, label, weights = self.columns(table)
        if label is None:
            usual = "exactly one column named 'label', 'target', 'class' or 'y'"
            raise ValueError(
                f"A table needs {usual if self._declared is None else f'the column {self._declared!r}'}, and has "
                f"{_listed(inputs)}. Name it, as in task=Task('classes', labels='name'), or pass (inputs, labels)."
            )
        self.inputs = self.inputs or self.as_trained(table) or inputs
        if differing := set(inputs) ^ set(self.inputs):
            raise ValueError(
                f"Only one of the model's tables has the columns {_listed(sorted(differing, key=str))}. Give "
                "all the same, as by encoding categories before you split."
            )
        if unnamed := [name for name in inputs if str(name).startswith("Unnamed: ")]:
            warnings.warn(
                f"The columns {_listed(unnamed)} are inputs, and look like an index that was saved with the table. "
                "Drop them, or read the file with index_col=0.",
                stacklevel=1,
            )
        arrays = numbers_in(table, list(table.columns))
        key = "label" if self._declared is None else self._declared
        fields = {"features" if key == "inputs" else "inputs": stacked(arrays, self.inputs), key: arrays[label]}
        return fields | ({} if weights is None else {WEIGHTS: arrays[weights]})


def stacked(arrays: dict[Hashable, np.ndarray], names: Sequence[Hashable]) -> np.ndarray:
    """Whole numbers stay whole if all columns have them, as ids for an embedding do."""
    if not names:
        raise ValueError("The table has no column for the model's inputs.")
    inputs = np.stack([arrays[name] for name in names], 1)
    return inputs.astype(np.float32) if inputs.dtype == bool else inputs


def numbers_in(table: Data, names: Sequence[Hashable]) -> dict[Hashable, np.ndarray]:
    """These columns as arrays. It raises for any that a model could not take."""
    columns = {name: table[name] for name in names}
    if missing := [name for name, column in columns.items() if column.isna().any()]:
        problems = [f"These columns have missing values: {_listed(missing)}. Fill them, as with table.fillna."]
    else:
        problems = []
    arrays = {name: np.asarray(column.dropna().infer_objects()) for name, column in columns.items()}
    if texts := [name for name, array in arrays.items() if array.size and array.dtype.kind not in "biuf"]:
        problems.append(
            f"These columns do not hold numbers: {_listed(texts)}. Drop them or encode them, as with "
            "pandas.get_dummies for inputs and pandas.factorize for labels."
        )
    if problems:
        raise ValueError(" ".join(problems))
    return arrays


def _listed(names: Sequence[Hashable]) -> str:
    return some(map(repr, names), 12)
