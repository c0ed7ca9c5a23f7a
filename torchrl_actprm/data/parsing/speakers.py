"""Messages and steps whose keys and speakers are a log's own, as chat messages."""

import re
from collections.abc import Iterable
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.columns import (
    MESSAGE_COLUMNS,
    Columns,
    cell_text,
    find,
    number_of,
    snake_case,
)
from torchrl_actprm.data.parsing.findings import Options
from torchrl_actprm.data.parsing.messages import ROLES
from torchrl_actprm.data.parsing.react import action_of
from torchrl_actprm.data.values import Record, embedded_or_literal, without

ROLE_NAMES = ["role", "author_role", "author_type", "sender_role", "sender_type", "speaker_role"]
ROLE_NAMES += ["direction", "inbound", "speaker", "sender", "from", "author", "actor"]
TEXT_NAMES = ["content", "value", "text", "message", "plain_body", "body", "utterance"]
TEXT_NAMES += ["message_text"]
_USERS = "customer client end_user enduser visitor contact requester caller guest lead inbound in"
_AGENTS = "agent bot chatbot support admin operator staff rep representative advisor outbound out"
SPEAKERS = {
    **dict.fromkeys((*_USERS.split(), "incoming"), "user"),
    **dict.fromkeys((*_AGENTS.split(), "outgoing", "support_agent"), "assistant"),
}
_CHAT_ROLES = {*ROLES, "tool_call", "function_call", "tool_response"}
_PRIVACY = re.compile(r"(?:is_?)?(?:(public)|(?:private|internal)(?:_note)?|note)")
_KIND = re.compile(r"(\w+_)?(type|kind|visibility)")
_NOTE = re.compile(r"(private|internal)(_\w+)?|(work_|staff_|agent_)?notes?|whisper")
INTERNAL = "internal notes, which the customer never saw, were left out"
UNCLEAR = (
    "may hold the result of its row's action; say whether it does, with --observation-follows or "
    "--no-observation-follows"
)


def is_internal(row: Record) -> bool:
    """Whether a flag, a type or a visibility marks it as the staff's own note."""
    for key, cell in row.items():
        name = snake_case(key)
        if (flag := _PRIVACY.fullmatch(name)) and number_of(cell) == (0 if flag[1] else 1):
            return True
        if _KIND.fullmatch(name) and isinstance(cell, str) and _NOTE.fullmatch(snake_case(cell)):
            return True
    return False


def _role(key: str, cell: Any, agents: str | None) -> Any:
    """The chat role of a speaker. One that is not known stays as it is."""
    speaker = snake_case(cell_text(cell))
    if agents is not None:
        known = ROLES.get(speaker) if ROLES.get(speaker) in ("system", "tool") else "user"
        return "assistant" if speaker in map(snake_case, agents.split(",")) else known
    if snake_case(key) == "inbound" and (inbound := number_of(cell)) is not None:
        return "user" if inbound else "assistant"
    return SPEAKERS.get(speaker, cell)


def speaks(header: Iterable[str], columns: Columns) -> bool:
    """Whether a row with these columns is a message."""
    has_role = find(header, columns.role, ROLE_NAMES) is not None
    return has_role and find(header, columns.text, TEXT_NAMES) is not None


def renamed(row: Record, options: Options) -> Record:
    """The row with a chat message's keys and role."""
    columns, named = options.columns, options.named(row, *MESSAGE_COLUMNS)
    speaker = find(row, columns.role, ROLE_NAMES) or ""
    said = find(row, columns.text, TEXT_NAMES) or ""
    if "role" not in named and not (speaker and (said or named)):
        return row
    logged, text = named.get("role", row.get(speaker)), named.get("text", row.get(said))
    role = _role(speaker, logged, columns.agents)
    keys = (snake_case(speaker), snake_case(said))
    message = row
    if role != logged or not (keys in (("role", "content"), ("from", "value")) or "parts" in row):
        text = cell_text(text) if isinstance(text, int | float) else text
        # An object that a path leads into holds the message a second time.
        roots = (path.partition(".")[0] for path in (columns.role, columns.text) if path)
        rest = without(row, speaker, said, *roots, "role", "content")
        message = {"role": role, "content": text} | rest
    for column, key in (("calls", "tool_calls"), ("thought", "reasoning_content")):
        if column in named:
            message = without(message, getattr(columns, column)) | {key: named[column] or None}
    return message


def chat_message(row: Record, options: Options) -> Record:
    message = dict(renamed(row, options))
    role = message.get(find(message, None, ("role", "from")) or "role")
    if isinstance(role, str) and snake_case(role) not in _CHAT_ROLES:
        raise ActPRMError(
            f"its 'role' must be one of system, user, assistant and tool, or a word such as "
            f"customer or agent, not {role!r}; list the agent's names with --agents"
        )
    for key in [key for key in message if snake_case(key) in ("tool_calls", "tool_call_id")]:
        cell = message.pop(key)  # In a table these are text, and empty in most rows.
        message[snake_case(key)] = None if cell == "" else embedded_or_literal(cell)
    return {key: cell for key, cell in message.items() if key.strip()}


def step_messages(
    opening: list[Record], steps: list[dict[str, str]], *, follows: bool | None
) -> list[Record]:
    """The opening, and then each step's ``observation`` and ``action``, with its ``thought``."""
    if follows is None and not steps[0].get("action") and steps[-1].get("action"):
        raise ActPRMError(f"its first row has no action, so an observation {UNCLEAR}")
    if not opening and not any(step.get("observation") for step in steps):
        raise ActPRMError("its observations are all empty; see --observation-column")
    messages = list(opening)
    for step in steps:
        for kind in ("action", "observation") if follows else ("observation", "action"):
            cell = step.get(kind, "")
            if kind == "action" and cell:
                messages = messages or [{"role": "user", "content": "Begin."}]
                turn = {"role": "assistant", "reasoning_content": step.get("thought") or None}
                mask = {"weight": 0} if number_of(step.get("train")) == 0 else {}
                messages.append(turn | mask | action_of(cell))
            elif kind == "observation" and (cell or (messages and step.get("action"))):
                called = bool(messages) and "tool_calls" in messages[-1]
                messages.append({"role": "tool" if called else "user", "content": cell})
    return messages
