"""What an env needs to resume one row's episode."""

from dataclasses import dataclass

from torchrl_actprm.data.conversation import Conversation


@dataclass(frozen=True)
class EpisodeSnapshot:
    """A row's episode after its latest turn. One that is over has no observation."""

    episode: int
    rollout: int
    turn: int
    episode_return: float
    observation: Conversation | None
