import argparse
import dataclasses
import enum
import io
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import Net, blobs, in_batches, python, quiet_fit, scalars
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import nnxfit
from nnxfit import Callback, fit
from nnxfit._base.period import Progress
from nnxfit._report.console import Console
from nnxfit._report.loggers import Status

DATA = blobs(48)


def test_tensorboard_and_the_jsonl_hold_the_history():
    run = quiet_fit(Net(), DATA, DATA, optax.adam(0.05), num_epochs=3, batch_size=16)
    logged, table = (scalars(run.log_dir), pd.read_json(run.log_dir / "metrics.jsonl", lines=True, precise_float=True))
    pd.testing.assert_frame_equal(table, pd.DataFrame(run.history))
    for tag in ("train/loss", "train/learning_rate", "test/loss", "test/accuracy"):
        np.testing.assert_allclose(logged[tag], table[["step", tag]], rtol=1e-6)
    np.testing.assert_allclose([v for _, v in logged["metric/accuracy"]], table["test/accuracy"].cummax(), rtol=1e-6)
    assert all(value > 0 for _, value in logged["train/examples_per_second"])
    assert not [path for path in run.log_dir.iterdir() if path.is_dir()]


@dataclasses.dataclass
class Config:
    depth: int = 2
    more: tuple = (1, None)


def test_hparams_of_every_kind_survive():
    hparams = {
        "nested": {"config": Config(), "flags": argparse.Namespace(on=np.True_)},
        "none": None,
        "path": Path("a/b"),
        "float32": np.float32(0.1),
        "jax": jnp.asarray(3),
        "array": np.arange(2),
        "fn": optax.adam,
        "nan": np.nan,
        "mode": enum.Enum("Mode", "FAST").FAST,
        "huge": 2**70,
        "a.b": 1,
        "a": {"b": 2},
        7: "<b>é</b>",
    }
    run = quiet_fit(Net(), DATA, num_epochs=1, hparams=hparams)
    (content,) = EventAccumulator(str(run.log_dir)).Reload().PluginTagToContent("hparams").values()
    shown = {
        k: getattr(v, v.WhichOneof("kind"))
        for k, v in metadata.parse_session_start_info_plugin_data(content).hparams.items()
    }
    assert shown == {
        "nested.config.depth": 2,
        "nested.config.more": "[1, null]",
        "nested.flags.on": True,
        "none": "None",
        "path": "a/b",
        "float32": 0.1,
        "jax": 3,
        "array": "[0, 1]",
        "fn": "adam",
        "nan": "nan",
        "mode": "FAST",
        "huge": str(2**70),
        "a.b": 1,
        "a.b'": 2,
        "7": "<b>é</b>",
    }
    saved = json.loads((run.log_dir / "hparams.json").read_text())
    assert (
        saved["nested"] == {"config": {"depth": 2, "more": [1, None]}, "flags": {"on": True}} and saved["none"] is None
    )


def test_a_callback_logs_scalars_and_images():
    images = np.linspace(0, 1, 24).reshape(4, 2, 3, 1)
    run = quiet_fit(
        Net(), DATA, num_epochs=2, callbacks=[Callback(lambda run: run.log({"a b": np.inf}, grid=images), every=2)]
    )
    (event,) = EventAccumulator(str(run.log_dir)).Reload().Images("grid")
    picture = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
    assert event.step == 2 and picture.shape == (4, 6, 3)
    np.testing.assert_array_equal(picture[2:, :3, 0], np.round(255 * images[2, ..., 0]))
    assert scalars(run.log_dir)["a b"] == [(2, np.inf)]
    assert '"a b": 1e999' in (run.log_dir / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_a_log_file_gets_whole_lines_and_no_control_characters(capsys):
    run = fit(Net(), DATA, DATA, num_epochs=2, eval_step=lambda model, batch: {"accuracy": 0.5, "\x1b[2J\r$\\x$": 1.0})
    output = capsys.readouterr().out
    assert all(line.isprintable() for line in output.split("\n")) and r"\x1b[2J\r" in output
    assert "Net, 83 parameters" in output and output.count("  test/accuracy 0.5000") == 3
    assert f"{run.ckpt_dir.name}/best-00000001" in output and "epoch 2/2  step 2" in output
    assert all(axes.get_title().isprintable() for axes in run.plot("curves.png").axes)


def test_a_terminal_gets_a_bar_with_the_pace(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", Terminal())
    fit(Net(), in_batches(DATA), None, optax.sgd(0.25), until=nnxfit.Period(seconds=1.5), log_dir=None)
    bars = [part for part in sys.stdout.getvalue().split("\r") if "%|" in part]
    assert any("epoch" in bar and "loss" in bar and "lr 2.50e-01" in bar and "ex/s" in bar for bar in bars)


def test_the_summary_points_to_a_loader_that_takes_most_of_the_time(capsys):
    console = Console({}, None, [])
    console.start(Status())
    for waited, blamed in ((1.0, False), (30.0, True)):
        console.finish(Status(timing={"waiting for data": waited, "stepping": 10.0}))
        assert ("The loader is the bottleneck" in capsys.readouterr().out) == blamed


def test_the_pace_leaves_out_compilation():
    console = Console({}, None, [])
    console.start(Status())
    status = Status(done=Progress(samples=1000), timing={"compiling": 60.0, "stepping": 2.0})
    assert console._pace(status, {}) == "500 ex/s"


def test_the_plot_draws_the_history_and_marks_the_best():
    run = quiet_fit(Net(), DATA, DATA, num_epochs=3)
    panels = {axes.get_title(): axes for axes in nnxfit.load_run(run.log_dir).plot("curves.png").axes}
    train, test, best = panels["loss"].lines
    assert [list(line.get_ydata()) for line in (train, test)] == [
        [row[f"{s}/loss"] for row in run.history] for s in ("train", "test")
    ]
    assert best.get_xdata()[0] == run.best.step and Image.open("curves.png").size[0] > 500


def test_the_parameter_table():
    model = Net(width=500)
    line = next(line for line in nnxfit.parameter_table(model).splitlines() if line.startswith("hidden/kernel"))
    kernel = np.asarray(model.hidden.kernel[...])
    assert "(6, 500)" in line and "3,000" in line
    assert list(map(float, line.split()[-2:])) == pytest.approx([kernel.mean(), kernel.std()], rel=1e-2)


def test_histograms_text_and_vector_metrics_reach_tensorboard():
    def eval_step(model, batch):
        arrays = {"few": jnp.arange(3.0), "many": jnp.arange(200.0), "matrix": jnp.eye(3)}
        return {"loss": 1.0} | {name: nnxfit.metrics.summed(lambda total: total, x) for name, x in arrays.items()}

    values = np.r_[np.random.default_rng(0).standard_normal(500), np.nan]
    log = Callback(lambda run: run.log(spread=values, flat=[2.0, 2.0], story="# a\n<b>"), every=1)
    run = quiet_fit(Net(), DATA, DATA, num_epochs=1, eval_step=eval_step, callbacks=[log])
    events = EventAccumulator(str(run.log_dir)).Reload()
    spread, flat, many = (events.Histograms(tag)[0].histogram_value for tag in ("spread", "flat", "test/many"))
    counts, edges = np.histogram(values[:-1], 30)
    np.testing.assert_allclose([spread.bucket, spread.bucket_limit], [counts, edges[1:]])
    assert (flat.num, flat.min, many.num) == (2, 2, 200) and events.Images("test/matrix")[0].width == 3
    assert events.Tensors("story")[0].tensor_proto.string_val == [b"    # a\n    <b>"]
    assert [scalars(run.log_dir)[f"test/few/{i}"] for i in range(3)] == [[(1, x)] for x in run.history[0]["test/few"]]
    assert "spread" not in run.history[0]


@pytest.mark.slow
def test_a_notebook_shows_a_plot_once():
    pytest.importorskip("IPython")
    folder = quiet_fit(Net(), DATA, num_epochs=2).log_dir
    script = f"""
import nnxfit
from IPython.core.interactiveshell import InteractiveShell
shell, shown = InteractiveShell.instance(), []
shell.enable_gui = lambda gui: None
shell.run_line_magic("matplotlib", "inline")
shell.display_formatter.active_types = shell.display_formatter.format_types
shell.display_pub.publish = lambda data, *_, **__: shown.append("image/png" in data)
shell.displayhook.write_format_data = shell.display_pub.publish
shell.user_ns["runs"] = nnxfit.list_runs({str(folder)!r})
for cell in ("runs.plot()", "figure = runs.plot()", "runs.plot('a.png')"):
    shell.run_cell(cell).raise_error()
    assert shown == [True], (cell, shown)
    shown.clear()
"""
    python("-c", script, IPYTHONDIR="ipython")


def test_resuming_a_run_that_has_ended_says_so(capsys):
    def banner(epochs):
        fit(Net(), DATA, None, optax.sgd(0.1), num_epochs=epochs, batch_size=16, resume=True)
        return capsys.readouterr().out

    assert "resuming" not in banner(1)
    assert "resuming    at step 3 (epoch 1), where the run had ended. For a new run," in banner(1)
    assert "resuming    at step 3 (epoch 1)\n" in banner(2)
