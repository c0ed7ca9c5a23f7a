"""Flags that are made from settings, and help that lists them in groups."""

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperCommand

from torchrl_actprm.settings.base import Choice, Option, Settings, parts_of

Command = Callable[..., None]
Given = dict[str, Any]
# These differ from stage to stage, so they are set in a recipe's file.
_OF_ONE_STAGE = {"name", "start", "optional", "share", "keep_optimizer", "rehearsal"}
_OF_ONE_STAGE |= {"min_updates", "min_loss"}
_MAIN, _OTHERS = "Main options", "More options"


def keyword(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _flag(name: str, kind: Any, text: str, **options: Any) -> inspect.Parameter:
    option = typer.Option(help=text, show_default=False, **options)
    return keyword(name, Annotated[kind | None, option])


def _of_dataclass(source: type, title: str) -> Iterator[inspect.Parameter]:
    """Each field is annotated with its help."""
    hints = get_type_hints(source, include_extras=True)
    for field in fields(source):
        kind, text = get_args(hints[field.name])
        default = "" if field.default is None else f" [default: {field.default}]"
        yield _flag(field.name, kind, text + default, rich_help_panel=title)


def _leaves(kind: Any) -> Iterator[Any]:
    """The plain types and the literal values that a type allows."""
    if isinstance(kind, type) and issubclass(kind, Choice):
        yield from _leaves(kind.model_fields["value"].annotation)
    elif get_origin(kind) is Literal:
        yield from get_args(kind)
    elif get_origin(kind) is tuple:
        yield str  # Items with commas between them.
    elif arguments := get_args(kind):
        for each in arguments[: 1 if get_origin(kind) is Annotated else None]:
            yield from _leaves(each)
    else:
        yield kind


def _of_option(uses: list[Option], *, defaults: bool, is_usual: bool) -> inspect.Parameter:
    """One flag for all the stages and choices that have an option of this name."""
    first = uses[0]
    leaves = list(dict.fromkeys(leaf for use in uses for leaf in _leaves(use.field.annotation)))
    plain = next((kind for kind in (bool, int, float, str) if kind in leaves), None)
    words = [leaf for leaf in leaves if isinstance(leaf, str)]
    text = str(first.field.description)
    if not is_usual:
        text += f" Only if {' or '.join(dict.fromkeys(str(use.condition) for use in uses))}."
    values = {use.field.default for use in uses}
    if defaults and len(values) == 1 and first.field.default not in (None, ()):
        text += f" [default: {first.field.default}]"
    is_switch = not words and plain is None and bool(parts_of(first.field))
    metavar = f"[{'|'.join(words)}]" if words else None
    kind = bool if is_switch else plain or str
    return _flag(first.name, kind, text, metavar=metavar, rich_help_panel=first.title)


def settings_flags(
    *sources: type[Settings], without: Collection[str] = (), defaults: bool = True
) -> list[inspect.Parameter]:
    """A flag for each option of these settings, whose checks are left to them."""
    uses: dict[str, list[Option]] = {}
    for option in (each for source in sources for each in source.all_options()):
        if option.name not in (*_OF_ONE_STAGE, *without):
            uses.setdefault(option.name, []).append(option)
    usual = {name for source in sources for name in source.claimed({})}
    return [
        _of_option(each, defaults=defaults, is_usual=name in usual) for name, each in uses.items()
    ]


def with_parameters(wrapper: Command, parameters: list[inspect.Parameter]) -> Command:
    """Tell typer that a function which takes any keywords takes these."""
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def flags(
    parameter: str, source: type | list[inspect.Parameter], title: str = _OTHERS
) -> Callable[[Command], Command]:
    """Add these flags, or one for each field of a dataclass.

    The command gets those that were set as a dict, in ``parameter``.
    """
    added = source if isinstance(source, list) else list(_of_dataclass(source, title))

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {flag.name: arguments.pop(flag.name) for flag in added}
            command(**arguments, **{parameter: {k: v for k, v in values.items() if v is not None}})

        kept = [p for p in inspect.signature(command).parameters.values() if p.name != parameter]
        return with_parameters(wrapper, kept + added)

    return decorate


def grouped_help(*main: str) -> type[TyperCommand]:
    """A kind of command whose help shows the ``main`` options first, and the rest in groups.

    With none named, the main ones are those that have no group.
    """

    class GroupedCommand(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:
            groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], _MAIN: []}
            ranks = {name: rank for rank, name in enumerate(main)}
            for each in sorted(
                self.get_params(ctx), key=lambda p: ranks.get(p.name or "", len(main))
            ):
                title = getattr(each, "rich_help_panel", None) or (_OTHERS if main else _MAIN)
                if each.param_type_name == "argument":
                    title = "Arguments"
                elif each.name in main:
                    title = _MAIN
                if (record := each.get_help_record(ctx)) is not None:
                    groups.setdefault(title, []).append(record)
            for title in sorted(filter(groups.get, groups), key=lambda title: title == _OTHERS):
                with formatter.section(title):
                    formatter.write_dl(groups[title])

    return GroupedCommand
