"""Each example in a docstring runs, with a tiny model standing in for the hub's."""

import doctest
import importlib
import pkgutil

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictSequential

import tiny
import torchrl_actprm
from torchrl_actprm.lm import LanguageModel

NEED_EXTRAS = ("cluster", "remote", "tau2.simulation")  # They have no example.
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(torchrl_actprm.__path__, "torchrl_actprm.")
    if not found.name.endswith(NEED_EXTRAS)
]
PUBLIC = {name: getattr(m, name) for m in MODULES for name in getattr(m, "__all__", ())}
NAMES = PUBLIC | {
    "torch": torch,
    "TensorDict": TensorDict,
    "TensorDictSequential": TensorDictSequential,
}
EXAMPLES = [
    example
    for module in MODULES
    for example in doctest.DocTestFinder().find(module, globs=NAMES)
    if example.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, monkeypatch):
    monkeypatch.setattr(LanguageModel, "from_pretrained", lambda *_, **__: tiny.language_model())
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_exported_class_has_an_example():
    classes = {name: value for name, value in PUBLIC.items() if isinstance(value, type)}
    del classes["LogSettings"]  # A base class, which only ``settings`` lists.
    assert [
        name
        for name, value in classes.items()
        if ">>>" not in value.__doc__ and not issubclass(value, BaseException)
    ] == []
