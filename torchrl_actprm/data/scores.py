"""The scores that relabelling writes into a step, and keeping the steps that are best explained.

The field names are part of the canonical format.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchrl_actprm.data.conversation import Episode, Message

SCORE, NO_THOUGHT_SCORE, THOUGHTS = "thought_score", "no_thought_score", "thoughts"


def action_kind(action: Message) -> Hashable:
    """The names of the tools that it calls, or else its words."""
    names = tuple(sorted({call.name for call in action.tool_calls}))
    return names or " ".join((action.content or "").lower().split())


class ScoredStep(NamedTuple):
    """A step's kind of action, and the log-rewards of its best thought and of none.

    The score of a step that has no thought is minus infinity.
    """

    kind: Hashable
    score: float
    no_thought: float

    @classmethod
    def of(cls, message: Message) -> "ScoredStep":
        extra = json.loads(message.extra)
        score = extra[SCORE] if message.thought else -math.inf
        return cls(action_kind(message), score, extra[NO_THOUGHT_SCORE])


def _verb(kind: Hashable) -> Hashable:
    return f"{kind.partition(' ')[0]} ..." if isinstance(kind, str) else kind


def best_explained(steps: Sequence[ScoredStep], share: float) -> set[int]:
    """The indices of this share of the steps, with the mix of actions that all of them have.

    Steps are ranked within their kind of action: the tools called, or the text of a reply. In one
    ranking, the actions that are easiest to explain would crowd out the rest. Replies too rare to
    earn one place are grouped by their first word, which is a command's verb. After that, the calls
    that have too few steps share one ranking, and so do the replies.
    """
    kinds = [step.kind for step in steps]
    for wider in (_verb, type):
        counts = Counter(kinds)
        kinds = [kind if counts[kind] * share >= 1 else wider(kind) for kind in kinds]
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, kind in enumerate(kinds):
        groups[kind].append(index)
    places = {kind: math.floor(share * len(group)) for kind, group in groups.items()}
    spare = max(1, round(share * len(steps))) - sum(places.values())
    for kind in sorted(groups, key=lambda k: places[k] - share * len(groups[k]))[:spare]:
        places[kind] += 1
    return {
        index
        for kind, group in groups.items()
        for index in sorted(group, key=lambda i: -steps[i].score)[: places[kind]]
        if steps[index].score > -math.inf
    }


def is_scored(message: Message) -> bool:
    """Whether relabelling has written its scores into this message."""
    return message.role == "assistant" and SCORE in json.loads(message.extra)


def _scored(episode: Episode) -> list[int]:
    return [index for index in episode.step_indices if is_scored(episode.messages[index])]


@dataclass(frozen=True, kw_only=True)
class ThoughtFilter:
    """Which scored steps keep their thought. A step must pass every test.

    Args:
        keep: the share of each kind of action that is best explained.
        min_score: the lowest score.
        min_gain: the least by which the score exceeds the no-thought score.
        skip: whether the other steps become context only. If not, their action is still learned.
    """

    keep: float = 1.0
    min_score: float | None = None
    min_gain: float | None = None
    skip: bool = False

    @property
    def is_active(self) -> bool:
        return (self.keep, self.min_score, self.min_gain) != (1, None, None)

    def verdicts(self, episodes: Iterable[Episode]) -> list[bool]:
        """Whether each scored step is kept, in order."""
        steps = [ScoredStep.of(e.messages[index]) for e in episodes for index in _scored(e)]
        best = best_explained(steps, self.keep)
        return [
            index in best
            and (self.min_score is None or step.score >= self.min_score)
            and (self.min_gain is None or step.score - step.no_thought >= self.min_gain)
            for index, step in enumerate(steps)
        ]

    def apply(self, episodes: Iterable[Episode], verdicts: Iterable[bool]) -> Iterator[Episode]:
        """The episodes without the thoughts that are not kept."""
        kept = iter(verdicts)
        for episode in episodes:
            messages = list(episode.messages)
            for index in _scored(episode):
                if not next(kept):
                    messages[index] = replace(messages[index], thought=None, trained=not self.skip)
            yield replace(episode, messages=tuple(messages))
