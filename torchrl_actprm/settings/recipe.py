"""A recipe: the stages that one run carries out."""

import tomllib
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

from torchrl_actprm._errors import ActPRMError, at, require
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.context import Context
from torchrl_actprm.settings.actprm import ActPRMSettings
from torchrl_actprm.settings.base import Options, flattened, refusal
from torchrl_actprm.settings.common import (
    Limit,
    LogSettings,
    StageSettings,
    TrainingSettings,
    Validation,
)
from torchrl_actprm.settings.presets import read_preset
from torchrl_actprm.settings.relabel import RelabelSettings
from torchrl_actprm.settings.rl import RLSettings
from torchrl_actprm.settings.sft import SFTSettings

STAGES: dict[str, type[StageSettings]] = {
    stage.kind: stage for stage in (RelabelSettings, SFTSettings, ActPRMSettings, RLSettings)
}
INITIAL = "initial"
CONTEXT_KEYS = {field.name for field in fields(Context)}
# A run has one split, one validation and one set of examples, whichever stage names them.
_SHARED = {"examples", "calls_only", "max_turns", *(each.name for each in Validation.all_options())}


def _shared_options(stages: Sequence[StageSettings]) -> Options:
    shared: Options = {}
    for stage in stages:
        for name, value in stage.options(defaults=False).items():
            if name in _SHARED and shared.setdefault(name, value) != value:
                raise ActPRMError(f"all stages have the same {name}; give it once")
    return shared


def _offered(stage: StageSettings, options: Mapping[str, Any]) -> StageSettings:
    """The stage, with those of the options that it has a use for."""
    return stage.from_some(stage.options(defaults=False) | dict(options))


def _uses_policy(relabel: Options) -> bool:
    proposes = relabel.get("teacher", "") is None and not relabel.get("frozen_hindsight")
    return proposes or relabel.get("scorer") == "policy"


class Recipe:
    """A list of stages, which one resumable run carries out.

    Args:
        stages: the settings of each, in order. The last one trains the model.
        preset: the name of the preset that it came from.
        options: each goes to every stage that has a use for it, and is refused if none has. But
            ``updates``, ``time_limit`` and ``token_limit`` bound the whole run, and the fields of
            ``Context`` go to :attr:`context`.

    Attributes:
        limit: what the whole run may spend, if it has several stages.
        context: the fields of ``Context`` that suit the recipe. The command line loads the model
            with them. In Python, give the model ``Context(**recipe.context)``.

    Examples:
        >>> from torchrl_actprm.trainers import Recipe, RelabelSettings, SFTSettings
        >>> recipe = Recipe([RelabelSettings(keep=0.5), SFTSettings()], num_envs=8, updates=100)
        >>> [stage.num_envs for stage in recipe.stages], recipe.limit.updates
        ([8, 8], 100)
    """

    def __init__(
        self, stages: Sequence[StageSettings], *, preset: str | None = None, **options: Any
    ) -> None:
        if not stages or not all(isinstance(stage, StageSettings) for stage in stages):
            raise ActPRMError("a recipe is a list of one or more stages' settings")
        self.preset, options = preset, flattened(options)
        self.context = {name: options.pop(name) for name in options.keys() & CONTEXT_KEYS}
        Context(**self.context)
        limits = options.keys() & Limit.model_fields if len(stages) > 1 else ()
        self.limit = Limit(**{name: options.pop(name) for name in limits})
        stages = list(stages)
        for index, stage in enumerate(stages):
            with at(f"in the {stage.kind} stage") if len(stages) > 1 else nullcontext():
                stages[index] = _offered(stage, options)
        shared = _shared_options([stage for stage in stages if not isinstance(stage, RLSettings)])
        self.stages = tuple(s if isinstance(s, RLSettings) else _offered(s, shared) for s in stages)
        for name in sorted(options.keys() - self.options().keys()):
            self._refuse(name)
        self._check_order()

    def _refuse(self, name: str) -> None:
        known = [each for stage in self.stages for each in stage.all_options()]
        owners = [k for k, s in STAGES.items() if any(x.name == name for x in s.all_options())]
        if owners and not any(each.name == name for each in known):
            raise ActPRMError(f"{name} has no effect without a {owners[0]} stage")
        raise refusal(name, known)

    def _check_order(self) -> None:
        names = {INITIAL}
        for index, stage in enumerate(self.stages):
            if not isinstance(stage, TrainingSettings):
                if stage in self.stages[:index] and not _uses_policy(stage.options()):
                    raise ActPRMError(
                        "a relabel stage would make the same labels again; for the trained model's "
                        "own thoughts, set proposal to state and scorer to policy"
                    )
                later = self.stages[index + 1 :]
                if not any(isinstance(s, SFTSettings) and s.think is not False for s in later):
                    raise ActPRMError(
                        "a relabel stage needs a later sft stage, to learn its labels"
                    )
                continue
            if stage.start is not None and stage.start not in names:
                raise ActPRMError(f"start must be one of {sorted(names)}, not {stage.start!r}")
            if stage.name in names:
                raise ActPRMError(f"the name {stage.name!r} is taken; give the stage another")
            if stage.name is not None:
                names.add(stage.name)

    @classmethod
    def from_preset(cls, name: str, **options: Any) -> Self:
        """``auto``, ``taught``, ``bandit``, ``nobandit`` or ``babyai``, with these options."""
        return cls.from_table({"preset": name, **read_preset(name)}).replace(**options)

    @classmethod
    def from_file(cls, path: PathLike, **options: Any) -> Self:
        """The recipe in a TOML file, with these options on top."""
        with at(str(path)):
            try:
                table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
            except (OSError, ValueError) as error:
                raise ActPRMError(f"cannot read it ({error})") from error
            recipe = cls.from_table(table)
        return recipe.replace(**options)

    @classmethod
    def from_table(cls, table: Mapping[str, Any]) -> Self:
        """From what a TOML file holds. A stage's own keys go over those that stand at the top."""
        top = with_underscores(table)
        listed, stages = top.pop("stages", None), []
        if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
            raise ActPRMError("a recipe needs a [[stages]] table for each stage")
        of_run = {"preset", *CONTEXT_KEYS, *(Limit.model_fields if len(listed) > 1 else ())}
        defaults = {name: value for name, value in top.items() if name not in of_run}
        for number, own in enumerate(map(with_underscores, listed), 1):
            with at(f"stage {number}"):
                if not isinstance(kind := own.pop("stage", None), str) or kind not in STAGES:
                    raise ActPRMError(f"stage must be one of {', '.join(STAGES)}, not {kind!r}")
                stages.append(STAGES[kind].from_some(defaults, **own))
        recipe = cls(stages, **{name: top[name] for name in top.keys() & of_run})
        for name in sorted(defaults.keys() - recipe.options().keys()):
            recipe._refuse(name)
        return recipe

    def to_table(self) -> Options:
        """What :meth:`from_table` reads, with every option spelt out."""
        stages = [{"stage": stage.kind, **stage.options()} for stage in self.stages]
        return {"preset": self.preset, **self.limit.options(defaults=False), "stages": stages}

    def replace(self, **options: Any) -> Self:
        """A copy with these options on top."""
        return self.with_stages(self.stages, **options)

    def with_stages(self, stages: Sequence[StageSettings], **options: Any) -> Self:
        """A recipe of other stages, with the same limit and context."""
        own = self.limit.options(defaults=False) | self.context
        return type(self)(stages, preset=self.preset, **own | options)

    def options(self) -> Options:
        """Each option of any stage. Where stages differ, it has the value of the first."""
        return {k: v for stage in reversed(self.stages) for k, v in stage.options().items()}

    def check_extras(self) -> None:
        """Refuse a recipe that needs a library which is not installed."""
        for options in (stage.options() for stage in self.stages):
            if options.get("logger", "csv") != "csv":
                require(options["logger"])
            if options.get("ray") is not None:
                require("ray")

    def lineage(self, index: int) -> list[StageSettings]:
        """A stage, after those that led to the model which it starts from."""
        if index < 0:
            return []
        names = [INITIAL, *(stage.options().get("name") for stage in self.stages)]
        start = self.stages[index].options().get("start")
        return [
            *self.lineage((index if start is None else names.index(start)) - 1),
            self.stages[index],
        ]

    @property
    def kind(self) -> str:
        """The kind of its only stage, or else ``"recipe"``."""
        return self.stages[0].kind if len(self.stages) == 1 else "recipe"

    @property
    def on_logs(self) -> LogSettings | None:
        """Its first stage that trains on logs. The steps and the validation are the run's."""
        return next((stage for stage in self.stages if isinstance(stage, LogSettings)), None)

    @property
    def first_proposing(self) -> int | None:
        """The index of the first stage whose proposer and reward a user can replace."""
        return next((i for i, s in enumerate(self.stages) if "proposal" in s.options()), None)

    @property
    def updates(self) -> int | None:
        """The update at which the run ends, if it is known."""
        only = self.stages[0] if len(self.stages) == 1 else None
        return only.until.updates if isinstance(only, TrainingSettings) else self.limit.updates

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Recipe.from_table({self.to_table() | self.context})"


def with_underscores(table: Mapping[str, Any]) -> Options:
    names = [str(key).replace("-", "_") for key in table]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ActPRMError(f"{repeated} is set twice")
    return dict(zip(names, table.values(), strict=True))
