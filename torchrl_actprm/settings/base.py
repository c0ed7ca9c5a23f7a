"""What all settings have in common: validation, and one flat name for each option.

Settings nest. A *group* gathers related options, and a *choice* carries the options that only it
has, as ``Rollouts`` carries ``gamma``. Keywords, flags, TOML files and ``run.json`` all use the
flat names, and :class:`Settings` puts each one where it belongs. An option that nothing claims
would have no effect, and is refused.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from types import NoneType
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from torchrl_actprm._errors import ActPRMError

Options = dict[str, Any]


def option(default: Any, description: str, **limits: Any) -> Any:
    """A field with its help. The default of a choice is the value that selects it."""
    return Field(default, description=description, **limits)


def group() -> Any:
    """A field that holds a group of options."""
    return Field(None)


@dataclass(frozen=True)
class Option:
    """One place where a flat name is used.

    Args:
        name: the flat name.
        field: its type, default and help.
        title: the heading under which help lists it.
        condition: the choice that it belongs to, in words, if any.
    """

    name: str
    field: FieldInfo
    title: str
    condition: str | None


class Settings(BaseModel):
    """Immutable, validated settings. Keywords are fields, or the options of their parts."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )
    title: ClassVar[str | None] = None

    def __init__(self, **options: Any) -> None:
        cls, flat = type(self), flattened(options)
        if unclaimed := sorted(flat.keys() - cls.claimed(flat)):
            raise refusal(unclaimed[0], list(cls.all_options()))
        values: Options = {}
        for name, field in cls.model_fields.items():
            value = flat.get(name, field.default)
            if (part := _part(name, field, value)) is not None:
                own = {key: flat[key] for key in flat.keys() & part.claimed(flat) - {"value"}}
                values[name] = part(**own, **({"value": value} if issubclass(part, Choice) else {}))
            elif parts_of(field):
                values[name] = None
            elif name in flat:
                values[name] = value
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _plain_error(error) from error
        self.check()

    def check(self) -> None:
        """Refuse values that are valid one by one, and cannot work together."""

    @classmethod
    def claimed(cls, options: Mapping[str, Any]) -> set[str]:
        """The names that have an effect, given the choices that these options make."""
        names = set(cls.model_fields)
        for name, field in cls.model_fields.items():
            if (part := _part(name, field, options.get(name, field.default))) is not None:
                names |= part.claimed(options) - {"value"}
                names -= set() if issubclass(part, Choice) else {name}
        return names

    @classmethod
    def all_options(cls, title: str = "", condition: str | None = None) -> Iterator[Option]:
        """Those of every choice, whether or not it is the default."""
        title = cls.title or title
        for name, field in cls.model_fields.items():
            if field.description is not None:
                yield Option(name, field, title, condition)
            for part in parts_of(field):
                own = f"{name} is {part.describe()}" if issubclass(part, Choice) else condition
                yield from part.all_options(title, own)

    def options(self, *, defaults: bool = True) -> Options:
        """The settings by their flat names, with or without those that have their default."""
        flat = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if field.description is not None:
                own = value.value if isinstance(value, Choice) else value
                own = field.default if own is None and parts_of(field) else own
                if defaults or own != field.default:
                    flat[name] = own
            if isinstance(value, Settings):
                flat |= value.options(defaults=defaults)
        return flat

    def replace(self, **changes: Any) -> Self:
        """A copy with these changes. A choice that is replaced takes its options with it."""
        changes = flattened(changes)
        return self.from_some(self.options(defaults=False) | changes, **changes)

    @classmethod
    def from_some(cls, offered: Mapping[str, Any], /, **options: Any) -> Self:
        """Made of ``options``, and of those among the ``offered`` ones that have an effect."""
        claimed = cls.claimed({**offered, **options})
        return cls(**{name: offered[name] for name in offered.keys() & claimed} | options)


class Choice(Settings):
    """One alternative of a field, with its own options. The field's flat value is ``value``."""

    value: Any
    meaning: ClassVar[str | None] = None

    @classmethod
    def names(cls) -> tuple[str, ...]:
        """The words that select it, if it is selected by words."""
        kind = cls.model_fields["value"].annotation
        return get_args(kind) if get_origin(kind) is Literal and cls.meaning is None else ()

    @classmethod
    def describe(cls) -> str:
        return cls.meaning or " or ".join(cls.names())


def parts_of(field: FieldInfo) -> list[type[Settings]]:
    """The group that a field holds, or its choices."""
    kinds = get_args(field.annotation) or (field.annotation,)
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Settings)]


@cache
def _selector(choice: type[Settings]) -> TypeAdapter[Any]:
    field = choice.model_fields["value"]
    kind: Any = Annotated[field.annotation, None, *field.metadata]
    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False))


def _part(name: str, field: FieldInfo, value: Any) -> type[Settings] | None:
    """The group or the choice that a field holds for this flat value, if any."""
    parts = parts_of(field)
    if field.description is None or not parts:
        return parts[0] if parts else None
    if NoneType in get_args(field.annotation) and repr(value) == repr(field.default):
        return None
    for part in parts[:-1]:
        with suppress(ValidationError):
            _selector(part).validate_python(value)
            return part
    try:
        _selector(parts[-1]).validate_python(value)
    except ValidationError as error:
        if names := [each for part in parts if issubclass(part, Choice) for each in part.names()]:
            raise ActPRMError(f"{name} must be one of {', '.join(names)}, not {value!r}") from error
        raise _plain_error(error, name) from error
    return parts[-1]


def flattened(options: Mapping[str, Any]) -> Options:
    """With each part replaced by its options, and paths and NumPy's numbers made plain."""
    flat: Options = {}
    for name, value in options.items():
        if isinstance(value, Settings):
            flat |= value.options() | ({name: value.value} if isinstance(value, Choice) else {})
        elif isinstance(value, os.PathLike):
            flat[name] = os.fspath(value)
        else:
            flat[name] = value.item() if getattr(value, "ndim", None) == 0 else value
    return flat


def _plain_error(error: ValidationError, name: str | None = None) -> ActPRMError:
    first = error.errors()[0]
    name = str(first["loc"][0]) if name is None else name
    wanted = first["msg"].replace("greater than or equal to", "at least")
    wanted = wanted.replace("less than or equal to", "at most").replace("a valid ", "of type ")
    return ActPRMError(f"{name} must {wanted.partition('should ')[2]}, not {first['input']!r}")


def refusal(name: str, known: list[Option]) -> ActPRMError:
    """The error for an option that nothing claims, which says what would claim it."""
    if conditions := dict.fromkeys(each.condition for each in known if each.name == name):
        return ActPRMError(f"{name} has no effect unless {' or '.join(map(str, conditions))}")
    near = get_close_matches(name, [each.name for each in known], n=1)
    return ActPRMError(
        f"there is no setting {name!r} here" + (f"; did you mean {near[0]}?" if near else "")
    )
