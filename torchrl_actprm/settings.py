"""The settings of an Act-PRM run. The command line makes a flag of each, with its note as help."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_origin, get_type_hints

from torchrl_actprm._errors import ActPRMError, check_choice, check_range

# Not 0, at which an agent with a short history can repeat one mistake until the turn limit.
EVAL_TEMPERATURE = 0.7

Preset = Literal["bandit", "nobandit"]
_PAPER = {"proposal": "hindsight", "frozen_hindsight": False, "view": "hindsight"}
_PRESETS: dict[str, dict[str, Any]] = {
    "bandit": {**_PAPER, "mode": "bandit", "weighting": "em"},
    "nobandit": {**_PAPER, "mode": "rollouts", "weighting": "raw", "gamma": 1.0},
}
_RANGES: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("num_thoughts", "top_k", "max_ratio", "max_turns", "updates"), (1,)),
    **dict.fromkeys(("steps_per_update", "num_envs", "eval_every", "eval_steps"), (1,)),
    **dict.fromkeys(("env_episodes", "env_max_turns"), (1,)),
    **dict.fromkeys(("hindsight_updates", "temperature", "length_penalty", "kl_coeff"), (0,)),
    **dict.fromkeys(("learning_rate", "max_grad_norm", "time_limit", "seed"), (0,)),
    **dict.fromkeys(("gamma", "held_out"), (0, 1)),
}


@dataclass(frozen=True, kw_only=True)
class ActPRMSettings:
    """How to train. ``actprm train --help`` describes each field.

    Examples:
        >>> ActPRMSettings.from_preset("nobandit", num_thoughts=8).mode
        'rollouts'
    """

    mode: Annotated[
        Literal["bandit", "rollouts"],
        "One trajectory that keeps each step's best thought, or one trajectory a thought.",
    ] = "bandit"
    num_thoughts: Annotated[int, "Thoughts a step (G)."] = 4
    proposal: Annotated[
        Literal["hindsight", "state", "curriculum"],
        "Whether a proposal sees the logged action. The curriculum is hindsight, then state.",
    ] = "hindsight"
    hindsight_updates: Annotated[
        int | None, "The curriculum's hindsight updates. By default, half of them."
    ] = None
    frozen_hindsight: Annotated[bool, "Draw hindsight thoughts from the base model."] = True
    examples: Annotated[str, "Worked examples: generic, babyai or a file."] = "generic"
    temperature: Annotated[float, "Of the proposals."] = 1.0
    reward: Annotated[
        Literal["mean", "exact"], "The action's likelihood a token, or its whole likelihood."
    ] = "mean"
    scorer: Annotated[Literal["policy", "base"], "The model that gives the reward."] = "policy"
    length_penalty: Annotated[float, "What a thought of the greatest length loses."] = 0.0
    weighting: Annotated[
        Literal["auto", "em", "raw", "centered", "top-k"],
        "From rewards to weights. Auto is em in bandit mode, and centered in rollouts mode.",
    ] = "auto"
    top_k: Annotated[int, "The k of top-k."] = 1
    gamma: Annotated[float, "The discount, in rollouts mode."] = 1.0
    view: Annotated[
        Literal["state", "hindsight", "both"],
        "Train thought and action on the state, or the thought on state and action, or both.",
    ] = "state"
    kl_coeff: Annotated[float, "Weighs the thoughts' KL to the base model."] = 0.0
    max_ratio: Annotated[
        float | None, "Weigh on-policy thoughts by importance ratios, capped here."
    ] = None
    calls_only: Annotated[bool, "Train on tool calls only. Plain replies stay as context."] = False
    max_turns: Annotated[int | None, "Replay at most this many steps of an episode."] = None
    updates: Annotated[int | None, "Optimizer steps. By default, about one pass over the logs."] = (
        None
    )
    time_limit: Annotated[float | None, "Start no update after this many seconds."] = None
    steps_per_update: Annotated[int, "Logged steps an update, at least."] = 16
    num_envs: Annotated[
        int | None, "Episodes replayed at once. By default 4, or 1 in rollouts mode."
    ] = None
    learning_rate: Annotated[
        float | None, "Falls linearly over the run. By default 1e-4, or 1e-5 without LoRA."
    ] = None
    max_grad_norm: Annotated[float, "Clip the gradient to this norm."] = 1.0
    held_out: Annotated[float, "The share of the tasks kept for validation."] = 0.1
    eval_every: Annotated[int, "Updates between validations, each of which saves the model."] = 25
    eval_steps: Annotated[int, "Held-out steps that a validation scores."] = 32
    env: Annotated[
        str | None, "A live env whose validation tasks pick the best checkpoint, by success."
    ] = None
    env_episodes: Annotated[int, "Episodes that a validation plays there."] = 32
    env_max_turns: Annotated[int | None, "The turn limit of those episodes."] = None
    seed: Annotated[int, "Decides the order, the samples and a new adapter."] = 0

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal:
                check_choice(name, getattr(self, name), hint)
        for name, bounds in _RANGES.items():
            check_range(name, getattr(self, name), *bounds)
        if self.hindsight_updates is not None and self.proposal != "curriculum":
            raise ActPRMError("hindsight_updates needs the curriculum proposal")
        if self.gamma != 1 and self.mode != "rollouts":
            raise ActPRMError("gamma needs rollouts mode")
        if self.top_k != 1 and self.rule != "top-k":
            raise ActPRMError("top_k needs the top-k weighting")
        if self.rule == "centered" and self.num_thoughts == 1:
            raise ActPRMError("centered weights need at least 2 thoughts, or no thought is trained")

    @property
    def rule(self) -> Literal["em", "raw", "centered", "top-k"]:
        """The weighting, with ``auto`` resolved."""
        if self.weighting == "auto":
            return "em" if self.mode == "bandit" else "centered"
        return self.weighting

    @property
    def episodes_at_once(self) -> int:
        """``num_envs``, resolved. Each rollout has a cache of its own, hence the lower default."""
        if self.num_envs is None:
            return 4 if self.mode == "bandit" else 1
        return self.num_envs

    @classmethod
    def from_preset(cls, name: Preset, **changes: Any) -> Self:
        """The paper's ``bandit`` or ``nobandit`` settings, with these changes."""
        check_choice("preset", name, Preset)
        return cls(**_PRESETS[name] | changes)
