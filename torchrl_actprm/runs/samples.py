"""The few steps and episodes that a run keeps for its report, as JSON values.

The names of the fields are part of the run folder's format.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tensordict import TensorDictBase

from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation, Episode, Message, as_text, task_length
from torchrl_actprm.data.scores import NO_THOUGHT_SCORE, THOUGHTS
from torchrl_actprm.data.values import Record
from torchrl_actprm.evidence.quotes import excerpts

STEPS, EPISODES, _TURNS = 8, 6, 128
_CHARS = 2000


@dataclass(frozen=True)
class MetricsAndSamples:
    """What an update or a validation has to show."""

    metrics: dict[str, float] = field(default_factory=dict)
    samples: dict[str, Any] = field(default_factory=dict)

    def __or__(self, other: "MetricsAndSamples") -> "MetricsAndSamples":
        return MetricsAndSamples(self.metrics | other.metrics, self.samples | other.samples)


def is_kept(update: int) -> bool:
    """Whether to store this update's samples: eight updates between each two powers of 2."""
    return update % 2 ** max(0, update.bit_length() - 4) == 0


def _clipped(text: str) -> str:
    if len(text) <= _CHARS:
        return text
    return (
        f"{text[: _CHARS // 2]}\n[... {len(text) - _CHARS} characters ...]\n{text[-_CHARS // 2 :]}"
    )


def _state(messages: tuple[Message, ...], thought: str | None = None) -> Record:
    """The task, what came after the latest action, and the places that a thought quotes."""
    head = task_length(messages)
    acted = (i + 1 for i, message in enumerate(messages) if message.role == "assistant")
    task = messages[head - 1].content if head else ""
    seen = "\n".join(message.content or "" for message in messages[max([head, *acted]) :])
    found: Record = {"task": _clipped(task or ""), "seen": _clipped(seen)}
    quoted = excerpts(thought, Conversation(messages))
    return found | {"excerpts": quoted} if quoted else found


def _turn(state: tuple[Message, ...], action: Message) -> Record:
    reply = {"thought": action.thought, "action": _clipped(as_text(action))}
    return _state(state, action.thought) | reply


def step_samples(steps: TensorDictBase) -> list[Record]:
    """Scored steps with their candidates: ``[steps]``, or ``[steps, rollouts]`` of one each."""
    found = []
    for step in steps[:STEPS].unbind(0):
        thoughts = [t for group in get_objects(step, "candidates") for t in group.thoughts]
        state, action = (get_objects(step, key)[0] for key in ("observation", "logged_action"))
        weights = step.get("thought_weight", None)
        chosen = None if step.ndim else int(step["chosen"])
        found.append(
            _state(state.messages, thoughts[chosen or 0].text)
            | {
                "action": _clipped(as_text(action)),
                "proposal": thoughts[0].proposal,
                "thoughts": [thought.text for thought in thoughts],
                "likelihoods": step["candidate_log_reward"].double().exp().flatten().tolist(),
                "weights": None if weights is None else weights.flatten().tolist(),
                "chosen": chosen,
                "no_thought": float(step["no_thought_log_reward"].double().exp().mean()),
            }
        )
    return found


def label_sample(state: tuple[Message, ...], step: Message) -> Record:
    """The same of a step whose candidates are stored with it, the best first."""
    scores = json.loads(step.extra)
    return _state(state, step.thought) | {
        "action": _clipped(as_text(step)),
        "proposal": "labelled",
        "thoughts": [each["text"] for each in scores[THOUGHTS]],
        "likelihoods": [math.exp(each["log_likelihood"]) for each in scores[THOUGHTS]],
        "weights": [float(place == 0) for place in range(len(scores[THOUGHTS]))],
        "chosen": 0,
        "no_thought": math.exp(scores[NO_THOUGHT_SCORE]),
    }


def episode_samples(episodes: Sequence[Episode]) -> list[Record]:
    """The first of some transcripts, turn by turn."""
    return [
        {
            "task_id": episode.task_id,
            "won": None if episode.reward is None else episode.success,
            "turns": [
                _turn(episode.messages[:i], episode.messages[i])
                for i in episode.step_indices[:_TURNS]
            ],
            "length": len(episode.step_indices),
            "last": _state(episode.messages),
        }
        for episode in episodes[:EPISODES]
    ]


def _ending(turn: TensorDictBase) -> str | None:
    flags = {"terminated": "terminated", "episode_end": "time limit", "done": "cut"}
    return next((name for flag, name in flags.items() if turn["next", flag]), None)


def turn_samples(turns: TensorDictBase) -> list[Record]:
    """Flat turns with their estimates, and with how each stretch of an episode ended."""
    numbers = {
        "reward": ("next", "reward"),
        "advantage": "advantage",
        "value": "state_value",
        "next_value": ("next", "state_value"),
    }
    return [
        _turn(get_objects(turn, "observation")[0].messages, get_objects(turn, "action")[0].message)
        | {"episode": f"{int(turn['episode_id'])}/{int(turn['rollout'])}"}
        | {"turn": int(turn["turn"]), "end": _ending(turn)}
        | {
            name: float(x)
            for name, key in numbers.items()
            if (x := turn.get(key, None)) is not None
        }
        for turn in turns[:_TURNS].unbind(0)
    ]
