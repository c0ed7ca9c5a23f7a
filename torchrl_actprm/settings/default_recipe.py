"""The recipe of ``actprm train`` where no preset and no file gives one."""

from collections.abc import Mapping
from typing import Any

from torchrl_actprm.settings.actprm import ActPRMSettings, Bandit
from torchrl_actprm.settings.common import Limit
from torchrl_actprm.settings.recipe import INITIAL, Recipe

# These say how the paper's algorithm proposes and weighs thoughts, and so ask for it alone.
_OF_THE_PAPER = {"mode", *Bandit.claimed({})} - {"thought_dropout"}


def default_recipe(options: Mapping[str, Any]) -> Recipe:
    """The preset ``auto``, adapted to the options, which go on top.

    ``think`` keeps only the stages that think, or only the one that does not. With a ``teacher`` or
    ``examples``, the stages of ``taught`` follow, and validation picks among all the agents.
    """
    options = dict(options)
    think, is_taught = (
        options.pop("think", None),
        bool(options.keys() & {"teacher", "examples", "keep"}),
    )
    if options.keys() & _OF_THE_PAPER and think is not False and "teacher" not in options:
        return Recipe([ActPRMSettings()], **options)
    cloning, *thinking = Recipe.from_preset("auto").stages
    if think is False:
        return Recipe([cloning.replace(share=1.0)], preset="auto", **options)
    if is_taught:
        labelling, distilling, refining = Recipe.from_preset("taught").stages
        taught = [labelling, distilling.replace(start=INITIAL), refining]
        thinking[1] = thinking[1].replace(share=0.4)  # So that a limit leaves these their turn.
        thinking[2] = thinking[2].replace(share=0.2)
        thinking = taught if think else thinking + [each.replace(optional=True) for each in taught]
    if think:
        labelling, distilling, refining = thinking
        stages = [labelling, distilling.replace(optional=False, start=None), refining]
        return Recipe(stages, preset="auto", **options)
    stages = [cloning, *thinking]
    if any(options.get(name) is not None for name in Limit.model_fields):
        # Where thinking does not help, cloning gets the rest of the limit.
        rest = cloning.replace(start="cloning", optional=True, share=1.0)
        stages = [cloning.replace(name="cloning"), *thinking, rest]
    return Recipe(stages, preset="auto", **options)
