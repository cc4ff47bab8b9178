from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from flax import nnx
from helpers import ROOT, linear, numpy_scores, python

import nnxfit
from nnxfit.data import _tfds, load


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


def test_a_small_set_becomes_arrays_and_a_large_one_stays_a_source(tiny, monkeypatch):
    train, test = load("tiny_digits", data_dir=Path.cwd())
    np.testing.assert_array_equal(train["image"], tiny.IMAGES)
    assert set(test) == {"image", "label"} and test["label"].tolist() == tiny.LABELS.tolist()
    assert_scores_like_numpy(tfds.data_source("tiny_digits", split="test", data_dir=Path.cwd(), download=False), tiny)
    monkeypatch.setattr(_tfds, "MAX_CACHED_BYTES", 10)
    source = load("tiny_digits", "train", data_dir=Path.cwd(), download=False)
    assert not isinstance(source, dict)
    assert_scores_like_numpy(source, tiny)


def test_a_cache_made_by_tfds_load_is_read_too(tiny):
    pytest.importorskip("tensorflow")
    offline = {"download_config": tfds.download.DownloadConfig(try_download_gcs=False)}
    assert_scores_like_numpy(
        tfds.load("tiny_digits", split="test", data_dir=Path.cwd(), download_and_prepare_kwargs=offline), tiny
    )
    np.testing.assert_array_equal(load("tiny_digits", "train", data_dir=Path.cwd())["image"], tiny.IMAGES)


def test_a_set_that_is_not_there(tiny):
    with pytest.raises(FileNotFoundError, match="not prepared"):
        load("tiny_digits", data_dir=Path.cwd(), download=False)


def test_without_tensorflow():
    script = f"""
import os, sys
sys.path.append({str(ROOT / "tests/data")!r})
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True
import nnxfit, tiny_digits
print(nnxfit.data.load("tiny_digits", "train", data_dir=os.getcwd())["image"].shape, "tensorflow" in sys.modules)
"""
    assert "(20, 2, 3, 1) False" in python("-c", script)
