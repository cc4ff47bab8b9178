"""The examples that fine-tune a model from the hub, at a tiny size."""

import re

import pytest
from helpers import FASHION_MNIST, ROOT, python

pytestmark = pytest.mark.slow


def test_a_pretrained_and_a_new_resnet_learn_an_image_folder():
    flags = ["--data", FASHION_MNIST, "--subset", 200, "--size", 32, "--epochs", 4]
    output = python(ROOT / "examples/finetune_resnet.py", *flags)
    accuracy = {start: float(value) for start, value in re.findall(r"(\w+): accuracy (\S+)", output)}
    assert accuracy["pretrained"] > 0.25 and accuracy["scratch"] > 0.25  # chance is 0.1


def test_minilm_beats_the_most_common_subject():
    output = python(ROOT / "examples/finetune_minilm.py", "--subset", 40, "--length", 16, "--epochs", 2)
    accuracy, baseline = map(float, re.search(r"accuracy (\S+); always the most common subject (\S+)", output).groups())
    assert accuracy > baseline + 0.15 and "attention_mask with 0" in output
