"""What is written reads back, and nothing else is deleted."""

import itertools
import json
import math
import os
import shutil
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Net, assert_same

from nnxfit import load_ckpt, save_ckpt
from nnxfit._base import files
from nnxfit._store import format, runs, storage, writer
from nnxfit._store.find import find
from nnxfit._store.runs import MANIFEST, is_checkpoint
from nnxfit._store.shards import shards_of

ABOUT = {"kind": "model", "step": 1}
MINE = ["vocab.json", "notes/a.txt", "d/mine", "w/mine"]


def write_arrays(folder, arrays, *rest):
    writer.write(folder, {path: shards_of(array) for path, array in arrays.items()}, *rest)


def write(folder, value=1.0, history=None, **about):
    write_arrays(folder, {("w",): np.full(3, value)}, ABOUT | about, history)


def read(folder):
    return format.SavedCheckpoint(folder).read({("w",): None})["w",][0]


def add(folder, names=MINE):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def others_in(folder):
    return files_in(folder) - {MANIFEST, *format.SavedCheckpoint(folder).about["files"]}


def test_saving_again_keeps_the_users_files_and_a_checkpoint_inside(tmp_path):
    save_ckpt(Net(), "one")
    add(tmp_path / "one")
    save_ckpt(Net(seed=2), "one/tuned")
    before = others_in(tmp_path / "one")
    Path("link").symlink_to("one")
    save_ckpt(Net(seed=1), "link")
    assert others_in(tmp_path / "one") == before and Path("link").is_symlink()
    assert_same(load_ckpt(Net(), "one"), Net(seed=1))
    assert_same(load_ckpt(Net(), "one/tuned"), Net(seed=2))


def test_a_users_file_whose_name_is_needed_is_renamed(tmp_path):
    write(folder := tmp_path / "one")
    add(folder, ["metrics.jsonl"])
    with pytest.warns(UserWarning, match="is now"):
        write(folder, history=[{"step": 1}])
    assert (folder / "metrics.jsonl.kept").read_text() == "metrics.jsonl"
    assert format.SavedCheckpoint(folder).history() == [{"step": 1}]


@pytest.mark.parametrize("damaged", [False, True])
def test_pruning_leaves_only_the_users_files_and_they_are_no_checkpoint(tmp_path, damaged):
    for step in (1, 2, 3):
        write(tmp_path / f"resume-{step}", history=[])
    add(tmp_path / "resume-2")
    for step in (2, 3):
        if damaged:
            (tmp_path / f"resume-{step}" / MANIFEST).write_text("{")
        writer.remove(tmp_path / f"resume-{step}")
    assert sorted(os.listdir()) == ["resume-1", "resume-2"] and files_in(tmp_path / "resume-2") == set(MINE)
    assert runs.checkpoints(tmp_path, "resume") == [find(tmp_path, "last")] == [tmp_path / "resume-1"]
    write(tmp_path / "resume-2", 5.0)
    assert read(tmp_path / "resume-2") == 5 and others_in(tmp_path / "resume-2") == set(MINE)


def test_tidying_leaves_files_that_only_look_like_ours(tmp_path):
    mine = [".download.partial", ".old.partial/a", ".notes.replaced/a", ".notes.removed/a", "notes/b"]
    add(tmp_path, [*mine, f".{'0' * 32}.partial/checkpoint/a", f".{'1' * 32}.partial"])
    writer.tidy(tmp_path)
    assert files_in(tmp_path) == set(mine)


@pytest.mark.parametrize("replacing", [True, False])
def test_a_kill_between_any_two_changes_to_the_disk_loses_nothing(tmp_path, replacing):
    (run := tmp_path / "run").mkdir()
    write(run / "best-1")
    add(run / "best-1")
    moments = itertools.count()

    def copy_as_a_kill_would_leave_it(frame, event, function):
        if event == "c_call" and function in (os.rename, os.unlink, os.rmdir):
            shutil.copytree(run, tmp_path / f"killed-{next(moments)}")

    sys.setprofile(copy_as_a_kill_would_leave_it)
    try:
        write(run / "best-1", 2.0) if replacing else writer.remove(run / "best-1")
    finally:
        sys.setprofile(None)
    seen = set()
    for copy in tmp_path.glob("killed-*"):
        writer.tidy(copy)
        folder = copy / "best-1"
        seen.add(value := read(folder) if is_checkpoint(folder) else None)
        assert os.listdir(copy) == ["best-1"] and (others_in if value else files_in)(folder) == set(MINE)
    assert seen == {1.0, 2.0 if replacing else None}


@pytest.mark.parametrize("parent", ["plain", "[a]", "] * ? % # : é 模型 %2F"])
def test_any_characters_in_the_path_and_the_keys_read_back(tmp_path, parent):
    keys = [
        "[0]",
        "*",
        "?",
        "%",
        "%2F",
        "#",
        "a:b",
        " ",
        "é模型",
        "a/b",
        "a.b",
        "..",
        "\\",
        "0",
        "value",
        "A",
        "a",
        "a::b",
        "\n",
        "x" * 300,
    ]
    arrays = {(key, key): np.array([i, np.inf, -np.inf], jnp.bfloat16) for i, key in enumerate(keys)}
    (tmp_path / parent).mkdir()
    write_arrays(folder := tmp_path / parent / parent, arrays, ABOUT)
    loaded = format.SavedCheckpoint(folder).read(dict.fromkeys(arrays))
    assert {path: a.tobytes() for path, a in loaded.items()} == {path: a.tobytes() for path, a in arrays.items()}
    writer.remove(folder)
    assert not os.listdir(parent)


def test_infinities_read_back_and_rows_stay_strict_json(tmp_path):
    rows = [{"a": math.inf, 'NaN "Infinity\\': -math.inf, "c": [[math.nan, math.inf], 0.1], "d": math.nan}]
    write(tmp_path / "one", history=rows, value_=rows)
    checkpoint = format.SavedCheckpoint(tmp_path / "one")
    assert repr(checkpoint.history()) == repr(checkpoint.about["value_"]) == repr(rows)
    assert json.loads(Path("one/metrics.jsonl").read_text(), parse_constant=pytest.fail)["c"][0] == [None, math.inf]


def test_what_a_reader_would_refuse_is_not_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_HISTORY_BYTES", 100)
    write(folder := tmp_path / "one")
    for too_much in ({"state": "x" * files.MAX_JSON_BYTES}, {"history": [{"step": 1}] * 100}):
        with pytest.raises(ValueError, match=r"Cannot write.*past the limit"):
            write(folder, 2.0, **too_much)
    with pytest.raises(ValueError, match="incomplete"):
        write(folder, 2.0, step=None)
    with pytest.raises(ValueError, match="backslash"):
        write(tmp_path / "a\\b")
    assert read(folder) == 1 and os.listdir() == ["one"]


@pytest.mark.lower_bounds
def test_every_dtype_and_shape_reads_back(tmp_path):
    dtypes = [bool, jnp.int4, np.int8, jnp.float8_e4m3fn, jnp.bfloat16, np.uint32, np.float32, np.complex64]
    shapes = [(), (0, 3), (5,), (100, 50)]
    arrays = {
        (f"{i}{shape}",): np.random.default_rng(i).integers(-7, 7, shape[::-1]).T.astype(dtype)
        for (i, dtype), shape in itertools.product(enumerate(dtypes), shapes)
    }
    arrays |= {(name,): np.zeros(2000, np.float32) for name in ("_METADATA", "commit_success", "")}
    write_arrays(tmp_path / "one", arrays, ABOUT)
    loaded = format.SavedCheckpoint(tmp_path / "one").read(dict.fromkeys(arrays))
    for path, array in arrays.items():
        np.testing.assert_array_equal(loaded[path], array, strict=True)


@pytest.mark.parametrize("lost", ["_METADATA", "w/.zarray", "w/0"])
def test_a_save_that_orbax_left_incomplete_does_not_count(tmp_path, monkeypatch, lost):
    write(folder := tmp_path / "one")
    whole = storage.write_arrays
    monkeypatch.setattr(storage, "write_arrays", lambda draft, arrays: whole(draft, arrays) or (draft / lost).unlink())
    with pytest.raises((ValueError, OSError)):
        write(folder, 2.0)
    assert read(folder) == 1 and os.listdir() == ["one"]


def test_no_flipped_bit_changes_what_a_manifest_says(tmp_path):
    write(folder := tmp_path / "one", loop={"cursor": [2, 3]})
    content, expected = (folder / MANIFEST).read_bytes(), format.SavedCheckpoint(folder).about
    for index, bit in itertools.product(range(len(content)), (1, 2, 32)):
        (folder / MANIFEST).write_bytes(content[:index] + bytes([content[index] ^ bit]) + content[index + 1 :])
        try:
            about = format.SavedCheckpoint(folder).about
        except files.DamagedError:
            continue
        assert {key: about[key] for key in expected} == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_writing_and_reading_hold_no_second_copy(tmp_path):
    def added_at_peak(work):
        def peak():
            return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = peak()
        work()
        return (peak() - before) / sum(array.nbytes for array in arrays.values())

    write(folder := tmp_path / "one")
    read(folder)
    arrays = {(str(i),): np.random.default_rng(i).random(2**22, np.float32) for i in range(24)}
    assert added_at_peak(lambda: write_arrays(folder, arrays, ABOUT)) < 0.3
    assert added_at_peak(lambda: format.SavedCheckpoint(folder).read(dict.fromkeys(arrays))) < 1.3
    writer.remove(folder)
