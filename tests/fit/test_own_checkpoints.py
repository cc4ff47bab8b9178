"""A run removes only what it wrote, and notices when its best model has gone."""

import json
import shutil
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from helpers import Net, assert_same, blobs, checkpoints, quiet_fit, weights

from nnxfit import Best, Callback, Checkpoint, list_runs, load_ckpt, load_run, save_ckpt
from nnxfit._store import writer

DATA = blobs(48)


def train(scores, *callbacks, keep=1, **changes):
    """Each epoch has three steps, and gets the next of `scores`."""
    score = Callback(lambda run: run.log(score=scores[run.epoch - 1]), every=1)
    options = {"resume": True, "best": Best("score", mode="max", keep=keep)} | changes
    return quiet_fit(
        Net(),
        DATA,
        None,
        optax.sgd(0.1),
        num_epochs=len(scores),
        batch_size=16,
        callbacks=[score, *callbacks],
        **options,
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.filterwarnings("error::UserWarning")
def test_checkpoints_that_others_put_in_a_run_are_neither_pruned_nor_resumed_from():
    other, theirs = train([9] * 6, Checkpoint(every=6), log_name="other"), {}

    def add(run):
        if run.epoch != 2:
            return
        for name in ("step-1", "best-1", "resume-1", "step-00000100", "best-00000100", "resume-00000100"):
            save_ckpt(Net(seed=5), run.ckpt_dir / name)
        shutil.copytree(run.best.path, run.ckpt_dir / "best-00000002")
        shutil.copytree(other.ckpt_dir / "step-00000018", run.ckpt_dir / "step-00000018")
        with ocp.StandardCheckpointer() as plain:
            plain.save(run.ckpt_dir / "step-00000200", {"w": np.ones(2)})
        names = set(checkpoints(run.ckpt_dir)) - {"best-00000003", "step-00000003"}
        theirs.update({name: contents(run.ckpt_dir / name) for name in names})

    train([1, 2, 3], Callback(add, every=1), Checkpoint(every=1))
    run = train([1, 2, 3, 4], Checkpoint(every=1))
    assert len(theirs) == 9 and theirs == {name: contents(run.ckpt_dir / name) for name in theirs}
    own = {"best-00000012", "step-00000012", "resume-00000009", "resume-00000012"}
    assert set(checkpoints(run.ckpt_dir)) - set(theirs) == own and run.best.value == 4
    for which in ("best", "last"):
        assert_same(load_ckpt(Net(), run.ckpt_dir, which=which), run.model)
    assert_same(load_ckpt(Net(), run.ckpt_dir, which=100), Net(seed=5))


def test_a_run_does_not_overwrite_a_checkpoint_that_has_the_name_it_needs():
    take = Callback(lambda run: save_ckpt(Net(seed=5), run.ckpt_dir / "step-00000003"), every=1)
    with pytest.raises(OSError, match=r"needs the name .*step-00000003"):
        train([1], take, Checkpoint(every=1))
    assert_same(load_ckpt(Net(), load_run("checkpoints").ckpt_dir / "step-00000003"), Net(seed=5))


@pytest.mark.parametrize("record", ["intact", "lost"])
def test_the_score_of_a_best_model_that_was_moved_away_stands(record):
    first = train([1, 5, 2])
    shutil.move(first.best.path, "deployed")
    assert (load_run("checkpoints").best.value, load_run("checkpoints").best.path) == (5, None)
    if record == "lost":
        (first.ckpt_dir / "run.json").unlink()
    with pytest.warns(UserWarning, match="best-00000006 has been moved or deleted. Its score stands"):
        second = train([1, 5, 2, 4])
    assert (second.best.value, second.best.step, second.best.path) == (5, 6, None)
    assert not list(second.ckpt_dir.glob("best-*")) and list_runs().rows[0]["best"] == 5
    with pytest.warns(UserWarning, match="has been moved or deleted"):
        third = train([1, 5, 2, 4, 6])
    assert third.best.value == 6
    assert_same(load_ckpt(Net(), third.best.path), third.model)


def test_the_second_best_is_not_passed_off_as_the_best():
    run = train([3, 5, 1], keep=2)
    second = weights(load_ckpt(Net(), run.ckpt_dir / "best-00000003"))
    shutil.rmtree(run.best.path)
    assert load_run("checkpoints").best.path is None
    with pytest.warns(UserWarning, match="from step 6, is no longer there"):
        assert_same(load_ckpt(Net()), second)


def test_a_best_model_that_is_moved_during_the_run_is_reported_at_the_end():
    move = Callback(lambda run: shutil.move(run.best.path, "deployed"), every=2)
    with pytest.warns(UserWarning) as said:
        run = train([5, 1, 2], move, restore_best=True)
    assert ["moved or deleted" in str(said[0].message), "last weights" in str(said[1].message)] == [True, True]
    assert (run.best.value, run.best.path) == (5, None) and Path("deployed").is_dir()


def test_a_folder_that_holds_only_a_claim_is_not_the_newest_run():
    first = train([1])
    Path("checkpoints/default_29990101-000000").mkdir()
    Path("checkpoints/default_29990101-000000/.created").touch()
    assert train([1, 2]).ckpt_dir == first.ckpt_dir


def test_a_best_model_that_is_put_back_while_the_run_goes_on_is_the_best_again():
    path = train([1, 5, 2]).best.path
    shutil.move(path, "away")
    put_back = Callback(lambda run: run.epoch == 5 and shutil.move("away", path), every=1)
    with pytest.warns(UserWarning, match="has been moved or deleted"):
        run = train([1, 5, 2, 3, 3, 4], put_back)
    assert run.best.path == path == load_run(run.ckpt_dir).best.path
    assert_same(load_ckpt(Net(), run.ckpt_dir), train([1, 5], log_name="again").model)


@pytest.mark.parametrize("failures", [1, 100])
def test_a_best_model_whose_write_failed_is_written_later(monkeypatch, failures):
    scores, write, left = [1, 5, 2, 3], writer.write, [failures]

    def full_disk(folder, *args, **kwargs):
        if folder.name == "best-00000006" and left[0]:
            left[0] -= 1
            raise OSError(28, "No space left on device")
        write(folder, *args, **kwargs)

    monkeypatch.setattr(writer, "write", full_disk)
    with pytest.raises(OSError, match="No space left"):
        train(scores, Callback(lambda run: run.best, every=1), Checkpoint(every=1))
    assert load_run("checkpoints").status == "failed"
    left[0] = 0
    run = train(scores)
    assert run.best.value == 5
    assert_same(load_ckpt(Net(), run.best.path), train([1, 5], log_name="again").model)


def test_a_run_owns_its_checkpoints_after_a_tool_has_rounded_the_numbers_of_its_record():
    record = train([1, 2]).ckpt_dir / "run.json"
    content = json.loads(record.read_text())
    record.write_text(json.dumps(content | {"created": int(float(content["created"]))}))
    run = train([1, 2, 3])
    assert run.ckpt_dir == record.parent and [name for name in checkpoints(run.ckpt_dir) if "best" in name] == [
        "best-00000009"
    ]
