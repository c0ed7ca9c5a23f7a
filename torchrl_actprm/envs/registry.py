"""Live envs by name: ``WORLD[:ARGUMENT][,OPTION=VALUE...]``."""

import importlib
import inspect
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._imports import import_callable
from torchrl_actprm.envs.program import ProgramEnv
from torchrl_actprm.envs.world import WorldEnv

# By name: the module under ``worlds``, its class, and how to write the name.
_WORLDS = {
    "babyai": ("babyai", "BabyAIWorld", "babyai:LEVEL"),
    "textworld": ("textworld", "TextWorld", "textworld:CHALLENGE or textworld:FOLDER"),
    "alfworld": ("alfworld", "ALFWorld", "alfworld:FOLDER"),
    "crafter": ("crafter", "CrafterWorld", "crafter[:GOAL]"),
    "lookup": ("lookup", "LookupWorld", "lookup[,depth=N]"),
    "memory": ("memory", "MemoryWorld", "memory[,corridors=N]"),
    "tau2": ("tau2", "Tau2World", "tau2:DOMAIN"),
    "gymnasium": ("standard.gymnasium", "GymnasiumWorld", "gymnasium:ID"),
    "textarena": ("standard.textarena", "TextArenaWorld", "textarena:ID"),
    "reasoning-gym": ("standard.reasoning_gym", "ReasoningGymWorld", "reasoning-gym:NAME"),
    "openenv": ("standard.openenv", "OpenEnvWorld", "openenv:URL"),
}
_FORMS = (
    ", ".join(form for *_, form in _WORLDS.values()) + ", program:PATH or package.module:factory"
)
_ENV_OPTIONS = set(inspect.signature(WorldEnv.__init__).parameters) - {"self", "make_world"}
_PROGRAM_OPTIONS = _ENV_OPTIONS | {"tasks", "model", "upstream"}


def _value(text: str) -> Any:
    """JSON where it is that, and otherwise text."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except json.JSONDecodeError:
        return text


def parse_name(name: str) -> tuple[str, str, dict[str, Any]]:
    """The world, its argument and the options."""
    head, *pairs = re.split(r",(?=\w+=)", name)
    world, _, argument = head.partition(":")
    options = (pair.split("=", 1) for pair in pairs)
    return world, argument, {key: _value(text) for key, text in options}


def _parse(name: str, options: dict[str, Any]) -> tuple[str, str, dict[str, Any]]:
    """The world, its argument, and the options of both the name and the caller."""
    world, argument, named = parse_name(name)
    if twice := named.keys() & options.keys():
        raise ActPRMError(
            f"leave {min(twice)} out of the env's name: it is set by a flag or keyword"
        )
    return world, argument, options | named


def _resolve(name: str, options: dict[str, Any]) -> tuple[Callable[[], object], dict[str, Any]]:
    """What makes the world, and the options that are the env's own."""
    world, argument, options = _parse(name, options)
    own = {key: options.pop(key) for key in _ENV_OPTIONS & options.keys()}
    if world in _WORLDS:
        module, class_name, _ = _WORLDS[world]
        factory = getattr(importlib.import_module(f"torchrl_actprm.worlds.{module}"), class_name)
        arguments = [argument] if argument else []
    else:
        missing = f"there is no env {name!r}"
        factory, arguments = import_callable(world, argument, missing=missing, usage=_FORMS), []
    try:
        inspect.signature(factory).bind(*arguments, **options)
    except TypeError as error:
        form = f"; use {_WORLDS[world][2]}" if world in _WORLDS and not options else ""
        raise ActPRMError(f"cannot make the env {name!r}: {error}{form}") from error
    return partial(factory, *arguments, **options), own


def is_unsplit(name: str) -> bool:
    """Whether an env's games came without splits of their own."""
    return parse_name(name)[0] in _WORLDS and getattr(_resolve(name, {})[0](), "unsplit", False)


def action_options(name: str, *, tools: bool) -> dict[str, str]:
    """What makes an env take its actions as tools, if they are wanted and it has a choice."""
    world, _, options = parse_name(name)
    choice = world in ("babyai", "crafter", "lookup") and "actions" not in options
    return {"actions": "tools"} if tools and choice else {}


def make_env(name: str, **options: Any) -> WorldEnv:
    """The env that the command line calls ``name``.

    Args:
        name: such as ``"lookup"`` or, with an option, ``"textworld:coin_collector,level=10"``.
        options: those of :class:`WorldEnv` go to it, and the others to the world or its factory.
            For ``"program:PATH"``, all go to :class:`ProgramEnv`.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> make_env("babyai:GoToObj", num_envs=4, split="test").batch_size
        torch.Size([4])
    """
    world, argument, given = _parse(name, options)
    if world == "program":
        if unknown := given.keys() - _PROGRAM_OPTIONS:
            known = "tasks, model, upstream or timeout"
            raise ActPRMError(f"a program has no option {min(unknown)}; use {known}")
        given.setdefault("name", name)
        return ProgramEnv(argument, **given)
    make_world, own = _resolve(name, options)
    return WorldEnv(make_world, name=own.pop("name", name), **own)
