"""The public surface. A released signature may gain optional arguments, and never change otherwise."""

import doctest
import importlib
import inspect
import pkgutil
import re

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


def test_every_public_name_has_a_docstring_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    for name, value in public():
        assert value.__doc__ and re.search(rf"`{name.rpartition('.')[2]}\b", reference), name


@pytest.mark.parametrize(
    "name",
    [
        module.name
        for module in pkgutil.walk_packages(nnxfit.__path__, "nnxfit.")
        if ">>>" in inspect.getsource(importlib.import_module(module.name))
    ],
)
def test_docstring_examples(name):
    assert doctest.testmod(importlib.import_module(name)).failed == 0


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
