"""Our rendering as one Jinja chat template, which wraps the model's own.

``portable.jinja`` keeps to the Jinja that llama.cpp runs too: no ``{%+``, no unary minus on a
variable, and no filter as an argument of ``map``.
"""

import json
from importlib.resources import files
from typing import Any

_OPEN = "{%- macro actprm_base(messages, tools, add_generation_prompt, enable_thinking) %}\n"
_CLOSE = '{{ "" }}{% endmacro %}{#- end of the model\'s own template #}\n'
_WRAPPERS = {
    _OPEN: _CLOSE,
    # Exports of version 0.1.0.
    "{%- macro actprm_base(messages, tools, add_generation_prompt) %}\n": (
        "{%+ endmacro %}{#- end of the model's own template #}\n"
    ),
}


def wrap(source: str, forms: dict[str, Any]) -> str:
    literal = json.dumps(forms, ensure_ascii=False, indent=1).replace('": null', '": none')
    body = files(__package__).joinpath("portable.jinja").read_text(encoding="utf-8")
    return f"{_OPEN}{source.removesuffix(chr(10))}{_CLOSE}{{%- set forms = {literal} %}}\n{body}"


def unwrap(template: Any) -> str | None:
    """The model's own template, if this is one of ours."""
    for opens, closes in _WRAPPERS.items():
        if isinstance(template, str) and template.startswith(opens):
            return template.removeprefix(opens).rpartition(closes)[0] + "\n"
    return None
