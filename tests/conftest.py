import os

import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")  # or TFDS asks Google's metadata server where it runs
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
