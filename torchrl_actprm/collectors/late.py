"""Turns whose world answered late.

Out of lockstep, a row that waits for its world looks idle, so a turn's action and its outcome lie
in different frames, or batches. Here they are put together again.
"""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.envs.base import IDLE
from torchrl_actprm.envs.flags import continues, faults


def _set_truncated(turns: TensorDictBase, cut: Tensor, value: bool) -> None:
    for key in ("done", "truncated"):
        turns["next", key] = turns["next", key].masked_fill(cut, value)


def _make_idle(frames: TensorDictBase, idle: Tensor) -> None:
    states = zip(get_objects(frames, "observation"), idle.flatten().tolist(), strict=True)
    blanked = [Conversation() if blank else state for state, blank in states]
    frames["observation"] = stack_objects(blanked, frames.batch_size)
    frames["episode"] = frames["episode"].masked_fill(idle, IDLE)
    flags = ("done", "terminated", "truncated", "episode_end", "success", "invalid", "fault")
    for key in frames.keys() & {*flags, "reward", "turn"}:
        frames[key] = frames[key].masked_fill(idle, 0)


class LateTurns:
    """Pairs actions with late outcomes. Each row is then truncated and padded with idle frames."""

    def __init__(self) -> None:
        self._unanswered: dict[int, TensorDictBase] = {}

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        acted = batch["episode"] != IDLE
        answered = batch["next", "turn"] > 0
        if torch.equal(acted, answered):
            return batch
        (rows, length), flat = batch.shape, batch.reshape(-1)
        asked, earlier = flat.exclude("next"), list[TensorDictBase]()
        actions = torch.arange(len(flat)).view(rows, length)
        outcomes, idle = actions.clone(), torch.ones_like(acted)
        for row, name in enumerate(batch["row_id"][:, 0, 0].tolist()):
            latest, count = None, 0
            for frame in range(row * length, (row + 1) * length):
                if acted.view(-1)[frame]:
                    latest = frame
                if answered.view(-1)[frame]:
                    if latest is None:
                        latest = len(flat) + len(earlier)
                        earlier.append(self._unanswered.pop(name))
                    actions[row, count], outcomes[row, count] = latest, frame
                    idle[row, count], latest, count = False, None, count + 1
            if latest is not None:
                self._unanswered[name] = asked[latest : latest + 1].clone()
        turns: TensorDictBase = torch.cat([asked, *earlier])[actions.flatten()]
        turns["next"] = flat["next"][outcomes.flatten()]
        for frames in (turns, turns["next"]):
            _make_idle(frames, idle.view(-1, 1))
        last = torch.cat([idle[:, 1:], torch.ones_like(idle[:, :1])], 1)
        _set_truncated(turns, last.view(-1, 1), True)
        return turns.reshape(rows, length)


def joined(batches: Sequence[TensorDictBase]) -> TensorDictBase:
    """Concatenate batches into flat turns, clearing ``truncated`` where an episode continues."""
    turns: TensorDictBase = torch.cat([batch.reshape(-1) for batch in batches])
    live = (turns["episode"][:, 0] != IDLE).nonzero()[:, 0]
    turns = turns[live[turns["row_id"][live, 0].argsort(stable=True)]]
    unbroken = ~(turns["next", "episode_end"] | faults(turns))
    unbroken[:-1, 0] &= continues(turns)
    unbroken[-1] = False
    _set_truncated(turns, unbroken, False)
    return turns
