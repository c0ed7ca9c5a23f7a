"""The log formats in the order in which they are tried, and what ``--format`` can name."""

from dataclasses import replace
from typing import TypeVar

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._imports import import_callable
from torchrl_actprm.data.formats.atif import ATIF
from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.formats.chat import ChatLog
from torchrl_actprm.data.formats.claude_code import ClaudeCode
from torchrl_actprm.data.formats.codex import Codex
from torchrl_actprm.data.formats.inspect_ai import Inspect
from torchrl_actprm.data.formats.message_rows import MessageRows
from torchrl_actprm.data.formats.openhands import OpenHands
from torchrl_actprm.data.formats.otel import OpenTelemetry
from torchrl_actprm.data.formats.requests import Requests
from torchrl_actprm.data.formats.spans import Langfuse, OpenAIAgents
from torchrl_actprm.data.formats.steps import StepRows
from torchrl_actprm.data.formats.swe_agent import MiniSWEAgent, SWEAgent
from torchrl_actprm.data.formats.tables import Table
from torchrl_actprm.data.formats.tau2 import Tau2
from torchrl_actprm.data.parsing.findings import DIALECTS, Options

Format = type[LogFormat]
F = TypeVar("F", bound=Format)
# A format with telling keys comes before the general ones, whose records it may resemble.
_FORMATS: list[Format] = [StepRows, Tau2, ATIF, Inspect, SWEAgent, MiniSWEAgent, OpenHands]
_FORMATS += [OpenTelemetry, Langfuse, OpenAIAgents, Codex, ClaudeCode, Requests, Table]
_FORMATS += [MessageRows, ChatLog]
_MARKUP = ("tags", "react", "code")


def _checked(format: object) -> Format:
    if not (isinstance(format, type) and issubclass(format, LogFormat)):
        raise ActPRMError(f"a log format must be a subclass of LogFormat, not {format!r}")
    if not isinstance(getattr(format, "name", None), str):
        raise ActPRMError(f"the log format {format.__name__} needs a 'name'")
    if missing := sorted(format.__abstractmethods__):
        raise ActPRMError(f"the log format {format.__name__} needs the methods {missing}")
    return format


def format_names() -> list[str]:
    return sorted({*(format.name for format in _FORMATS), *DIALECTS, *_MARKUP})


def register_format(format: F) -> F:
    """Have every reader try this :class:`LogFormat` before the others. It serves as a decorator.

    Args:
        format: a subclass of ``LogFormat``, whose ``name`` no other format has.
    """
    if _checked(format) not in _FORMATS:
        if format.name in format_names():
            raise ActPRMError(f"there is a log format called {format.name!r} already")
        _FORMATS.insert(0, format)
    return format


def choose(named: str | Format | None, options: Options) -> tuple[list[Format], Options]:
    """The formats to try and how to read messages, for a name such as ``openai+tags``."""
    if named is None:
        return list(_FORMATS) if options.columns.messages is None else [ChatLog], options
    if not isinstance(named, str):
        markup = _checked(named).markup or frozenset()
        return [named], replace(options, format=named.name, markup=markup)
    words = [word.strip() if ":" in word else word.strip().lower() for word in named.split("+")]
    markup = frozenset(word for word in words if word in _MARKUP)
    name, *others = [word for word in words if word not in _MARKUP] or ["chat"]
    if others or (":" not in name and name not in format_names()):
        raise ActPRMError(
            f"the format must be one of {', '.join(format_names())} or package.module:Class, with "
            f"any of +tags, +react and +code after it, not {named!r}"
        )
    if name in DIALECTS or name == ChatLog.name:
        markup |= {"tags"} if name in ("swift", "llamafactory") else set()
        rows: list[Format] = [Requests, MessageRows] if options.columns.messages is None else []
        return [*rows, ChatLog], replace(options, format=name, markup=markup)
    if ":" in name:
        module, attribute = name.split(":", 1)
        missing, usage = f"cannot load the log format {name!r}", "package.module:Class"
        format = _checked(import_callable(module, attribute, missing=missing, usage=usage))
    else:
        format = next(each for each in _FORMATS if each.name == name)
    return [format], replace(options, format=format.name, markup=markup.union(format.markup or ()))
