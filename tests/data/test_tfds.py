from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from flax import nnx
from helpers import ROOT, linear, numpy_scores, python

import nnxfit
from nnxfit.data import _datasets, load

OFFLINE = {"download_config": tfds.download.DownloadConfig(try_download_gcs=False)}


@pytest.fixture
def tiny(monkeypatch):
    # TFDS otherwise looks for a set's description in its public bucket.
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.syspath_prepend(ROOT / "tests/data")
    import tiny_digits

    return tiny_digits


def assert_scores_like_numpy(data, tiny):
    model = nnx.Sequential(lambda x: x.reshape(len(x), -1) / 255, linear())
    assert nnxfit.evaluate(model, data, batch_size=8) == pytest.approx(numpy_scores(model(tiny.IMAGES), tiny.LABELS))


def through_tfds_load():
    return tfds.load("tiny_digits", split="test", data_dir=Path.cwd(), download_and_prepare_kwargs=OFFLINE)


def through_tfds_data_source():
    options = {"builder_kwargs": {"file_format": "array_record"}, "download_and_prepare_kwargs": OFFLINE}
    return tfds.data_source("tiny_digits", split="test", data_dir=Path.cwd(), **options)


def test_a_small_set_becomes_arrays_and_a_large_one_stays_a_source(tiny, monkeypatch):
    train, test = load("tiny_digits", data_dir=Path.cwd())
    np.testing.assert_array_equal(train["image"], tiny.IMAGES)
    assert set(test) == {"image", "label"} and test["label"].tolist() == tiny.LABELS.tolist()
    monkeypatch.setattr(_datasets, "MAX_CACHED_BYTES", 10)
    source = load("tiny_digits", "train", data_dir=Path.cwd(), download=False)
    assert not isinstance(source, dict)
    assert_scores_like_numpy(source, tiny)


@pytest.mark.lower_bounds
def test_a_cache_made_by_tfds_load_is_read_too(tiny):
    pytest.importorskip("tensorflow")
    through_tfds_load()
    np.testing.assert_array_equal(load("tiny_digits", "train", data_dir=Path.cwd())["image"], tiny.IMAGES)
    assert not Path("nnxfit").exists()


@pytest.mark.parametrize("name", ["tiny_digits", "tiny_digits:1.0.0"])
def test_a_cache_made_by_tfds_data_source_is_read_too(tiny, name):
    through_tfds_data_source()
    np.testing.assert_array_equal(load(name, "train", data_dir=Path.cwd())["image"], tiny.IMAGES)
    assert not Path("nnxfit").exists()


@pytest.mark.lower_bounds
@pytest.mark.parametrize("read", [through_tfds_load, through_tfds_data_source])
def test_tfds_can_still_use_the_folder_afterwards(tiny, read):
    if read is through_tfds_load:
        pytest.importorskip("tensorflow")
    load("tiny_digits", data_dir=Path.cwd())
    assert_scores_like_numpy(read(), tiny)


def test_a_prepared_set_is_read_without_its_builder(tiny):
    load("tiny_digits", data_dir=Path.cwd())
    Path("nnxfit/tiny_digits").rename("nnxfit/other_digits")
    for path in Path("nnxfit/other_digits/1.0.0").iterdir():
        if path.suffix == ".json":
            path.write_text(path.read_text().replace("tiny_digits", "other_digits"))
        path.rename(path.with_name(path.name.replace("tiny_digits", "other_digits")))
    np.testing.assert_array_equal(load("other_digits", "test", data_dir=Path.cwd())["image"], tiny.IMAGES)


def test_a_set_that_is_not_there(tiny):
    with pytest.raises(FileNotFoundError, match="not prepared"):
        load("tiny_digits", data_dir=Path.cwd(), download=False)


@pytest.mark.slow
def test_without_tensorflow_in_the_folder_that_the_environment_names():
    script = f"""
import sys
sys.path.append({str(ROOT / "tests/data")!r})
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True
import nnxfit, tiny_digits
print(nnxfit.data.load("tiny_digits", "train")["image"].shape, "tensorflow" in sys.modules)
"""
    assert "(20, 2, 3, 1) False" in python("-c", script, TFDS_DATA_DIR=str(Path("sets").resolve()))
    assert Path("sets/nnxfit/tiny_digits/1.0.0").is_dir() and not Path("sets/tiny_digits").exists()
