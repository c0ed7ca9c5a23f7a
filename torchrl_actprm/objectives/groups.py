"""A baseline without a critic: the other plays of the same task.

Only the env's ``episode_end`` says that a play is whole, so fragments wait here for their group.
"""

from collections import defaultdict
from typing import Any

import torch
from tensordict import TensorDictBase

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm.envs.flags import CHECKED_KEYS, acting, check_batch, faults
from torchrl_actprm.objectives.advantages import keep_behaviour_log_probs

_RolloutId = tuple[int, int]  # An episode's id, and the rollout.


class GroupAdvantage(Renamable):
    """Gives each turn its episode's return, less the mean return of the group's other episodes.

    Call it on every batch, in order, from an env that plays each task ``rollouts`` times. It
    returns the turns of the groups that ended, flat and with their ``advantage``, or ``None`` if
    there are too few yet. With no critic nothing is bootstrapped: a turn limit ends the rewards. A
    play whose world failed has no return, and leaves its group.

    Args:
        rollouts: the size of a group.
        gamma: discounts the rewards to the episode's start.
        min_turns: whole groups are held back until they have this many turns.
        normalize: whether to scale the returned advantages to unit size.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.modules import UniformPolicy
        >>> from torchrl_actprm.objectives import GroupAdvantage
        >>> env = make_env("babyai:GoToObj", rollouts=2, max_turns=1)
        >>> GroupAdvantage(rollouts=2)(env.rollout(1, UniformPolicy()))["advantage"].shape
        torch.Size([2, 1])
    """

    def __init__(
        self, *, rollouts: int, gamma: float = 1.0, min_turns: int = 1, normalize: bool = False
    ) -> None:
        check_range("rollouts", rollouts, 2)
        check_range("gamma", gamma, 0, 1)
        check_range("min_turns", min_turns, 1)
        self.in_keys = [*CHECKED_KEYS, "action", "row_id", "rollouts", ("next", "reward")]
        self.out_keys = ["advantage", "old_log_probs"]
        self.rollouts, self.gamma = rollouts, gamma
        self.min_turns, self.normalize = min_turns, normalize
        self._whole: list[TensorDictBase] = []
        self._playing: dict[int, tuple[_RolloutId, list[TensorDictBase]]] = {}
        self._ended: defaultdict[int, dict[int, TensorDictBase]] = defaultdict(dict)

    def state_dict(self) -> dict[str, Any]:
        """The turns that are waiting."""
        return {
            "whole": list(self._whole),
            "playing": {row: (play, list(frames)) for row, (play, frames) in self._playing.items()},
            "ended": {task: dict(plays) for task, plays in self._ended.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a :meth:`state_dict`."""
        self._whole = list(state["whole"])
        self._playing = {row: (play, list(f)) for row, (play, f) in state["playing"].items()}
        self._ended = defaultdict(dict, {t: dict(plays) for t, plays in state["ended"].items()})

    @renamable
    def __call__(self, batch: TensorDictBase) -> TensorDictBase | None:
        check_batch(batch)
        for frame in batch.reshape(-1).unbind(0):
            if acting(frame) and (group := self._add(frame)) is not None:
                self._whole += self._credit(group)
        if sum(map(len, self._whole)) < self.min_turns:
            return None
        turns: TensorDictBase = torch.cat(self._whole)
        self._whole = []
        keep_behaviour_log_probs(turns)
        if self.normalize:  # Centring again, over turns, would reward a group that always failed.
            turns["advantage"] /= turns["advantage"].square().mean().sqrt() + 1e-6
        return turns

    def _add(self, frame: TensorDictBase) -> list[TensorDictBase] | None:
        row, task, rollout = (int(frame[key]) for key in ("row_id", "episode_id", "rollout"))
        play, frames = self._playing.setdefault(row, ((task, rollout), []))
        if play != (task, rollout):
            raise ActPRMError("an episode was reset before it ended; turn reset_at_each_iter off")
        if frame["turn"] != len(frames) or rollout in self._ended.get(task, ()):
            raise ActPRMError("a batch is missing or repeated: pass each one, once and in order")
        if frame["rollouts"] != self.rollouts:
            raise ActPRMError(f"the env must play each task with rollouts={self.rollouts}")
        frames.append(frame.clone())  # A collector may write the next batch over this one.
        if frame["next", "episode_end"] or faults(frame):
            self._ended[task][rollout] = torch.stack(self._playing.pop(row)[1])
            if len(self._ended[task]) == self.rollouts:
                plays = [episode for _, episode in sorted(self._ended.pop(task).items())]
                whole = [episode for episode in plays if not faults(episode).any()]
                return whole if len(whole) > 1 else None
        return None

    def _credit(self, group: list[TensorDictBase]) -> list[TensorDictBase]:
        returns = torch.stack(
            [(self.gamma ** e["turn"].double() * e["next", "reward"]).sum() for e in group]
        )
        others = (returns.sum() - returns) / (len(group) - 1)
        return [
            episode.set("advantage", torch.full((len(episode), 1), advantage))
            for episode, advantage in zip(group, (returns - others).tolist(), strict=True)
        ]
