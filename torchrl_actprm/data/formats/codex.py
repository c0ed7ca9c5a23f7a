"""The JSONL rollouts of OpenAI's Codex CLI, which wrap the items of the Responses API."""

import re
from typing import Any

from torchrl_actprm.data.formats.base import GroupedFormat, LogFile
from torchrl_actprm.data.parsing.dialects import is_message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.turns import REWOUND, with_preamble
from torchrl_actprm.data.values import Record, first_of, get, objects, type_of

_ROWS = ("session_meta", "response_item", "turn_context", "event_msg", "compacted")
# Codex sends these in the user's voice. They begin no turn.
_CONTEXT = re.compile(
    r"\s*(<(turn_aborted|environment_context|user_instructions|user_shell_command|skill|"
    r"subagent_notification)>|# AGENTS\.md instructions)"
)
_SYSTEM = ("base_instructions.text", "base_instructions", "instructions")
_FIRST_ROW_OF_OLD_VERSIONS = {"id", "timestamp", "instructions"}


class Codex(GroupedFormat):
    """What follows a compaction is an episode of its own. Events only repeat the items."""

    name, label, markup = "codex", "Codex", frozenset[str]()
    lists_messages = False

    def __init__(self, file: LogFile) -> None:
        super().__init__(file)
        self._recognised, self._session, self._compactions = False, file.stem, 0
        self._system: Any = None

    def matches(self, record: Any) -> bool:
        if not isinstance(record, dict):
            return False
        old = record.keys() - {"git"} == _FIRST_ROW_OF_OLD_VERSIONS
        self._recognised |= old or (type_of(record) in _ROWS and "payload" in record)
        return self._recognised

    def piece(self, record: Record) -> tuple[str, Any] | None:
        kind, payload = type_of(record), get(record, "payload", dict)
        if kind == "session_meta" or record.keys() >= _FIRST_ROW_OF_OLD_VERSIONS:
            meta = payload or record
            self._session, self._compactions = str(meta.get("id", self._session)), 0
            self._system = first_of(meta, *_SYSTEM)
            return None
        if payload is None:
            items = [record] if is_message(record) else []
        elif kind == "compacted":
            self._compactions += 1
            summary = [{"role": "user", "content": payload.get("message")}]
            kept = objects(payload, "replacement_history") or summary
            items = [
                i if i.get("role") in ("user", "developer") else i | {"weight": 0} for i in kept
            ]
        else:
            wanted = kind == "response_item" or type_of(payload) == "thread_rolled_back"
            items = [payload] if wanted else []
        name = self._session + (f"/{self._compactions + 1}" if self._compactions else "")
        return (name, (self._system, items)) if items else None

    def assemble(self, name: str, rows: list[Any], found: Findings) -> Record | None:
        kept: list[Record] = []
        for item in (item for _, items in rows for item in items):
            if type_of(item) == "thread_rolled_back":
                prompts = [index for index, each in enumerate(kept) if _is_prompt(each)]
                if (count := get(item, "num_turns", int) or 0) > 0 and prompts:
                    del kept[prompts[-count:][0] :]
                    found.notes[REWOUND] += count
            elif type_of(item) != "ghost_snapshot":
                kept.append(item)
        return {"id": name, "system": rows[0][0], "messages": with_preamble(kept)} if kept else None


def _is_prompt(item: Record) -> bool:
    text = str(first_of(item, "content.0.text", "content"))
    return item.get("role") == "user" and not _CONTEXT.match(text)
