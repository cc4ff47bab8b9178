"""The public surface. A released signature may gain optional arguments, and never change otherwise."""

import dataclasses
import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ROOT, python

import nnxfit


def public(module=nnxfit):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public(value) if inspect.ismodule(value) else [(f"{module.__name__}.{name}", value)]


def signature(function):
    def bare(parameter):
        default = parameter.default
        return parameter.replace(
            annotation=parameter.empty,
            default=getattr(default, "__name__", default) if default is not parameter.empty else default,
        )

    return str(inspect.Signature([bare(p) for p in inspect.signature(function).parameters.values()]))


def surface():
    for name, value in public():
        yield name + signature(value.__init__ if inspect.isclass(value) and issubclass(value, nnx.Module) else value)
        for member, attribute in sorted(vars(value).items()) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}{signature(attribute) if inspect.isfunction(attribute) else ''}"


def test_signatures_are_as_released():
    assert list(surface()) == (ROOT / "tests/api.txt").read_text().splitlines()


def documented():
    """Every public function, class and method, by its full name."""
    for name, value in public():
        yield name, value
        for member, attribute in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_") and inspect.isfunction(attribute):
                yield f"{name}.{member}", attribute


DOCUMENTED = dict(documented())
REFERENCE = (ROOT / "docs/api.md").read_text()
EXAMPLE_SCOPE = {"np": np, "jnp": jnp, "jax": jax, "optax": optax, "nnx": nnx}
# An example is slow if it trains, downloads a model or imports TFDS.
SLOW_EXAMPLE = re.compile(r"\b(fit|find_lr|sweep|audit|train_shadows|pretrained)\(|tensorflow_datasets")


def parameters(value):
    is_module = inspect.isclass(value) and issubclass(value, nnx.Module)
    found = inspect.signature(value.__init__ if is_module else value).parameters
    return {name: parameter for name, parameter in found.items() if name != "self"}


def section(value, title):
    found = re.search(rf"^{title}:\n((?:    .+\n?)+)", inspect.cleandoc(value.__doc__), re.MULTILINE)
    return found[1] if found else ""


def example_of(name):
    text = DOCUMENTED[name].__doc__ or ""
    return doctest.DocTestParser().get_doctest(text, EXAMPLE_SCOPE, name, None, None)


def case(name):
    is_slow = any(SLOW_EXAMPLE.search(line.source) for line in example_of(name).examples)
    return pytest.param(name, marks=[pytest.mark.slow] if is_slow else [])


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_has_the_arguments_the_result_and_an_example(name):
    value = DOCUMENTED[name]
    assert value.__doc__
    title = "Attributes" if dataclasses.is_dataclass(value) or hasattr(value, "_fields") else "Args"
    assert re.findall(r"^    \**(\w+): \S", section(value, title), re.MULTILINE) == list(parameters(value))
    if inspect.isfunction(value):
        assert bool(section(value, "Returns")) == (inspect.signature(value).return_annotation is not None)
    assert any(line.want for line in example_of(name).examples), "no example shows a result"


@pytest.mark.parametrize("name", [case(name) for name in DOCUMENTED])
def test_docstring_example_gives_the_result_that_it_shows(name, monkeypatch):
    if name == "nnxfit.data.load":  # TFDS otherwise looks for a set's description in its public bucket
        monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    example, report = example_of(name), []
    assert not any(line.options.get(doctest.SKIP) for line in example.examples)
    result = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(example, out=report.append)
    assert result.attempted > 0 and result.failed == 0, "".join(report)


def test_reference_states_the_names_that_examples_get():
    (sentence,) = re.findall(r"The examples assume[^.]+\.", REFERENCE)
    assert re.findall(r"`(\w+)`", sentence) == list(EXAMPLE_SCOPE)


def test_the_reference_has_every_public_module():
    modules = {name.rpartition(".")[0] for name, _ in public()}
    assert set(re.findall(r"automodule:: (\S+)", REFERENCE)) == modules


def test_importing_has_no_side_effect_and_fit_imports_no_other_framework():
    script = """
import sys, jax, flax.nnx
options = dict(jax.config.values)
import nnxfit
jax.config.update("jax_num_cpu_devices", 1)  # raises if a device has been touched
assert dict(jax.config.values) == options | {"jax_num_cpu_devices": 1}
assert not {"tensorflow", "torch", "orbax.checkpoint", "tensorboardX", "matplotlib"} & set(sys.modules)
from helpers import *
quiet_fit(Net(), blobs(), num_epochs=1)
assert not {"tensorflow", "torch"} & set(sys.modules)
"""
    assert python("-c", script) == ""


if __name__ == "__main__":
    print(*surface(), sep="\n")
