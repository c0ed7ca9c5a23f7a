"""Turns whose action is a block of code, with the thought as prose before it."""

import re

_LABEL = re.compile(r"\s*\**(?:thought|think|discussion)(?: ?\d+)?\**(?::(?:\*\*)?|\n)", re.I)
_TAGS = r"execute\w*|command|solution|mswea_bash_command|code(?=>\r?\n)"
_BLOCK = re.compile(rf"(```+)([\w+-]*)[ \t]*\r?\n.*?\n[ \t]*\1|<({_TAGS})>.*?</\3>", re.S)
_ACTION_LABEL = re.compile(r"(?:^|\s)\**(?:action|act|final[ _]answer)(?: ?\d+)?\**:", re.I)
_SHELLS = ("bash", "sh", "shell", "mswea_bash_command")


def split_at_block(text: str) -> tuple[str, str] | None:
    """The thought, and the action: the first shell block, or else the last block, and the rest."""
    if not (blocks := list(_BLOCK.finditer(text))):
        return None
    start = next((block for block in blocks if block[2] in _SHELLS), blocks[-1]).start()
    label = _LABEL.match(text)
    return text[label.end() if label else 0 : start].strip(), text[start:].strip()


def has_action_label(text: str) -> bool:
    """Whether ReAct's label says where the action starts. Lines of code are no labels."""
    return _ACTION_LABEL.search(_BLOCK.sub("", text)) is not None


def is_thought_and_block(text: str) -> bool:
    marked = _LABEL.match(text) is not None or "```mswea_bash_command" in text
    return marked and _BLOCK.search(text) is not None and not has_action_label(text)


def split_at_tag(text: str, tag: str) -> tuple[str, str] | None:
    """The thought, and the action: the last pair of these tags, with what is between them."""
    name = re.escape(tag.strip("<>/ "))
    if (found := re.fullmatch(rf"(.*)(<{name}>.*?</{name}>)(.*)", text, re.S | re.I)) is None:
        return None
    return "\n".join(filter(None, (found[1].strip(), found[3].strip()))), found[2]
