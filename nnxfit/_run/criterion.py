"""Which metric ranks the models or stops the run, and whether lower or higher is better."""

import re
from collections.abc import Iterable

from nnxfit._base import checks
from nnxfit._base.files import Row
from nnxfit._base.text import some

_LOWER = re.compile(r"loss|error|entropy|perplexity|\b(r?mse|mae|l1|l2|nll|kl|ppl|bpc|err|wer|cer|fid)\b")
_HIGHER = re.compile(
    r"accuracy|precision|recall|reward|jaccard|\b(acc|f1|p?snr|ssim|auc|auroc|m?iou|dice|bleu|r2|elbo|top(\d*|k))\b"
)
# These turn a metric round, or make it one that has no direction. A negative log-likelihood is no such metric here.
_DOUBT = re.compile(
    r"\bneg(?!ative (class|precision|recall))|^not? |\b(minus|inv|inverse|inverted|drop|gap|gain|diff|difference|delta|"
    r"change|reduction|improvement|std|stdev|var|variance|scale|weight|inaccuracy|1)\b(?<!top 1)(?<!\w 1)"
)


def check_settings(metric: object, mode: object) -> None:
    if metric is not None and not isinstance(metric, str):
        raise TypeError(f"metric must be a name such as 'accuracy' or 'test/loss', got {checks.brief(metric)}.")
    if mode not in (None, "min", "max"):
        raise ValueError(f"mode must be 'min', 'max' or None, got {checks.brief(mode)}.")


class Criterion:
    """Finds its metric among the names that a run reports, as early as those are known.

    Args:
        sets: the names of the evaluated data sets, the main one first.
        usual: the metrics to try, in order, where the user names none.
    """

    def __init__(self, metric: str | None, mode: str | None, sets: list[str], usual: tuple[str, ...]) -> None:
        self._asked = metric
        self._sets = sets
        self._usual = usual
        self.mode = mode
        self.name: str | None = None

    @property
    def has_metric(self) -> bool:
        return self._asked is not None or bool(self._sets)

    @property
    def may_be_logged(self) -> bool:
        """Whether the name could be one that a callback logs."""
        return self._asked is not None and self._asked.partition("/")[0] not in ("train", *self._sets)

    def resolve(self, names: list[str], *, complete: bool) -> None:
        """Finds the metric among `names`. With `complete`, no more names can come, so a missing one is an error."""
        if complete and self.name is not None and self.name not in names:
            raise ValueError(
                f"The run has kept its best models by {self.name!r}, and now reports only {some(names, 12)}. "
                "Report it again, or start a new run."
            )
        if self.name is not None or not self.has_metric:
            return
        if self._asked is None:
            own = [name for name in names if name.startswith(f"{self._sets[0]}/")]
            usual = [f"{self._sets[0]}/{metric}" for metric in self._usual]
            candidates = usual + [name for name in own if len(own) == 1 or _mode_of(name)]
        else:
            prefixes = ["", *(f"{name}/" for name in self._sets or ["train"])]
            candidates = [prefix + self._asked for prefix in prefixes]
        self.name = next((name for name in candidates if name in names), None)
        if self.name is None:
            if complete:
                wanted = (
                    "Cannot tell which metric decides" if self._asked is None else f"No metric is named {self._asked!r}"
                )
                raise ValueError(
                    f"{wanted}. The run has {some(names, 12)}. Name one, as in best=Best('loss', mode='min')."
                )
            return
        self.mode = self.mode or _mode_of(self.name)
        if self.mode is None:
            raise ValueError(f"Cannot tell whether {self.name!r} should be low or high. Pass mode='min' or mode='max'.")

    def read(self, row: Row) -> float | None:
        """The metric's value in a row, if it is there."""
        self.resolve(list(row), complete=False)
        name = self.name or ""
        value = row.get(name, row.get(name.replace("total_loss", "loss")))  # a row leaves it out where they are equal
        if isinstance(value, list):
            raise ValueError(f"{self.name!r} is an array, and only a single number can rank models.")
        return value


def describe(best: Criterion, stops: Iterable[Criterion]) -> str | None:
    """Which model is kept, once that is known."""
    if best.name is None:
        return None if best.has_metric else "the final model"
    others = [each.name for each in stops if each.name and each.name != best.name]
    stop = f", although early stopping watches {some(others)}" if others else ""
    return f"the model with the {'highest' if best.mode == 'max' else 'lowest'} {best.name}{stop}"


def _mode_of(name: str) -> str | None:
    words = re.sub(r"[\W_]+", " ", name.partition("/")[2].lower() or name.lower())
    words = re.sub(r"\btop ?(\d+|k) (?=err)", "", words)
    lower, higher = bool(_LOWER.search(words)), bool(_HIGHER.search(words))
    return None if lower == higher or _DOUBT.search(words) else "min" if lower else "max"
