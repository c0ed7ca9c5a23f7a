"""Requests that each repeat the history, folded into episodes in which a reply is trained once.

A request belongs to the thread whose conversation it extends. Only hashes of conversations are
kept to find that thread, so the log's text is never held.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from torchrl_actprm.data.conversation import Episode, Message
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.parsing.masks import CUT_SHORT
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.data.values import dumps


@dataclass(frozen=True, kw_only=True)
class Request:
    """One call of a model, whose last turns are the reply.

    Args:
        episode: the history and the reply.
        found: what reading it found.
        replies: how many turns the reply has. With calls that the provider ran, it has several.
        traced: whether it is a span. A trace has every call, so no other turn is a reply.
        session: names the conversation. Requests of different sessions are never folded.
        trace: names a part of a conversation, such as the work on one message of the user's.
        reply_id: the id by which a later request may follow it.
        follows: the id of an earlier reply, if the provider kept the history that it ends.
        continues: whether its messages go on from its thread's, instead of repeating them.
    """

    episode: Episode
    found: Findings
    replies: int
    traced: bool
    session: str | None
    trace: str | None
    reply_id: str | None
    follows: str | None
    continues: bool = False


@dataclass
class Survey:
    """What only the whole log shows. A first pass over it fills this in.

    Attributes:
        calls: the ids of the spans that are calls of a model.
        parents: those of the spans directly around a call. One that is in both is a wrapper.
        first_thread: for each session, or each opening without one, the first thread that has it.
        branched: the threads that share their session or opening with another.
    """

    calls: set[str] = field(default_factory=set)
    parents: set[str] = field(default_factory=set)
    first_thread: dict[int, int] = field(default_factory=dict)
    branched: set[int] = field(default_factory=set)


def _identity(message: Message) -> int:
    """What survives when a reply is sent back as history: not its thought, ids or spacing."""
    calls = tuple((call.name, dumps(arguments_of(call))) for call in message.tool_calls)
    return hash((message.role, calls or (message.content or "").strip()))


def _prefix_hashes(messages: Sequence[Message], start: int) -> Iterator[int]:
    """For each assistant turn, a hash of the conversation up to and including it."""
    for message in messages:
        start = hash((start, _identity(message)))
        if message.role == "assistant":
            yield start


class ThreadFinder:
    """Numbers the threads of one pass over a log, whether oldest or newest requests come first."""

    def __init__(self, survey: Survey) -> None:
        self.survey, self._numbers = survey, count()
        self._ends: dict[int, list[int]] = {}  # The threads that end with this conversation.
        self._unclaimed: dict[int, list[int]] = {}  # Those whose request for it has not come yet.
        self._seen: dict[int, int] = {}  # The thread of each call in a session or trace.
        self._latest: dict[str, tuple[int, int]] = {}  # By a trace or a reply: a thread, its end.

    def place(self, request: Request) -> tuple[int, Request]:
        # The system prompt is left out, since it may state the time.
        messages = [message for message in request.episode.messages if message.role != "system"]
        scope = request.session or request.trace
        link = request.follows or (scope if messages and messages[0].role == "tool" else None)
        thread, start = self._latest.get(link or "", (None, hash(request.session)))
        if not (hashes := list(_prefix_hashes(messages, start))):
            return next(self._numbers), request
        *history, whole = hashes
        call = hash((scope, whole))
        if thread is not None:
            request = replace(request, continues=True)
        elif call in self._seen:  # Two layers logged the same call.
            return self._seen[call], request
        elif (thread := _pop_thread(self._unclaimed, whole)) is not None:  # Its sequel came first.
            self._seen |= {call: thread} if scope else {}
            return thread, request
        else:
            thread = self._thread_to_extend(history)
        self._ends.setdefault(whole, []).append(thread)
        self._seen |= {call: thread} if scope else {}
        self._latest |= dict.fromkeys(filter(None, (scope, request.reply_id)), (thread, whole))
        family = hash(scope) if scope else _identity(messages[0])
        if (first := self.survey.first_thread.setdefault(family, thread)) != thread:
            self.survey.branched |= {first, thread}
        return thread, request

    def _thread_to_extend(self, history: list[int]) -> int:
        """The thread that ends with the most of this history, or else a new one."""
        skipped = []
        for end in reversed(history):
            if (thread := _pop_thread(self._ends, end)) is not None:
                break
            skipped.append(end)
        else:
            thread = next(self._numbers)
        for end in skipped:
            self._unclaimed.setdefault(end, []).append(thread)
        return thread


def _pop_thread(threads: dict[int, list[int]], key: int) -> int | None:
    if key not in threads:
        return None
    thread = threads[key].pop()
    if not threads[key]:
        del threads[key]
    return thread


class Thread:
    """The longest request of a conversation. Its steps are the turns that were logged as replies.

    A turn that only a history has may be an example, or a framework's rewrite. The exception is a
    gateway's log that begins in the middle of a conversation which nothing else resembles.
    """

    def __init__(self, number: int, survey: Survey) -> None:
        self._number, self._survey = number, survey
        self._longest: Request | None = None
        self._replies: dict[int, Message] = {}  # By the turn's number.
        self._thoughts: dict[int, str] = {}
        self._reward: float | None = None
        self._requests = self._cut = 0

    def add(self, request: Request) -> None:
        episode, longest = request.episode, self._longest
        if request.continues and longest is not None:
            news = tuple(message for message in episode.messages if message.role != "system")
            tools = episode.tools or longest.episode.tools
            episode = replace(episode, messages=longest.episode.messages + news, tools=tools)
        turns = list(enumerate(episode.messages[index] for index in episode.action_indices))
        self._thoughts = {n: turn.thought for n, turn in turns if turn.thought} | self._thoughts
        self._replies |= turns[-request.replies :]
        if longest is None or len(turns) > len(longest.episode.action_indices):
            self._longest = replace(request, episode=episode)
        self._requests += 1
        self._cut += request.found.notes.pop(CUT_SHORT, 0)
        self._reward = self._reward if episode.reward is None else episode.reward

    def record(self, found: Findings) -> Episode | None:
        if (longest := self._longest) is None:
            return None
        episode, messages = longest.episode, list(longest.episode.messages)
        is_alone = not longest.traced and self._number not in self._survey.branched
        first_reply = min(self._replies, default=0)
        for number, index in enumerate(episode.action_indices):
            turn = messages[index]
            is_reply = number in self._replies or (is_alone and number < first_reply)
            trained = is_reply and turn.trained and self._replies.get(number, turn).trained
            found.notes["turns are only in a request's history, and so are context"] += not is_reply
            thought = self._thoughts.get(number, turn.thought)
            messages[index] = replace(turn, thought=thought, trained=trained)
        found.format, found.names = longest.found.format, [longest.session, longest.trace]
        found.notes.update({**longest.found.notes, CUT_SHORT: self._cut})
        found.rewrites.update(longest.found.rewrites)
        found.rewrites["requests were folded into a longer one"] += self._requests - 1
        reward = self._reward if episode.reward is None else episode.reward
        name = longest.session if episode.id is None and self._requests > 1 else episode.id
        return replace(episode, messages=tuple(messages), reward=reward, id=name)
