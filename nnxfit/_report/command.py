"""The `nnxfit` command. It starts without importing JAX."""

import argparse
import io
import math
import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from nnxfit._base import files, text
from nnxfit._base.files import Row
from nnxfit._report.listing import COLUMNS, HPARAM, RunList, as_table, list_runs, summarise
from nnxfit._store import runs
from nnxfit._store.reader import find_run, read_run
from nnxfit._store.runs import KINDS

_ROOTS = ("checkpoints", "logs")
_COLUMN_OF_HEADER = {"time": "seconds", "size": "bytes"}
_RUN = "a run's folder, its name as ls shows it, or a root for its newest run"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("nnxfit", description="Look at the runs that nnxfit.fit has saved.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    ls = commands.add_parser("ls", help="list runs, oldest first")
    ls.add_argument("root", nargs="?", help="a ckpt_dir or a log_dir (default: checkpoints, or else logs)")
    ls.add_argument("--sort", metavar="KEY", help="a column or an hparam; 'best' puts the best run first")
    ls.add_argument("--reverse", action="store_true", help="turn the order round")
    ls.add_argument("--json", action="store_true", help="print every column and hparam, as JSON")
    ls.set_defaults(command=_ls)
    show = commands.add_parser("show", help="describe one run")
    show.add_argument("run", metavar="RUN", help=_RUN)
    show.set_defaults(command=_show)
    plot = commands.add_parser("plot", help="draw the curves of runs together")
    plot.add_argument(
        "runs", metavar="RUN", nargs="+", help="a run's folder, its name as ls shows it, or a root for all its runs"
    )
    plot.add_argument("-m", "--metric", action="append", default=[], help="such as test/loss; may be given again")
    plot.add_argument("-o", "--output", default="runs.png", help="the picture's file (default: runs.png)")
    plot.set_defaults(command=_plot)

    given = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"nnxfit: {text.printable(message)}", file=sys.stderr)  # type: ignore[assignment]
            print(given.command(given), flush=True)
    except BrokenPipeError:  # as under `nnxfit ls | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"nnxfit: {text.printable(error)}")


def _ls(given: argparse.Namespace) -> str:
    rows, key = list_runs(given.root or next(filter(os.path.isdir, _ROOTS), _ROOTS[0])).rows, ""
    if given.sort and rows:
        key = _column(given.sort, rows)
        rows = _sorted(rows, key, given.reverse)
    elif given.reverse:
        rows = rows[::-1]
    if given.json:
        return "[" + ",\n".join(files.format_rows(rows).splitlines()) + "]"
    return as_table(rows, [key] if key.startswith(HPARAM) else [])


def _column(name: str, rows: list[Row]) -> str:
    hparams = dict.fromkeys(key for row in rows for key in row if key.startswith(HPARAM))
    if any(row["metric"] == name for row in rows):
        return "best"
    for key in (name, _COLUMN_OF_HEADER.get(name), HPARAM + name):
        if key in COLUMNS or key in hparams:
            return str(key)
    known = [*COLUMNS, *(key.removeprefix(HPARAM) for key in hparams)]
    raise ValueError(f"Cannot sort by {name!r}. The columns are {text.some(known, 40)}.")


def _sorted(rows: list[Row], key: str, reverse: bool) -> list[Row]:
    """Numbers come before text, and runs without a value come last. Scores are compared within one metric."""

    def order(row: Row) -> tuple[str, bool, float | str]:
        if key == "best":
            return row["metric"], False, -row[key] if row["mode"] == "max" else row[key]
        return "", isinstance(row[key], str), row[key]

    def has_value(row: Row) -> bool:
        return (value := row.get(key)) is not None and not (isinstance(value, float) and math.isnan(value))

    return sorted(filter(has_value, rows), key=order, reverse=reverse) + [row for row in rows if not has_value(row)]


def _show(given: argparse.Namespace) -> str:
    run = read_run(find_run(_path(given.run)))
    row, history, ckpt_dir, log_dir = summarise(run, run.folder.name), run.history(), run.ckpt_dir, run.log_dir
    facts = [(key, row[key]) for key in ("name", "status", "started")]
    facts.append(
        ("done", f"{text.counted(row['steps'], 'step')} (epoch {row['epoch']}) in {text.duration(row['seconds'])}")
    )
    if row["best"] is not None:
        facts.append(("best", f"{row['metric']} {text.number(row['best'])} at step {row['best_step']:,}"))
    if ckpt_dir:
        kept = text.some((each.name for each in runs.checkpoints(ckpt_dir, *KINDS)), 8) or "none"
        facts.append(("checkpoints", f"{text.short_path(ckpt_dir)}: {kept}"))
    facts += [("logs", text.short_path(log_dir))] if log_dir else []
    facts.append(("size", text.size(row["bytes"])))
    for number, launch in enumerate(run.record.launches):
        facts += [("resumed", f"at step {launch['step']:,}")] if number else []
        facts.append(("command", shlex.join(launch["command"])))
        facts += (
            [("git", launch["commit"] + ", with uncommitted changes" * launch["dirty"])] if launch["commit"] else []
        )
        facts.append(("versions", ", ".join(f"{name} {version}" for name, version in launch["versions"].items())))
        facts.append(("devices", f"{launch['devices']}, in {text.counted(launch['processes'], 'process')}"))
    parts = ["\n".join(f"{name:<13}{text.printable(fact)}" for name, fact in facts)]
    if hparams := [(key.removeprefix(HPARAM), value) for key, value in row.items() if key.startswith(HPARAM)]:
        parts.append(text.table(["hparam", "value"], hparams))
    latest = {k: (v, each["step"]) for each in history for k, v in each.items() if isinstance(v, int | float)}
    if scores := [(k, text.number(v), f"{step:,}") for k, (v, step) in latest.items() if k not in ("step", "epoch")]:
        parts.append(text.table(["metric", "last", "at step"], scores))
    return "\n\n".join(parts)


def _plot(given: argparse.Namespace) -> str:
    os.environ["MPLBACKEND"] = "agg"
    rows: dict[str, Row] = {}
    for path in map(_path, given.runs):
        for row in (files.is_dir(path) and list_runs(path).rows) or list_runs(find_run(path)).rows:
            name = row["name"] if rows.get(row["name"], row)["path"] == row["path"] else row["path"]
            rows[name] = row | {"name": name}
    RunList(list(rows.values())).plot(given.output, metrics=given.metric)
    return f"Wrote {text.printable(given.output)}"


def _path(given: str) -> Path:
    places = [files.as_path("RUN", given), *(Path(root, given).absolute() for root in _ROOTS)]
    return next((path for path in places if files.is_dir(path) or files.is_file(path)), places[0])
