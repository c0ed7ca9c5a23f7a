"""``--config`` and ``--resume``: a command's flags from a file, or from its run's record."""

import inspect
import tomllib
from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from torchrl_actprm._errors import ActPRMError, at, check_range
from torchrl_actprm.cli.options import Given
from torchrl_actprm.data.files import (
    RUN_EXAMPLES,
    RUN_RECORD,
    check_new_run,
    read_run_record,
)
from torchrl_actprm.data.worked_examples import BUILT_IN
from torchrl_actprm.settings import PRESET_CONTEXTS, PRESETS

Command = Callable[..., None]
_CONFIG = Annotated[
    Path | None, typer.Option(help="Take flags from a TOML or YAML file, or from a run's folder.")
]
_COMMANDS = {"actprm": "train", "sft": "sft", "rl": "rl", "compare": "compare"}
_STARTS = {"model", "from_run"}
_OF_ONE_CALL = {"out", "resume"}


def _yaml(text: str) -> Any:
    import yaml

    try:
        top = yaml.compose(text, yaml.SafeLoader)
        keys = [key.value for key, _ in top.value] if isinstance(top, yaml.MappingNode) else []
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            raise ValueError(f"{repeated} is set twice")
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _of_run(path: Path, command: str) -> Given:
    """The flags that make this run again."""
    record = read_run_record(path)
    if (made_by := _COMMANDS.get(record.get("kind", ""))) != command:
        raise ActPRMError(f"{path} is the record of {made_by or 'no run'}, and not of {command}")
    model, settings = record["model"], record["settings"]
    if "examples" in settings and settings["examples"] not in BUILT_IN:
        settings["examples"] = str(path.with_name(RUN_EXAMPLES))
    own = record.get("notes", {}).get("flags", {})
    if own and "hindsight_updates" not in own:  # It follows from other flags, which may change.
        settings.pop("hindsight_updates", None)
    start = {} if own.keys() & _STARTS else {"model": model["base"]}
    if own.get("precision", "auto") == "auto":  # On other hardware, auto would choose another.
        own = own | {"precision": "bf16" if "bfloat16" in model["dtype"] else "fp32"}
    return start | own | {"lora_rank": model["lora_rank"]} | model["context"] | settings


def _read(path: Path, command: str) -> Given:
    if path.is_dir() or path.name == RUN_RECORD:
        return _of_run(path / RUN_RECORD if path.is_dir() else path, command)
    parsers: dict[str, Callable[[str], Any]] = {
        ".toml": tomllib.loads,
        ".yaml": _yaml,
        ".yml": _yaml,
    }
    if (parse := parsers.get(path.suffix.lower())) is None:
        raise ActPRMError(f"{path} must end in .toml, .yaml or .yml, or be a run's folder")
    try:
        values = parse(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ActPRMError(f"{path}: cannot read it ({error})") from error
    if not (isinstance(values, dict) and values):
        raise ActPRMError(f"{path} must hold keys with values, such as learning_rate")
    return values


def _typed(name: str, value: Any, annotation: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError

    kind, option = get_args(annotation)
    # Strictly, or 1 would pass for true. But YAML reads 1e-4 as text, and a path is text too.
    lenient = isinstance(value, str) and bool({float, Path} & set(get_args(kind)))
    try:
        value = TypeAdapter(kind).validate_python(value, strict=not lenient)
    except ValidationError as error:
        raise ActPRMError(f"{name} cannot be {value!r}: {error.errors()[0]['msg']}") from error
    if option.min is not None:
        check_range(name, value, option.min)
    return value


def _checked(values: Given, flags: dict[str, Any]) -> Given:
    found = {}
    for key, value in values.items():
        name = "from_run" if key == "from" else str(key).replace("-", "_")
        if name not in flags:
            near = "".join(f"; did you mean {n}?" for n in get_close_matches(name, flags, n=1))
            raise ActPRMError(f"this command has no setting {key!r}{near}")
        if name in found:
            raise ActPRMError(f"{name} is set twice")
        found[name] = None if value is None else _typed(name, value, flags[name])
    return found


def _over(lower: Given, upper: Given) -> Given:
    """A model replaces a run to start from, and a preset replaces the settings that it covers."""
    replaced = {
        *PRESETS.get(upper.get("preset", ""), ()),
        *PRESET_CONTEXTS.get(upper.get("preset", ""), ()),
        *(_STARTS if upper.keys() & _STARTS else ()),
    }
    return {name: value for name, value in lower.items() if name not in replaced} | upper


def _to_keep(values: Given) -> Given:
    """With folders named so that they are found from anywhere. The settings stand for a preset."""
    paths = {name: Path(values[name]) for name in _STARTS & values.keys()}
    starts = {name: path for name, path in paths.items() if name == "from_run" or path.is_dir()}
    kept = {name: value for name, value in values.items() if name != "preset"}
    return kept | {name: str(folder.resolve()) for name, folder in starts.items()}


def configurable(command: Command) -> Command:
    """Add ``--config``, and hand the command the ``notes`` from which its run can be made again."""
    parameters = dict(inspect.signature(command).parameters)
    del parameters["notes"]
    flags = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in _OF_ONE_CALL
    }

    @wraps(command)
    def wrapper(*, config: Path | None, **arguments: Any) -> None:
        out, layers = arguments["out"], []
        if arguments["resume"] and (out / RUN_RECORD).is_file():
            # A run's time limit is that of one call, but a comparison's is each arm's budget.
            lifted = {} if command.__name__ == "compare" else {"time_limit": None}
            layers.append((out, _read(out, command.__name__) | lifted))
        else:
            check_new_run(out)
        if config is not None:
            layers.append((config, _read(config, command.__name__)))
        values: Given = {}
        for source, layer in layers:
            with at(str(source)):
                values = _over(values, _checked(layer, flags))
        given = {n: arguments[n] for n in flags if arguments[n] is not parameters[n].default}
        values = {n: value for n, value in _over(values, given).items() if value is not None}
        command(**arguments | values, notes={"flags": _to_keep(values)})

    added = inspect.Parameter(
        "config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_CONFIG
    )
    wrapper.__signature__ = inspect.Signature([*parameters.values(), added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {
        name: p.annotation for name, p in (parameters | {"config": added}).items()
    }
    return wrapper
