"""A server's replies, and the ways in which a request can fail to give one."""

from dataclasses import dataclass

from torchrl_actprm.data.conversation import Message, ToolCall
from torchrl_actprm.data.values import Record

THOUGHT_FIELDS = ("reasoning_content", "reasoning")


class RequestError(Exception):
    """A server failed on one request, and may answer others."""


class EmptyReplyError(RequestError):
    """A server sent a completion with no text and no call."""


class PromptError(RequestError):
    """A working server gave no reply to this prompt, which may be too long or flagged."""


class CutOffError(PromptError):
    """The length limit ended a reply."""

    def __init__(self, url: str) -> None:
        super().__init__(f"the length limit cut off the reply of {url}")


def read_message(record: Record) -> Message:
    """An assistant's message, whose thought may have been left in its content.

    Text that only looks like a call stays text, as it would for any client of the server.
    """
    content = record.get("content") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    inline, _, text = content.rpartition("</think>")
    if text.lstrip().startswith("<think>"):  # The thought never ended.
        inline, text = text, ""
    thoughts = (*map(record.get, THOUGHT_FIELDS), inline.strip().removeprefix("<think>"))
    thought = next((each.strip() for each in thoughts if each), None)
    functions = [call["function"] for call in record.get("tool_calls") or ()]
    calls = tuple(ToolCall(each["name"], each.get("arguments") or "{}") for each in functions)
    said = text.strip() or (None if calls else "")
    return Message("assistant", said, thought=thought, tool_calls=calls)


@dataclass(frozen=True)
class ServedReply:
    """One choice of a chat completion.

    Args:
        record: the message as the server sent it.
        cut: whether the length limit ended it.
        tokens: its share of the tokens that its request took, if the server says.
    """

    record: Record
    cut: bool
    tokens: float | None

    @property
    def message(self) -> Message:
        return read_message(self.record)

    @classmethod
    def all_of(cls, completion: Record, url: str) -> list["ServedReply"]:
        """The choices that are replies: not empty, filtered, or broken off by an error."""
        choices = completion.get("choices") or []
        endings = [choice.get("finish_reason") for choice in choices]
        total = (completion.get("usage") or {}).get("total_tokens")
        replies = [
            cls(choice.get("message") or {}, ending == "length", total and total / len(choices))
            for choice, ending in zip(choices, endings, strict=True)
            if ending not in ("error", "content_filter")
        ]
        if replies := [reply for reply in replies if not reply.message.is_blank]:
            return replies
        if "length" in endings:
            raise CutOffError(url)
        if "content_filter" in endings:
            raise PromptError(f"{url} filtered its reply")
        raise EmptyReplyError(f"{url} sent no reply")
