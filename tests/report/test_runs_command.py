"""`list_runs`, what a run records of itself, and the `nnxfit` command."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import optax
import pandas as pd
import pytest
from helpers import ROOT, Net, blobs, python, quiet_fit

import nnxfit
from nnxfit import Callback, Checkpoint, list_runs, load_run
from nnxfit._report.command import main

pytestmark = pytest.mark.xdist_group("listing")
DATA, FORMATS = blobs(48), ROOT / "tests/checkpoint/formats"
RATES = (0.01, 0.3, 0.1)


def train(rate=0.1, **more):
    return quiet_fit(Net(), DATA, DATA, optax.sgd(rate), **{"batch_size": 16, "num_epochs": 2} | more)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("project")
    return root, [
        train(
            rate,
            hparams={"opt": {"lr": rate}, "name": "\x1b[2J$\\x$", "sizes": [1, 2]},
            best=nnxfit.Best("loss"),
            log_name=f"_{i}",
            ckpt_dir=root / "checkpoints" / below,
            log_dir=root / "logs" / below,
        )
        for i, (rate, below) in enumerate(zip(RATES, ("", "", "sweep"), strict=True))
    ]


def test_the_rows_say_what_the_runs_were(project):
    root, runs = project
    table = pd.DataFrame(list_runs(root / "checkpoints").rows)
    assert list(table["name"]) == [str(run.ckpt_dir.relative_to(root / "checkpoints")) for run in runs]
    assert list(table["best"]) == [min(row["test/loss"] for row in run.history) for run in runs]
    assert tuple(table["hparams.opt.lr"]) == RATES and set(table["hparams.sizes"]) == {"[1, 2]"}
    assert set(table["steps"]) == {6} and set(table["status"]) == {"finished"} and all(table["seconds"] > 0)
    for other in (root, root / "logs"):
        assert [row["bytes"] for row in list_runs(other).rows] == list(table["bytes"])


def test_a_hard_link_counts_once_and_a_symbolic_one_not_at_all():
    run = train()
    expected = sum(path.stat().st_size for path in Path().rglob("*") if path.is_file())
    (run.ckpt_dir / "big").write_bytes(bytes(10**6))
    os.link(run.ckpt_dir / "big", run.best.path / "again")
    (run.ckpt_dir / "loop").symlink_to(run.ckpt_dir.parent)
    assert [row["bytes"] for row in list_runs().rows] == [expected + 10**6]


def test_load_run_takes_every_path_of_a_run(project):
    run = project[1][0]
    for path in (
        run.best.path,
        run.ckpt_dir,
        run.log_dir,
        run.log_dir / "metrics.jsonl",
        run.best.path / "nnxfit.json",
    ):
        read = load_run(str(path))
        assert (read.history, read.best, read.hparams) == (run.history, run.best, run.hparams)


def test_hparams_need_no_log_dir():
    train(log_dir=None, hparams={"a": 1}, resume=True)
    with pytest.warns(UserWarning, match="a was 1 and is 2"):
        run = train(log_dir=None, hparams={"a": 2}, resume=True, num_epochs=3)
    assert run.hparams == load_run("checkpoints").hparams == {"a": 1, "from step 6": {"a": 2}}


def test_older_formats_are_listed_and_hold_no_path_of_a_machine():
    rows = list_runs(FORMATS).rows
    assert {row["name"][:2] for row in rows} >= {"v1", "v2"}
    assert {(row["steps"], row["metric"], row["best_step"]) for row in rows} == {(5, "test/loss", 3)}
    assert not any(json.loads(path.read_text()).get("launches") for path in FORMATS.rglob("run.json"))


def test_a_live_run_and_a_killed_one_show_how_far_they_came():
    seen = []

    def look(run):
        assert run.best.path.is_dir()
        seen.extend(list_runs().rows)
        shutil.copytree("checkpoints", "copy/checkpoints")

    run = train(num_epochs=3, callbacks=[Callback(look, every=3), Checkpoint(every=1)])
    seen += list_runs("copy").rows
    assert [(row["status"], row["steps"]) for row in seen] == [("running", 6), ("killed", 6)]
    assert {row["best"] for row in seen} == {max(row["test/accuracy"] for row in run.history[:2])}
    killed = nnxfit.load_run("copy/checkpoints")
    assert (killed.status, killed.step, killed.epoch) == ("killed", 6, seen[1]["epoch"])
    assert (killed.best.value, killed.best.step) == (
        seen[1]["best"],
        seen[1]["best_step"],
    ) and killed.best.path.is_dir()


def test_damaged_and_foreign_folders_hide_no_run(project, capsys):
    sound = json.loads((project[1][0].ckpt_dir / "run.json").read_text())
    contents = ["", "[" * 10**5, "{}", *(json.dumps(sound | {key: [1]}) for key in sound)]
    contents += [json.dumps(sound | change) for change in ({"format": 99}, {"created": 10**40})]
    for i, content in enumerate([json.dumps(sound), *contents]):
        (folder := Path(f"checkpoints/a{i}_20260101-120000")).mkdir(parents=True)
        (folder / "run.json").write_text(content)
    Path("checkpoints/sacred/1").mkdir(parents=True)
    Path("checkpoints/sacred/1/run.json").write_text('{"status": "COMPLETED"}')
    Path("checkpoints/notes_20260101-120000").write_text("a file")
    with pytest.warns(UserWarning, match=f"Could not read {len(contents)} runs") as caught:
        statuses = sorted(row["status"] for row in list_runs().rows)
    assert len(caught) == 1 and statuses == ["finished"] + ["unreadable"] * len(contents)
    main(["ls", "--sort", "best"])
    assert "finished" in capsys.readouterr().out.splitlines()[2]


def test_a_run_records_how_it_was_launched_and_no_secret(monkeypatch, capsys):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    Path("train.py").write_text("")
    git("init"), git("add", "train.py"), git("commit", "-m", "a")
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", os.path.abspath("train.py"), raising=False)
    command = ["python", "train.py", "--lr", "1", "--hf-token", "hunter2", "api_key=hunter2", "pg://me:hunter2@db/a"]
    monkeypatch.setattr(sys, "orig_argv", command)
    train(resume=True)
    Path("train.py").write_text("changed")
    record = (train(resume=True, num_epochs=3).ckpt_dir / "run.json").read_text()
    first, second = json.loads(record)["launches"]
    assert "hunter2" not in record and first["command"][:5] == command[:5]
    assert (first["commit"], first["dirty"], second["dirty"], second["step"]) == (
        git("rev-parse", "HEAD"),
        False,
        True,
        6,
    )
    assert first["versions"]["optax"] == optax.__version__ and first["devices"] == "1 x cpu"
    main(["show", "checkpoints"])
    assert f"{first['commit']}, with uncommitted changes" in capsys.readouterr().out


@pytest.mark.slow
def test_the_command_sorts_shows_and_plots(project, capsys, monkeypatch, tmp_path):
    root, runs = project
    monkeypatch.chdir(root)

    def output(*arguments):
        main(list(map(str, arguments)))
        lines = capsys.readouterr().out.split("\n")
        assert all(line.isprintable() for line in lines)
        return "\n".join(lines)

    assert [row["best"] for row in json.loads(output("ls", "--json", "--sort", "best"))] == sorted(
        r.best.value for r in runs
    )
    assert [line.split()[-1] for line in output("ls", "--sort", "opt.lr", "--reverse").splitlines()[2:]] == [
        "0.3",
        "0.1",
        "0.01",
    ]
    assert r"\x1b[2J" in output("show", runs[0].ckpt_dir.name)
    output("plot", runs[0].log_dir, "checkpoints/sweep", "-m", "test/loss", "-o", tmp_path / "a.png")
    assert (tmp_path / "a.png").stat().st_size > 5000
    for wrong, message in (
        (["ls", "--sort", "x"], "Cannot sort"),
        (["show", "x"], "No run at"),
        (["ls", "x"], "no folder"),
    ):
        with pytest.raises(SystemExit, match=message):
            main(wrong)


def test_runs_are_plotted_together(project):
    root, runs = project
    drawn = list_runs(root).plot("runs.png", metrics="test/loss")
    assert [list(line.get_ydata()) for line in drawn.axes[0].lines] == [
        [row["test/loss"] for row in r.history] for r in runs
    ]
    assert [label.get_text().split()[-1] for label in drawn.legends[0].texts] == [f"opt.lr={rate}" for rate in RATES]


def test_the_command_imports_no_jax(project):
    script = f"""
import runpy, sys
for sys.argv[1:] in (["ls", {str(project[0])!r}], ["show", {str(project[1][0].log_dir)!r}]):
    runpy.run_module("nnxfit", run_name="__main__")
assert not {{"jax", "flax", "numpy"}} & set(sys.modules)
"""
    assert python("-c", script).count("finished") == 4


def test_the_lazy_names_are_all_there():
    assert set(nnxfit.__all__) <= set(dir(nnxfit)) and not hasattr(nnxfit, "fitt")
    assert all(getattr(nnxfit, name).__name__.endswith(name) for name in nnxfit.__all__)
    assert pickle.loads(pickle.dumps(nnxfit.Period(steps=3))) == nnxfit.Period(steps=3)


def test_the_table_never_shows_different_hparams_as_equal():
    for beta, fold in ((0.99995, "a"), (0.99999, "b")):
        train(hparams={"beta": beta, "data": f"/datasets/imagenet/{fold}/all/of/the/splits"}, num_epochs=1)
    assert all(part in repr(list_runs()) for part in ("0.99995", "0.99999", "/a/", "/b/"))
