"""The places that a thought can quote, and the form of such a thought.

A thought is one line, because a line end closes a thought in some chat forms. Its quotes are
separated by ``SEPARATOR``. No quote holds a bar or a line end, so parsing is never ambiguous.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from torchrl_actprm.data.conversation import Conversation

SEPARATOR = " | "
NOTHING = "-"  # The thought of an agent that finds nothing worth quoting.
MAX_QUOTE_CHARACTERS = 160
_AROUND = 40  # The characters that an excerpt shows on each side of its quote.

_JSON = re.compile(r"""\s*[\[{]\s*["'\[{]""")
_FIELD = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[^,\[\]{}"'])++""")
_LINE = re.compile(r"[^|\r\n]+")
_SENTENCE = re.compile(r"\S.*?(?:[.!?\u0964\u061f](?=\s)|[\u3002\uff01\uff1f]|$)")
_PIECE = re.compile(
    rf"\S.{{0,{MAX_QUOTE_CHARACTERS - 1}}}(?<=\S)(?!\S)|\S{{1,{MAX_QUOTE_CHARACTERS}}}"
)

_IDEOGRAPHS = "\u3400-\u9fff"
# Thai, Lao, Burmese, Khmer, kana and Hangul: scripts in which spaces do not delimit the words.
_UNSPACED = f"{_IDEOGRAPHS}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\uac00-\ud7af"
# A word's characters, with the accents and Indic vowel signs that \w leaves out.
_LETTER = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff])"
_WORD = re.compile(rf"([{_UNSPACED}]+)|{_LETTER}+(?:[-.@:]{_LETTER}+)*")
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")


@dataclass(frozen=True)
class Quote:
    """A place in a conversation: ``state.messages[message].content[start:end] == text``.

    Args:
        message: the index of the message.
        start: where the quote starts in that message's content, in characters.
        end: where it ends, exclusive.
        text: what it says.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Message
        >>> from torchrl_actprm.evidence import units
        >>> units(Conversation((Message("user", "It rains. What now?"),)))[1]
        Quote(message=0, start=10, end=19, text='What now?')
    """

    message: int
    start: int
    end: int
    text: str


def terms(text: str) -> list[str]:
    """The words of a text, in lower case. Scripts without spaces give pairs of characters too."""
    found = []
    for word in _WORD.finditer(text.casefold()):
        if word[1] is None:
            found.append(word[0])
        else:
            found += [*map("".join, pairwise(word[0])), *_IDEOGRAPH.findall(word[0])] or [word[0]]
    return found


def _spans(text: str) -> Iterator[tuple[int, int]]:
    is_json = _JSON.match(text) is not None
    for field in [each.span() for each in _FIELD.finditer(text)] if is_json else [(0, len(text))]:
        for line in _LINE.finditer(text, *field):
            is_short_field = is_json and len(line[0].strip()) <= MAX_QUOTE_CHARACTERS
            for sentence in [line] if is_short_field else _SENTENCE.finditer(text, *line.span()):
                yield from (piece.span() for piece in _PIECE.finditer(text, *sentence.span()))


def units(state: Conversation) -> list[Quote]:
    """The sentences, lines, table cells and JSON fields of ``state``, oldest first.

    Narration beside a tool call is left out, since an agent does not see it.

    Args:
        state: the conversation so far.
    """
    found = []
    for index, message in enumerate(state.messages):
        text = "" if message.tool_calls else message.content or ""
        found += [Quote(index, start, end, text[start:end]) for start, end in _spans(text)]
    return [quote for quote in found if _WORD.search(quote.text)]


def as_thought(quotes: Iterable[Quote]) -> str:
    """The thought that consists of ``quotes``. It is empty if there are none.

    Args:
        quotes: in the order of the reasoning.
    """
    return SEPARATOR.join(quote.text for quote in quotes)


def quotes_in(thought: str, state: Conversation) -> list[Quote]:
    """Where in ``state`` each quote of ``thought`` comes from.

    A text that occurs in several places is taken from the newest. A text that is only part of a
    unit is found too, and one that no unit holds is left out.

    Args:
        thought: quotes with ``SEPARATOR`` between them.
        state: the conversation that it was thought in.
    """
    places, found = units(state)[::-1], []
    for text in filter(None, map(str.strip, thought.split(SEPARATOR.strip()))):
        if holders := [place for place in places if text in place.text]:
            holder = next((place for place in holders if place.text == text), holders[0])
            start = holder.start + holder.text.index(text)
            found.append(Quote(holder.message, start, start + len(text), text))
    return found


def is_quoted(thought: str, state: Conversation) -> bool:
    """Whether ``thought`` is made of whole units of ``state``. A length limit may cut its last."""
    *whole, last = thought.removesuffix(SEPARATOR.rstrip()).split(SEPARATOR)
    texts = {NOTHING, *(quote.text for quote in units(state))}
    return texts.issuperset(whole) and any(text.startswith(last) for text in texts)


def excerpts(thought: str | None, state: Conversation) -> list[dict[str, str]]:
    """Each ``quote`` of a thought, its ``role``, and the text ``before`` and ``after`` it.

    There are none unless the thought is made of quotes.
    """
    if not (thought and is_quoted(thought, state)) or thought == NOTHING:
        return []
    found = []
    for quote in quotes_in(thought, state):
        text = (message := state.messages[quote.message]).content or ""
        start, end = max(0, quote.start - _AROUND), quote.end + _AROUND
        before = ("..." if start else "") + text[start : quote.start]
        after = text[quote.end : end] + ("..." if end < len(text) else "")
        found.append({"role": message.role, "before": before, "quote": quote.text, "after": after})
    return found
