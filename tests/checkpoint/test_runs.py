"""Run folders: their order, their records, and folders that cannot be written."""

import json
import math
import os
import tempfile
import time
from pathlib import Path

import pytest
from helpers import Net, python

from nnxfit import save_ckpt, sweep
from nnxfit._base.files import DamagedError
from nnxfit._store import locks, runs
from nnxfit._store.find import find

BEST = {"metric": "loss", "value": -math.inf, "step": 1, "epoch": 1, "mode": "min"}


def add_run(folder, created):
    folder.mkdir(parents=True)
    runs.Record("a", created, best=BEST).write(folder)
    return folder


def test_runs_stay_in_order_after_the_clock_goes_back(tmp_path):
    roots, before = [tmp_path / "missing", tmp_path], time.time_ns()
    made = [add_run(tmp_path / "a_20200101-000000", runs.next_created(roots))]
    assert before <= runs.Record.read(made[0]).created <= time.time_ns()
    made.append(add_run(tmp_path / "a_20300101-000000", before + 10**15))
    made += [add_run(tmp_path / f"a_20250101-0000{59 - i}", runs.next_created(roots)) for i in range(20)]
    assert runs.newest_first(tmp_path) == runs.newest_first(tmp_path, "a") == made[::-1]


@pytest.mark.parametrize(
    "change",
    [
        "{",
        "[]",
        {"created": math.inf},
        {"created": "now"},
        {"status": None},
        {"done": {"steps": "3"}},
        {"best": {"value": 1}},
        {"ckpt_dir": 3},
    ],
    ids=str,
)
def test_a_damaged_record_is_named_and_stops_no_listing(tmp_path, change):
    old, new = (add_run(tmp_path / f"a_202{i}0101-000000", time.time_ns()) for i in (0, 1))
    assert runs.Record.read(old).best == BEST
    save_ckpt(Net(), old / "best-1")
    path = old / runs.RECORD
    path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(DamagedError, match=r"run\.json"):
        runs.Record.read(old)
    assert runs.newest_first(tmp_path) == [new, old] and find(tmp_path, "best") == old / "best-1"


@pytest.mark.slow
def test_a_read_only_folder_is_named_with_what_to_do():
    lines = python(__file__, PYTHONPATH=os.pathsep.join(str(Path(__file__).parents[i]) for i in (1, 2))).splitlines()
    assert len(lines) == 3
    assert all(line.startswith("Cannot write under /") and "writable folder" in line for line in lines)


if __name__ == "__main__":
    model = Net()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o555)
        user = os.geteuid()
        os.seteuid(user or 65534)  # permissions do not stop root
        for call in (
            lambda: locks.lock_run(folder),
            lambda: save_ckpt(model, folder / "model"),
            lambda: sweep(print, {"lr": 1}, ckpt_dir=folder),
        ):
            try:
                call()
            except PermissionError as error:
                print(error)
        os.seteuid(user)
