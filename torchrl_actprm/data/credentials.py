"""What a log's metadata may hold that no copy of it should: credentials, headers and addresses."""

import json
import re
from dataclasses import replace
from typing import Any

from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.parsing.columns import snake_case
from torchrl_actprm.data.values import dumps, embedded

_KEY = re.compile(
    r"\w*(headers|authorization|cookies?|api_?key(_hash)?|(access|secret|private)_?key|passw(or)?d|"
    r"secret|credentials?|(access|refresh|auth|bearer|session|api|id)_?token|forwarded_?for|"
    r"ip_?addr(ess)?|(remote|client)_?(addr(ess)?|host|ip))|(\w+_)?(ip|auth|jwt)|token"
)
_VALUE = re.compile(
    r"(Bearer|Basic) [\w.~+/=-]{12,}|sk-[\w-]{16,}|(\d{1,3}\.){3}\d{1,3}(:\d+)?|"
    r"https?://(\S+@\S+|\S+[?&][\w-]*(key|token|sig|signature)=\S+)"
)
_REMOVED = "[removed]"


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            k: _REMOVED if v and _KEY.fullmatch(snake_case(k)) else _cleaned(v)
            for k, v in value.items()
        }
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if (inner := embedded(value)) is not value and (cleaned := _cleaned(inner)) != inner:
        return dumps(cleaned)
    return _REMOVED if isinstance(value, str) and _VALUE.fullmatch(value) else value


def without_credentials(episode: Episode) -> Episode:
    """The episode with its metadata, and its messages', cleaned. What was said stays as it is."""
    messages = tuple(
        replace(m, extra=dumps(_cleaned(json.loads(m.extra)))) for m in episode.messages
    )
    return replace(episode, messages=messages, extra=dumps(_cleaned(json.loads(episode.extra))))
