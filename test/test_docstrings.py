"""Each example in a docstring runs as it is printed, and each public argument is described."""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest

import tiny
import torchrl_actprm
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.settings.base import Settings, parts_of

IMPORT_EXTRAS = ("cluster", "remote", "tau2.simulation")  # These modules have no example.
EXTRA_OF_EXAMPLE = {"torchrl_actprm.worlds.mcp.MCPWorld": "mcp"}
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(torchrl_actprm.__path__, "torchrl_actprm.")
    if not found.name.endswith(IMPORT_EXTRAS)
]
PUBLIC = {
    name: value
    for module in MODULES
    for name in getattr(module, "__all__", ())
    if not (isinstance(value := getattr(module, name), type) and issubclass(value, BaseException))
}
EXAMPLES = [
    example
    for module in MODULES
    for example in doctest.DocTestFinder().find(module, globs={})
    if example.examples
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example(example, monkeypatch):
    """A tiny model stands in for the hub's. The example must import all that it uses."""
    if example.name in EXTRA_OF_EXAMPLE:
        pytest.importorskip(EXTRA_OF_EXAMPLE[example.name])
    monkeypatch.setattr(LanguageModel, "from_pretrained", lambda *_, **__: tiny.language_model())
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_exported_class_has_an_example():
    classes = {name: value for name, value in PUBLIC.items() if isinstance(value, type)}
    assert [name for name, value in classes.items() if ">>>" not in value.__doc__] == []


def options_without_help(settings):
    """The reference makes a table of a settings class's options from their help."""
    for name, field in settings.model_fields.items():
        if field.description is None and name != "value" and not parts_of(field):
            yield name
        for part in parts_of(field):
            yield from options_without_help(part)


def undescribed_arguments(value):
    function, text = value, value.__doc__
    if isinstance(value, type):
        if issubclass(value, Settings):
            return list(options_without_help(value))
        owner = next(each for each in value.__mro__ if "__init__" in vars(each))
        function, text = owner.__init__, f"{text}\n{owner.__doc__}"
        if not getattr(function, "__module__", "").startswith("torchrl_actprm"):
            return []
    if other := re.search(r"The arguments are those of :class:`(\w+)`", text):
        text = PUBLIC[other[1]].__doc__
    described = {"self", *re.findall(r"^\s+\**(\w+): \S", text, re.MULTILINE)}
    return [name for name in inspect.signature(function).parameters if name not in described]


def test_every_exported_class_and_function_describes_its_arguments():
    missing = {name: undescribed_arguments(value) for name, value in PUBLIC.items()}
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}
