"""`list_runs` on 2,000 copies of a real run, against `du` on the same files, and the start of the command."""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from flax import nnx
from harness import timings

import nnxfit

RUNS, REPEATS = 2000, 5


def command(*arguments):
    return lambda: subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)


with tempfile.TemporaryDirectory() as folder:
    one, many = Path(folder, "one"), Path(folder, "many")
    data, hparams = (np.ones((64, 8), np.float32), np.arange(64) % 2), {f"option{i}": i for i in range(10)}
    model = nnxfit.models.MLP((8, 8, 8, 2), rngs=nnx.Rngs(0))
    run = nnxfit.fit(
        model,
        data,
        data,
        num_epochs=3,
        hparams=hparams,
        ckpt_dir=one / "checkpoints",
        log_dir=one / "logs",
        progress=False,
    )
    for i in range(RUNS):
        name = run.ckpt_dir.name.replace("default", f"run{i}")
        for source in (run.ckpt_dir, run.log_dir):
            record = shutil.copytree(source, many / source.parent.name / name) / "run.json"
            record.write_text(json.dumps(json.loads(record.read_text().replace(source.name, name))))
    assert len(nnxfit.list_runs(many / "checkpoints").rows) == RUNS
    print(f"{RUNS:,} runs, {sum(1 for _ in many.rglob('*')):,} files and folders")
    for name, work in {
        "list_runs": lambda: nnxfit.list_runs(many / "checkpoints"),
        "du": command("du", "-s", many),
        "nnxfit ls, one run": command(sys.executable, "-m", "nnxfit", "ls", one),
        "python alone": command(sys.executable, "-c", ""),
    }.items():
        print(f"{name}: {statistics.median(timings(work, REPEATS)):.2f} s")
