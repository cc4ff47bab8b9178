"""The example of explicit sharding and the accelerator benchmark, run as a user runs them."""

import importlib.util
import re

import pytest
from helpers import ROOT, python

pytestmark = pytest.mark.slow


@pytest.mark.release
def test_a_gpt_with_tensor_and_data_parallelism_equals_one_device():
    output = python(ROOT / "examples/sharded_gpt.py", "--texts", 83, "--layers", 1)
    assert "(batch=2, model=2); batches are split over batch" in output and "lies as P(None, 'model')" in output
    differences = re.findall(r" by (\d\S+)", output)
    assert len(differences) == 2 and max(map(float, differences)) < 1e-5
    assert float(re.findall(r"test/loss (\S+)", output)[-1]) < 4.5  # chance is 5.5


@pytest.mark.release
def test_the_tiny_accelerator_benchmark_trains_one_model_in_every_way():
    output = python(ROOT / "benchmarks/accelerator.py", "--tiny", "--skip", "PyTorch, compiled")
    assert ("PyTorch, eager" if importlib.util.find_spec("torch") else "torch is not installed") in output
    for job in ("resnet", "gpt"):
        losses = [float(loss) for loss in re.findall(rf"\| {job} \| (?!PyTorch).* (\S+) \|\n", output)]
        assert losses == pytest.approx([losses[0]] * 4, rel=0.02)
