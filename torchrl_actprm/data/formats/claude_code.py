"""The JSONL transcripts of Claude Code: an event a line, of which only some are messages."""

from collections import Counter
from typing import Any

from torchrl_actprm.data.formats.base import GroupedFormat, LogFile
from torchrl_actprm.data.parsing.columns import episode_names, id_text
from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.masks import cut_mark
from torchrl_actprm.data.parsing.turns import REWOUND, with_preamble
from torchrl_actprm.data.values import Record, as_list, first_of, type_of

_MARKS = {"sessionId", "leafUuid", "parentUuid", "snapshot"}


def _is_turn(row: Any) -> bool:
    if not isinstance(message := row.get("message"), dict):
        return False
    return type_of(row) in ("user", "assistant") or ("role" in message and "uuid" in row)


class ClaudeCode(GroupedFormat):
    """A subagent's run is an episode of its own, and so is what follows a compaction."""

    name, label, markup = "claude-code", "Claude Code", frozenset[str]()
    lists_messages = False

    def __init__(self, file: LogFile) -> None:
        super().__init__(file)
        self._recognised, self._compactions = False, Counter[str]()
        self._roots: dict[str, str] = {}

    def matches(self, record: Any) -> bool:
        if not type_of(record) or "role" in record:
            return False
        streamed = "session_id" in record and "subtype" in record
        linked = {"uuid", "parentUuid"} <= record.keys()
        marked = streamed or linked or (not _MARKS.isdisjoint(record) and not is_message(record))
        self._recognised |= _is_turn(record) or marked
        return self._recognised

    def _subagent_of(self, row: Record) -> Any:
        """Early versions gave subagents no id, and mixed their rows. Each row names its parent."""
        if not row.get("isSidechain"):
            return row.get("parent_tool_use_id")
        if row.get("agentId"):
            return row["agentId"]
        uuid = type_of(row, "uuid")
        return self._roots.setdefault(uuid, self._roots.get(type_of(row, "parentUuid"), uuid))

    def piece(self, record: Record) -> tuple[str, Record] | None:
        if not _is_turn(record) and "uuid" not in record:
            return None
        session = first_of(record, *episode_names(record))
        session = self.file.options.named(record, "episode").get("episode", session)
        agent = self._subagent_of(record)
        name = (id_text(session) or self.file.stem) + ("" if agent is None else f"/{agent}")
        if record.get("subtype") == "compact_boundary":
            self._compactions[name] += 1
        return name + (f"/{count + 1}" if (count := self._compactions[name]) else ""), record

    def assemble(self, name: str, rows: list[Record], found: Findings) -> Record | None:
        messages, replies = list[Record](), dict[str, Record]()
        lengths: dict[str, int] = {}  # By a row's uuid: how many messages lead up to it.
        for row in rows:
            if (uuid := type_of(row, "uuid")) in lengths:
                continue
            if row.get("isApiErrorMessage") or first_of(row, "message.model") == "<synthetic>":
                found.notes["replies that the CLI wrote, and no model, were left out"] += 1
            elif _is_turn(row) and (message := _new_message(row, replies)) is not None:
                kept = lengths.get(type_of(row, "parentUuid"), len(messages))
                if _is_prompt(message) and any(map(_is_prompt, messages[kept:])):
                    found.notes[REWOUND] += sum(m["role"] == "assistant" for m in messages[kept:])
                    del messages[kept:]
                messages.append(message)
            if uuid:
                lengths[uuid] = len(messages)
        return {"id": name, "messages": with_preamble(messages)} if messages else None


def _new_message(row: Record, replies: dict[str, Record]) -> Record | None:
    """The row's message, unless it is a further block of one of these replies, which it joins."""
    logged = row["message"]
    message = {"role": logged.get("role", row["type"]), "content": logged.get("content")}
    message |= cut_mark(logged)
    if (reply := replies.get(identity := type_of(logged, "id"))) is not None:
        new = as_list(message["content"])
        old = [b for b in as_list(reply["content"]) if not any(_begins(b, n) for n in new)]
        reply |= message | {"content": old + new}
        return None
    if identity and message["role"] == "assistant":
        replies[identity] = message
    return message


def _begins(block: Any, later: Any) -> bool:
    """Whether a block was logged again as it grew."""
    text, longer = type_of(block, "text"), type_of(later, "text")
    return block == later or bool(text and longer.startswith(text))


def _is_prompt(message: Record) -> bool:
    blocks = as_list(message["content"])
    return message["role"] == "user" and all(type_of(block) != "tool_result" for block in blocks)
