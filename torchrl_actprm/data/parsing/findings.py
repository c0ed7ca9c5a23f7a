"""What the user said about a log, and what reading one of its episodes found."""

from collections import Counter
from dataclasses import dataclass, field

from torchrl_actprm.data.parsing.columns import Columns, value_at
from torchrl_actprm.data.values import Record

PLAIN_CHAT = "OpenAI chat"
# The name of each dialect for ``--format``, and for ``inspect``.
DIALECTS = {
    "openai": PLAIN_CHAT,
    "anthropic": "Anthropic",
    "bedrock": "Bedrock Converse",
    "gemini": "Gemini",
    "langchain": "LangChain",
    "llamafactory": "LlamaFactory",
    "otel-messages": "OpenTelemetry messages",
    "responses": "OpenAI Responses",
    "sharegpt": "ShareGPT",
    "smolagents": "smolagents",
    "swift": "ms-swift",
    "vercel": "Vercel AI SDK",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to read a log.

    Args:
        format: the name of the format, if the user gave one.
        markup: what an assistant's text may hold, of ``"tags"``, ``"react"`` and ``"code"``, or
            ``None`` to recognise them.
        tools: schemas for the episodes that have none.
        columns: the fields that the user named.
        used: which of those any record has had, so that a misspelt one can be refused.
    """

    format: str | None = None
    markup: frozenset[str] | None = None
    tools: tuple[Record, ...] = ()
    columns: Columns = field(default_factory=Columns)
    used: set[str] = field(default_factory=set)

    def named(self, record: object, *roles: str) -> Record:
        """The record's value for each of these columns that the user named and that it has."""
        paths = {role: path for role in roles if (path := getattr(self.columns, role)) is not None}
        values = {r: v for r, path in paths.items() if (v := value_at(record, path)) is not None}
        self.used.update(values)
        return values


@dataclass
class Findings:
    """What reading an episode found.

    Attributes:
        options: how it is read.
        format: the dialect that was recognised.
        notes: what was left out or may be misread, which the user is warned of.
        rewrites: what was turned into its canonical form, which ``inspect`` lists.
        itemised: whether the dialect writes one turn as successive assistant messages.
        names: the ids of its session and trace, by which a checker may know it.
    """

    options: Options = field(default_factory=Options)
    format: str = PLAIN_CHAT
    notes: Counter[str] = field(default_factory=Counter)
    rewrites: Counter[str] = field(default_factory=Counter)
    itemised: bool = False
    names: list[str | None] = field(default_factory=list)

    def recognise(self, dialect: str) -> None:
        if self.format in (PLAIN_CHAT, "tau-bench"):
            self.format = DIALECTS[dialect]
        self.itemised |= dialect in ("anthropic", "bedrock", "gemini", "responses")
