"""W&B and MLflow beside the user's own use of them: sweeps, open runs, other stores, and Ctrl-C."""

import gzip
import json
import os
import shutil
import signal
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from helpers import Net, bare_fit, blobs, python

from nnxfit._compat.trackers import records
from nnxfit._report.loggers import Status
from nnxfit._report.mlflow import MLflowRun
from nnxfit._report.series import Names, histogram_of
from nnxfit._report.tracker import RunInfo, Tracker
from nnxfit._report.wandb import WandBRun
from nnxfit.loggers import MLflow, WandB

pytestmark = [pytest.mark.xdist_group("loggers"), pytest.mark.filterwarnings("error:(W&B|MLflow) (failed|has not)")]


def report(logger, steps=(3, 6), *, fit_id="a", earlier=(), values=None, media=None):
    """Tells a tracker what `fit` would, with a loss of a tenth of the step."""

    def row(step):
        return {"step": step, "epoch": step // 3, "loss": step / 10, **(values or {})}

    info = RunInfo(id=fit_id, name=fit_id, hparams={"lr": 0.5, "width": 8}, launch={})
    name, kind = ("W&B", WandBRun) if isinstance(logger, WandB) else ("MLflow", MLflowRun)
    tracker = Tracker(name, kind(logger, info), [row(step) for step in earlier])
    tracker.start(Status())
    for step in steps:
        tracker.log_step(Status(), row(step), media or {})
    tracker.finish(Status(status="finished"))


def test_names_that_clash_get_the_suffixes_that_stored_runs_have():
    tags = Names(lambda name, taken: name, numbered=False)
    assert [tags.of("a", source) for source in "xyzx"] == ["a", "a'", "a''", "a"]
    names = Names(lambda name, taken: name.replace("@", "_").replace("?", "_"), ["epoch"])
    given = names.rename({"a@": 1, "a?": 2, "a_": 3, "epoch": 4})
    assert given == {"a__2": 1, "a__3": 2, "a_": 3, "epoch_2": 4}


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setenv("WANDB_SILENT", "true")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    return pytest.importorskip("wandb")


@pytest.fixture
def in_a_sweep(wandb, monkeypatch):
    """What `wandb agent` gives a trial."""
    Path("trial.yaml").write_text("wandb_version: 1\nlr:\n  value: 0.5\n")
    for name, value in {"SWEEP_ID": "sweep", "RUN_ID": "trial", "SWEEP_PARAM_PATH": "trial.yaml"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)


def offline(kind):
    """The records of one kind, by the id of their run."""
    from wandb.proto.wandb_internal_pb2 import Record

    found = defaultdict(list)
    for file in sorted(Path("wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime):
        every = map(Record.FromString, records(file))
        found[file.stem.removeprefix("run-")] += [getattr(each, kind) for each in every if each.HasField(kind)]
    return found


def rows_of(run_id):
    return [
        {item.key or tuple(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in offline("history")[run_id]
    ]


def curve(run_id, name, over):
    rows = [{key[0] if len(key) == 1 else key: value for key, value in row.items()} for row in rows_of(run_id)]
    return [(row[over], row[name]) for row in rows if name in row]


def test_a_trials_own_run_gets_every_fit_once_and_stays_open(wandb, in_a_sweep):
    with wandb.init() as run:
        run.log({"mine": 1}, step=100)
        report(WandB("ignored"))
        report(WandB(), fit_id="b")
        report(WandB(), [9], earlier=[3, 6])
        assert (run.summary["loss"], run.summary["status"]) == (0.9, "finished")
        assert dict(run.config) == {"lr": 0.5, "width": 8}
        run.log({"mine": 2})
    assert curve("trial", "loss", "step") == [(3, 0.3), (6, 0.6), (3, 0.3), (6, 0.6), (9, 0.9)]
    assert [value for _, value in curve("trial", "mine", "_step")] == [1, 2]
    axes = {metric.name: metric.step_metric for metric in offline("metric")["trial"]}
    assert axes["loss"] == "step" and "mine" not in axes
    assert list(offline("run")) == ["trial"]


def test_a_trial_that_opened_no_run_gets_every_fit_once(in_a_sweep):
    report(WandB())
    report(WandB(), fit_id="b", values={"a*b": 1.0})
    report(WandB(), [9], earlier=[3, 6])
    assert curve("trial", "loss", "step") == [(3, 0.3), (6, 0.6), (3, 0.3), (6, 0.6), (9, 0.9)]
    assert [number for number, _ in curve("trial", "loss", "_step")] == [0, 1, 2, 3, 4]
    assert {run.sweep_id for run in offline("run")["trial"]} == {"sweep"}
    assert [each.exit_code for each in offline("exit")["trial"]] == [0, 0, 0]


def test_outside_a_sweep_each_fit_has_a_run_beside_the_users(wandb, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    with wandb.init() as run:
        report(WandB())
        report(WandB(), fit_id="b")
        assert wandb.run is run
        wandb.log({"loss": 7})
    assert curve("a", "loss", "_step") == curve("b", "loss", "_step") == [(3, 0.3), (6, 0.6)]
    assert curve("mine", "loss", "_step") == [(0, 7)]


NAMES = ["/a", "a/", "a//b", "a.b", "a", ".", "..", "../../../x", "*", "[a]?", "a\\b", "x" * 200, "語" * 200, " "]
ESCAPED = {"a\nb\0": r"a\nb\x00", "\ud800": r"\ud800", "\x1b" * 200: r"\x1b" * 200, "_step": "'_step"}


def test_wandb_takes_any_name_for_any_kind_of_value(wandb):
    names = {name: name for name in NAMES} | ESCAPED
    report(WandB(), values=dict.fromkeys(names, 2.0), fit_id="number")
    for shown in names.values():
        assert curve("number", shown, "_step") == [(3, 2.0), (6, 2.0)]
    for kind, item in {"image-file": np.eye(2), "html-file": "hi", "histogram": histogram_of(np.arange(3))}.items():
        report(WandB(), [3], media=dict.fromkeys(names, item), fit_id=kind)
        (row,), (folder,) = rows_of(kind), Path("wandb").glob(f"offline-run-*-{kind}/files")
        uploads = {file.path for record in offline("files")[kind] for file in record.files}
        for shown in names.values():
            assert row[shown, "_type"] == kind
            if kind != "histogram":
                assert (folder / row[shown, "path"]).is_file() and row[shown, "path"] in uploads


@pytest.mark.parametrize("sweep", ["", "sweep"])
def test_wandb_may_be_disabled(wandb, sweep, monkeypatch):
    if sweep:
        monkeypatch.setenv("WANDB_SWEEP_ID", sweep)
    report(WandB(mode="disabled"), media={"picture": np.eye(2)})
    assert not list(Path().iterdir())


@pytest.fixture
def server(wandb, monkeypatch):
    """Enough of W&B's server for a run and an agent. It keeps the rows, and takes none while `is_up` is clear."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path.endswith("file_stream"):
                server.is_up.wait()
                files = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body).get("files", {})
                server.rows += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
            project = {"id": "p", "name": "p", "entity": {"id": "me", "name": "me"}}
            data = {
                "viewer": {"id": "me", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
                "upsertBucket": {"bucket": {"id": "a", "name": "a", "project": project}, "inserted": True},
                "createRunFiles": {"runID": "a", "uploadHeaders": [], "files": []},
                "createAgent": {"agent": {"id": "agent"}},
            }
            if b"agentHeartbeat" in body:
                commands, server.commands = server.commands, []
                data["agentHeartbeat"] = {"agent": {"id": "agent"}, "commands": json.dumps(commands)}
            reply = json.dumps({"data": data}).encode()
            with suppress(ConnectionError):  # the client may have ended
                self.send_response(200)
                self.send_header("Content-Length", str(len(reply)))
                self.end_headers()
                self.wfile.write(reply)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.rows, server.commands, server.is_up = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
        yield server
        server.is_up.set()
        wandb.teardown()
        server.shutdown()


def test_wandb_in_shared_mode_gets_the_rows_with_their_steps(server):
    server.is_up.set()
    report(WandB("p", mode="shared"))
    assert [(row["step"], row["loss"]) for row in server.rows] == [(3, 0.3), (6, 0.6)]


@pytest.mark.slow
def test_a_sweeps_server_gets_the_metrics_of_a_fit_under_the_agent(server, wandb, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"WANDB_MODE": "online"})
    server.is_up.set()
    server.commands = [{"type": "run", "run_id": "a", "args": {"epochs": {"value": 2}}}]
    history = []

    def trial():
        with wandb.init():
            run = bare_fit(Net(), blobs(48), num_epochs=wandb.config["epochs"], batch_size=16, loggers=[WandB()])
            history.extend(run.history)

    wandb.agent("me/p/sweep", trial, count=1)
    sent = [(row["step"], row["train/loss"]) for row in server.rows if "train/loss" in row]
    assert len(sent) == 2 and sent == [(row["step"], row["train/loss"]) for row in history]


ENDS_AT_ONCE = """
import os, signal, sys, threading, time
from nnxfit._report import loggers, tracker, wandb

run = wandb.WandBRun(wandb.WandB("p", mode="online"), tracker.RunInfo(id="a", name="a", hparams={}, launch={}))
run.connect()
logger = tracker.Tracker("W&B", run, [{"step": 1, "epoch": 1, "loss": 1.0}])
logger.start(loggers.Status())
print(time.time(), flush=True)
if sys.argv[1] == "before":
    logger.finish(loggers.Status(status="interrupted", at_once=True))
    raise KeyboardInterrupt
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
logger.finish(loggers.Status(status="interrupted"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "during"])
def test_a_second_ctrl_c_ends_the_process_while_wandbs_server_hangs(server, when):
    started = python("-c", ENDS_AT_ONCE, when, returncode=-signal.SIGINT, timeout=60)
    assert time.time() - float(started) < 8


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    file = tmp_path_factory.mktemp("mlflow") / "empty.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(file.parent)
        pytest.importorskip("mlflow").MlflowClient(f"sqlite:///{file}").search_experiments()
    return file


@pytest.fixture
def mlflow(empty_store, monkeypatch):
    """Its current store is own.db. In shared.db, the experiment with the id 1 is somebody else's."""
    import mlflow

    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    for name in ("own.db", "shared.db"):
        shutil.copy(empty_store, name)
    assert mlflow.MlflowClient(store("shared.db")).create_experiment("somebody else's") == "1"
    mlflow.set_tracking_uri(store("own.db"))
    yield mlflow
    mlflow.set_tracking_uri(None)


def store(name):
    return f"sqlite:///{Path(name).absolute()}"


def place_in(mlflow, uri):
    """The name of the experiment that has our run, and the run's parent."""
    client = mlflow.MlflowClient(uri)
    names = {each.experiment_id: each.name for each in client.search_experiments()}
    (run,) = client.search_runs(list(names), "tags.`nnxfit.id` = 'a'")
    assert run.data.metrics["loss"] == 0.6
    return names[run.info.experiment_id], run.data.tags.get("mlflow.parentRunId")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["own.db", "shared.db"])
def test_mlflows_current_experiment_is_found_by_its_name(mlflow, name):
    assert mlflow.set_experiment("mine").experiment_id == "1"
    report(MLflow(tracking_uri=store(name)))
    assert place_in(mlflow, store(name)) == ("mine", None)


@pytest.mark.slow
def test_an_experiment_id_that_the_current_store_lacks_is_not_tried_in_another(mlflow):
    os.environ["MLFLOW_EXPERIMENT_ID"] = "1"
    report(MLflow(tracking_uri=store("shared.db")))
    assert place_in(mlflow, store("shared.db")) == ("Default", None)


@pytest.mark.slow
def test_an_active_run_is_the_parent_only_in_its_own_store(mlflow):
    with mlflow.start_run(experiment_id=mlflow.create_experiment("mine")) as parent:
        report(MLflow(tracking_uri=store("own.db").replace("own.db", "./own.db")))
        mlflow.set_tracking_uri(store("shared.db"))
        report(MLflow())
        mlflow.set_tracking_uri(store("own.db"))
    assert place_in(mlflow, store("own.db")) == ("mine", parent.info.run_id)
    assert place_in(mlflow, store("shared.db")) == ("Default", None)


@pytest.mark.slow
def test_mlflows_default_experiment_may_have_any_id(mlflow):
    client = mlflow.MlflowClient()
    client.rename_experiment("0", "somebody else's")
    client.create_experiment("Default")
    report(MLflow())
    assert place_in(mlflow, store("own.db")) == ("Default", None)


def test_after_a_second_ctrl_c_nothing_waits_for_mlflow(tmp_path, monkeypatch):
    mlflow, released, dropped = pytest.importorskip("mlflow"), threading.Event(), []
    monkeypatch.setattr(mlflow, "MlflowClient", lambda uri: released.wait() / 0)
    monkeypatch.setattr("atexit.unregister", dropped.append)
    info = RunInfo(id="a", name="a", hparams={}, launch={})
    tracker = Tracker("MLflow", MLflowRun(MLflow(tracking_uri=tmp_path), info), [])
    tracker.start(Status())
    started = time.monotonic()
    tracker.finish(Status(status="interrupted", at_once=True))
    assert time.monotonic() - started < 1 and dropped == [mlflow.tracking.fluent._safe_end_run]
    released.set()
    tracker._thread.join()
