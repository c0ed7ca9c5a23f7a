"""Figures that show whether thoughts help, and whether they are decaying."""

from collections.abc import Sequence
from statistics import fmean

from tensordict import TensorDictBase

from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.reply import Thought


def _trigrams(thought: Thought) -> list[tuple[str, ...]]:
    words = thought.text.lower().split()
    return [tuple(words[start : start + 3]) for start in range(max(1, len(words) - 2))]


def thought_metrics(thoughts: Sequence[Thought]) -> dict[str, float]:
    """Length, and repetition within a thought and across thoughts, by word trigrams."""
    trigrams = [_trigrams(thought) for thought in thoughts]
    distinct = [set(each) for each in trigrams]
    return {
        "thought_length": fmean(len(thought.sampled) for thought in thoughts),
        "thought_capped": fmean(thought.capped for thought in thoughts),
        "thought_diversity": len(set().union(*distinct)) / sum(map(len, distinct)),
        "thought_repetition": fmean(1 - len(set(each)) / len(each) for each in trigrams),
    }


def batch_metrics(batch: TensorDictBase, scalars: TensorDictBase) -> dict[str, float]:
    """Means over a weighted batch, with the scalars of its update."""
    thoughts = [t for group in get_objects(batch, "candidates") for t in group.thoughts]
    return {
        **{name: float(value) for name, value in scalars.items()},
        "steps": len(batch),
        "reward": float(batch["candidate_log_reward"].exp().mean()),
        "reward_no_thought": float(batch["no_thought_log_reward"].exp().mean()),
        "effective_size": float(batch["effective_size"].mean()),
        "thought_gain": float(batch["thought_gain"].mean()),
        "hindsight_share": fmean(thought.proposal == "hindsight" for thought in thoughts),
    } | thought_metrics(thoughts)
