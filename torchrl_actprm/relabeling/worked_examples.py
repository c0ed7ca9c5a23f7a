"""Worked examples and the logs: picking steps for them, and finding the steps that they show."""

import json
import warnings
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from torchrl_actprm._errors import ActPRMWarning
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation, Episode, Message, as_text, task_length
from torchrl_actprm.data.scores import action_kind
from torchrl_actprm.data.tasks import task_names
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.data.worked_examples import WorkedExample
from torchrl_actprm.envs.replay import steps_of

_POOL = 50  # Steps of one kind of action that are considered.
_TURNS, _CHARS = 3, 600
_CUT = " [...] "
_MOST_SOURCES = 3


def _actions(episodes: Sequence[Episode], calls_only: bool) -> Iterator[tuple[Episode, int]]:
    return ((e, index) for e in episodes for index in steps_of(e, calls_only=calls_only))


def check_examples(
    examples: Sequence[WorkedExample], episodes: Sequence[Episode], *, calls_only: bool
) -> None:
    """Examples that all have one action teach a proposer to explain every step as that one."""
    if len(examples) < 2 or len({action_kind(example.action) for example in examples}) > 1:
        return
    if len({action_kind(e.messages[i]) for e, i in _actions(episodes, calls_only)}) > 1:
        message = (
            f"every worked example has the action {as_text(examples[0].action)!r}, so thoughts "
            "for the logs' other actions may be invented; vary them, with `actprm examples`"
        )
        warnings.warn(message, ActPRMWarning, stacklevel=3)


def _clipped(text: str) -> str:
    return text if len(text) <= _CHARS else f"{text[: _CHARS * 3 // 4]}{_CUT}{text[-_CHARS // 4 :]}"


def observation_of(state: Conversation) -> str:
    """A step in brief: the task and what came last, without the system prompt and the tools."""
    head = task_length(state.messages)
    task = [message for message in state.messages[:head] if message.role != "system"]
    shown = [*task, *state.messages[head:][-_TURNS:]]
    texts = (("You: " if m.role == "assistant" else "") + _clipped(as_text(m)) for m in shown)
    return "\n\n".join(texts)


def _words(text: str) -> str:
    return " ".join(text.split())


def _action_key(action: Message) -> str:
    calls = [(call.name, arguments_of(call)) for call in action.tool_calls]
    return json.dumps(calls, sort_keys=True) if calls else _words(action.content or "")


def _shows(observation: str, before: Sequence[Message]) -> bool:
    """Whether it has this step's task and latest message, or was shortened to a part of one."""
    head = task_length(tuple(before))
    texts = [as_text(message) for message in (*before[head - 1 : head], before[-1])]
    parts = (part for text in texts for part in _clipped(text).split(_CUT))
    is_whole = all(_words(part) in observation for part in parts)
    return is_whole or any(observation in _words(text) for text in texts)


def sources_of(examples: Sequence[WorkedExample], episodes: Sequence[Episode]) -> list[Episode]:
    """The episodes of which an example shows a step.

    A step that many tasks have, such as a greeting, gives none of them away, and does not count.
    """
    by_action, names = defaultdict(list), task_names(episodes)
    for number, episode in enumerate(episodes):
        for index in episode.step_indices:
            by_action[_action_key(episode.messages[index])].append((number, index))
    found = []
    for example in examples:
        steps, shown = by_action[_action_key(example.action)], _words(example.observation)
        numbers = {n for n, index in steps if _shows(shown, episodes[n].messages[:index])}
        if len({names[number] for number in numbers}) <= _MOST_SOURCES:
            found += [episodes[number] for number in numbers]
    return found


def varied_steps(
    episodes: Sequence[Episode], count: int, *, calls_only: bool = False, seed: int = 0
) -> list[tuple[Conversation, Message]]:
    """Up to ``count`` steps with one action each, from as many kinds of action as can be.

    The commonest kinds come first, and replies that are never repeated count as one kind. Within a
    kind, the step whose words overlap least with those already taken is next.
    """
    steps = [(e, i) for e, i in _actions(episodes, calls_only) if len(e.messages[i].tool_calls) < 2]
    counts = Counter(action_kind(e.messages[i]) for e, i in steps)
    pools: defaultdict[Hashable, list[tuple[Episode, int]]] = defaultdict(list)
    for number in sorted(range(len(steps)), key=lambda number: derive_seed(seed, number)):
        kind = action_kind(steps[number][0].messages[steps[number][1]])
        pools[None if isinstance(kind, str) and counts[kind] == 1 else kind].append(steps[number])

    def state_of(step: tuple[Episode, int]) -> Conversation:
        messages = tuple(m.shown(thoughts=False) for m in step[0].messages[: step[1]])
        return Conversation(messages, tools=step[0].tools)

    def words(step: tuple[Episode, int]) -> set[str]:
        return set(observation_of(state_of(step)).lower().split())

    def overlap(step: tuple[Episode, int]) -> float:
        own = words(step)
        return max((len(own & other) / max(1, len(own | other)) for other in taken), default=0)

    queue = [pool[:_POOL] for pool in sorted(pools.values(), key=len, reverse=True)]
    picked, taken = list[tuple[Episode, int]](), list[set[str]]()
    while queue and len(picked) < count:
        pool = queue.pop(0)
        picked.append(pool.pop(min(range(len(pool)), key=lambda place: overlap(pool[place]))))
        taken.append(words(picked[-1]))
        if pool:
            queue.append(pool)
    return [(state_of(step), step[0].messages[step[1]].action()) for step in picked]
