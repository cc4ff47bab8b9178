import os
import signal
import sys

import jax
import pytest

os.environ.setdefault("NO_GCE_CHECK", "true")  # or TFDS asks Google's metadata server where it runs
os.environ.setdefault("HF_DATASETS_OFFLINE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
sys.modules["gcsfs"] = None  # so that a gs:// path is refused before any client asks Google for credentials
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def pytest_addoption(parser):
    parser.addoption(
        "--lower-bounds",
        action="store_true",
        help="run only the tests marked lower_bounds, and the first quick test of each file that has none of those",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--lower-bounds"):
        return
    in_ci = [item for item in items if not item.get_closest_marker("release")]
    chosen = {item for item in in_ci if item.get_closest_marker("lower_bounds")}
    covered = {item.path for item in chosen}
    for item in in_ci:
        if item.path not in covered and not item.get_closest_marker("slow"):
            chosen.add(item)
            covered.add(item.path)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    if wandb := sys.modules.get("wandb"):  # it remembers the folder that it started in
        wandb.teardown()


@pytest.fixture(autouse=True, scope="session")
def compile_each_program_once(tmp_path_factory):
    """pytest's workers and their child processes share the cache. The Makefile names one that outlasts the session."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(shared / "compiled"))
    for option, value in {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}.items():
        jax.config.update(option, value)
        os.environ[option.upper()] = str(value)


@pytest.fixture(autouse=True, scope="session")
def hear_ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
