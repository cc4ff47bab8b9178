from helpers import ROOT, python


def test_on_four_devices():
    """The number of devices is fixed when JAX starts, so those tests need a process of their own."""
    output = python(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / "tests/engine/on_four_devices.py",
        JAX_NUM_CPU_DEVICES="4",
    )
    assert " passed" in output and "skipped" not in output
