"""The recipe and the flags of a training command, from its run's record, a file, and the line."""

import inspect
import re
import tomllib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import TypeAdapter, ValidationError

from torchrl_actprm._errors import ActPRMError, at, check_range
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options
from torchrl_actprm.cli.flags import Command, Given, keyword, settings_flags, with_parameters
from torchrl_actprm.runs.record import RECORD, check_new_run, has_record, read_record, stored_recipe
from torchrl_actprm.settings.common import StageSettings
from torchrl_actprm.settings.recipe import Recipe, with_underscores

_CONFIG = Annotated[
    Path | None,
    typer.Option(help="Take flags, or a whole recipe, from a TOML or YAML file or from a run."),
]
_STARTS = {"model", "from_run"}
_OF_ONE_CALL = {"out", "resume"}


def _yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """YAML 1.1 would read 1e-4 as text."""

    Loader.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[\d.]+[eE][-+]?\d+$"), None
    )
    try:
        top = yaml.compose(text, yaml.SafeLoader)
        keys = [key.value for key, _ in top.value] if isinstance(top, yaml.MappingNode) else []
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise ValueError(f"{repeated} is set twice")
        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _of_run(folder: Path, command: str) -> tuple[Recipe, Given]:
    """The recipe and the flags that make this run again."""
    record = read_record(folder)
    if (record.get("kind") == "compare") != (command == "compare") or "model" not in record:
        raise ActPRMError(f"it is not the record of a run of {command}")
    model, own = record["model"], record.get("notes", {}).get("flags", {})
    start = {} if own.keys() & _STARTS else {"model": model["base"]}
    if own.get("precision", "auto") == "auto":  # On other hardware, auto would choose another.
        own = own | {"precision": "bf16" if "bfloat16" in model["dtype"] else "fp32"}
    loading = {"lora_rank": model["lora_rank"]} | model["context"]
    return stored_recipe(folder, record), start | own | loading


def _of_file(path: Path, others: Mapping[str, Any]) -> tuple[Recipe | None, Given]:
    """Its recipe, if it has stages, and its remaining keys. ``others`` are no part of a recipe."""
    parsers: dict[str, Callable[[str], Any]] = {
        ".toml": tomllib.loads,
        ".yaml": _yaml,
        ".yml": _yaml,
    }
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise ActPRMError("its name must end in .toml, .yaml or .yml, or be a run's folder")
    try:
        values = parse(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ActPRMError(f"cannot read it ({error})") from error
    if not (isinstance(values, dict) and values):
        raise ActPRMError("it must hold keys with values, such as learning_rate")
    values = {
        "from_run" if key == "from" else key: x for key, x in with_underscores(values).items()
    }
    if "stages" not in values:
        return None, values
    recipe = Recipe.from_table({key: x for key, x in values.items() if key not in others})
    return recipe, {key: value for key, value in values.items() if key in others}


def _typed(name: str, value: Any, flags: Mapping[str, Any]) -> Any:
    if name not in flags:
        near = "".join(f"; did you mean {n}?" for n in get_close_matches(name, flags, n=1))
        raise ActPRMError(f"this command has no setting {name!r}{near}")
    kind, option = get_args(flags[name])
    # Strictly, or 1 would pass for true. But a path is text.
    lenient = Path in get_args(kind)
    try:
        value = TypeAdapter(kind | None).validate_python(value, strict=not lenient)
    except ValidationError as error:
        raise ActPRMError(f"{name} cannot be {value!r}: {error.errors()[0]['msg']}") from error
    if option.min is not None:
        check_range(name, value, option.min)
    return value


def _over(lower: Given, upper: Given) -> Given:
    """A model replaces a run to start from, and the other way round."""
    replaced = _STARTS if upper.keys() & _STARTS else ()
    return {name: value for name, value in lower.items() if name not in replaced} | upper


def _to_keep(values: Given) -> Given:
    """With folders named so that they are found from anywhere."""
    paths = {name: Path(values[name]) for name in {*_STARTS, "labels"} & values.keys()}
    starts = {name: path for name, path in paths.items() if name != "model" or path.is_dir()}
    return values | {name: str(folder.resolve()) for name, folder in starts.items()}


def _new_folder(command: str, *, resume: bool) -> Path:
    if resume or options.under_torchrun():
        raise ActPRMError(f"{'--resume' if resume else 'torchrun'} needs the run's folder as --out")
    note(f"The run is kept in {(folder := options.free_folder(command))}.")
    return folder


def configurable(*stages: type[StageSettings]) -> Callable[[Command], Command]:
    """Give a command ``--config``, and the flags of these stages.

    The command is handed the ``recipe`` that a run, a file or a preset gave, if any; the
    ``changes`` that go on top of it; and the ``notes`` from which its run can be made again.
    """
    of_stages = settings_flags(*stages)

    def decorate(command: Command) -> Command:
        name, handed = command.__name__, ("recipe", "changes", "notes")
        own = [p for p in inspect.signature(command).parameters.values() if p.name not in handed]
        own = [p.replace(default=None) if p.name == "out" else p for p in own]
        settable = [p for p in own if p.kind is p.KEYWORD_ONLY and p.name not in _OF_ONE_CALL]
        others = {p.name: p.annotation for p in settable}
        flags = others | {p.name: p.annotation for p in of_stages}
        defaults = {p.name: p.default for p in (*settable, *of_stages)}

        @wraps(command)
        def wrapper(*, config: Path | None, **arguments: Any) -> None:
            if arguments["out"] is None:
                arguments["out"] = _new_folder(name, resume=arguments["resume"])
            out, values = arguments["out"], Given()
            recipe: Recipe | None = None
            if not (resumed := arguments["resume"] and has_record(out)):
                check_new_run(out)
            for source in filter(None, (out if resumed else None, config)):
                with at(str(source)):
                    if source.is_dir() or source.name == RECORD:
                        recipe, layer = _of_run(source if source.is_dir() else source.parent, name)
                    else:
                        found, layer = _of_file(source, others)
                        recipe = found or recipe
                    values = _over(values, {k: _typed(k, v, flags) for k, v in layer.items()})
                if source is out and name != "compare":  # There, it is each arm's budget.
                    values["time_limit"] = None  # Here, it is the limit of one call.
            given = {key: arguments[key] for key in flags if arguments[key] is not defaults[key]}
            values = _over(values, given)
            if (preset := values.pop("preset", None)) is not None:
                if recipe is not None and not resumed:
                    raise ActPRMError(f"{config} has stages of its own; leave out the preset")
                if recipe is None and (name, preset) != ("train", "auto"):  # Train adapts that one.
                    recipe = Recipe.from_preset(preset)
                if recipe is not None and recipe.preset not in (None, preset):
                    raise ActPRMError(f"cannot resume {out}: its preset was {recipe.preset}")
            if (
                recipe is not None
                and name in ("sft", "rl")
                and {s.kind for s in recipe.stages} != {name}
            ):
                raise ActPRMError(f"{name} runs {name} stages only; use train for other recipes")
            changes = {key: value for key, value in values.items() if key not in others}
            context = {} if recipe is None else recipe.context
            if recipe is not None:
                recipe = recipe.replace(**{key: values[key] for key in context.keys() & values})
            values = {k: v for k, v in (context | values).items() if k in others and v is not None}
            command(
                **{p.name: arguments[p.name] for p in own} | values,
                recipe=recipe,
                changes=changes,
                notes={"flags": _to_keep(values)},
            )

        return with_parameters(
            wrapper, sorted([*of_stages, *own, keyword("config", _CONFIG)], key=lambda p: p.kind)
        )

    return decorate
