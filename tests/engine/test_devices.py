import pytest
from helpers import ROOT, python


@pytest.mark.slow
@pytest.mark.parametrize("name", ["on_four_devices", "on_meshes", "debugging_on_meshes"])
def test_on_four_devices(name):
    """The number of devices is fixed when JAX starts, so those tests need a process of their own."""
    output = python(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / f"tests/engine/{name}.py",
        JAX_NUM_CPU_DEVICES="4",
    )
    assert " passed" in output and "skipped" not in output
