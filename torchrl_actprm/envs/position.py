"""Where a collection stands, read off its batches.

A collector's ``state_dict`` knows nothing of an env, and a worker's env is out of reach. But the
last turn of each row says all that a new env needs to go on from there.
"""

from dataclasses import dataclass

from tensordict import TensorDictBase

from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation

_NUMBERS = ("episode", "rollout", "turn", "episode_return")


@dataclass(frozen=True)
class Place:
    """A row's episode after its latest turn. One that is over has no observation."""

    episode: int
    rollout: int
    turn: int
    episode_return: float
    observation: Conversation | None


def places(batch: TensorDictBase) -> dict[int, Place]:
    """By ``row_id``, for the rows that took a turn in this batch."""
    after = batch["next"]
    rows, episodes = (after[key].flatten().tolist() for key in ("row_id", "episode"))
    latest = {row: frame for frame, row in enumerate(rows) if episodes[frame] >= 0}
    over = (after["episode_end"] | after.get("fault", False)).flatten().tolist()
    states, numbers = get_objects(after, "observation"), [after[key].flatten() for key in _NUMBERS]
    return {
        row: Place(*(n[frame].item() for n in numbers), None if over[frame] else states[frame])  # type: ignore[call-arg]
        for row, frame in latest.items()
    }
