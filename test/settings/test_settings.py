"""Settings and recipes: what they accept, where each option goes, and what they refuse."""

from pathlib import Path

import numpy as np
import pytest

from torchrl_actprm import ActPRMError
from torchrl_actprm.settings import Rollouts, Until
from torchrl_actprm.settings.base import parts_of
from torchrl_actprm.settings.presets import PRESETS
from torchrl_actprm.settings.recipe import STAGES
from torchrl_actprm.trainers import ActPRMSettings, Recipe, RelabelSettings, RLSettings, SFTSettings

URL = "http://localhost/v1"


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        (SFTSettings, {"updates": 2.5}, "updates must be of type integer, not 2.5"),
        (SFTSettings, {"updates": True}, "updates must be of type integer"),
        (SFTSettings, {"calls_only": "no"}, "calls_only must be of type boolean"),
        (SFTSettings, {"learning_rat": 1}, "did you mean learning_rate"),
        (SFTSettings, {"env_episodes": 4}, "no effect unless env is given"),
        (SFTSettings, {"think": False, "thought_dropout": 0.1}, "no effect"),
        (SFTSettings, {"patience": 2, "held_out": 0}, "something to validate on"),
        (SFTSettings, {"name": "../elsewhere"}, "name must match"),
        (RLSettings, {"max_turns": 0}, "max_turns must be at least 1"),
        (RLSettings, {"temperature": 0}, "greater than 0"),
        (RLSettings, {"workers": -1}, "workers must be at least 1"),
        (RLSettings, {"asynchronous": True}, "unless workers is 1 or more"),
        (RLSettings, {"workers": 1, "max_lag": 3}, "unless asynchronous is set"),
        (RLSettings, {"estimator": "vtrace", "lmbda": 0}, "unless estimator is gae"),
        (RLSettings, {"rho_thresh": 2}, "unless estimator is vtrace"),
        (RLSettings, {"group_size": 4}, "unless estimator is group"),
        (RLSettings, {"estimator": "group", "critic_warmup": 1}, "gae or estimator is vtrace"),
        (
            ActPRMSettings,
            {"mode": "bandits"},
            "mode must be one of bandit, rollouts, self-training",
        ),
        (ActPRMSettings, {"estimator": "gae"}, "unless mode is rollouts"),
        (ActPRMSettings, {"estimator": "gae", "mode": "rollouts", "weighting": "em"}, "weighting"),
        (ActPRMSettings, {"estimator": "vtrace", "mode": "rollouts"}, "state proposals"),
        (ActPRMSettings, {"thought_dropout": 0.1, "view": "hindsight"}, "unless view is state"),
        (ActPRMSettings, {"mode": "self-training", "reward": "mean"}, "no effect"),
        (RelabelSettings, {"teacher": URL}, "needs teacher_model"),
        (RelabelSettings, {"teacher": "m", "teacher_model": "m"}, "unless teacher is a URL"),
        (RelabelSettings, {"teacher": ""}, "teacher must have at least 1 character"),
        (RelabelSettings, {"scorer": URL}, "scorer must be a local model"),
        (RelabelSettings, {"proposal": "quotes", "teacher": "m"}, "unless proposal is hindsight"),
        (RelabelSettings, {"keep": 0}, "greater than 0"),
        (RelabelSettings, {"weighting": "uniform", "keep": 0.5}, "unless weighting is top-k"),
    ],
)
def test_a_wrong_or_idle_setting_is_refused(kind, options, cause):
    with pytest.raises(ActPRMError, match=cause):
        kind(**options)


def test_parts_and_flat_keywords_are_the_same_settings():
    nested = ActPRMSettings(
        mode=Rollouts(gamma=0), until=Until(updates=np.int64(3)), examples=Path("e")
    )
    assert nested == ActPRMSettings(mode="rollouts", gamma=0.0, updates=3, examples="e")
    assert (nested.mode.gamma, nested.until.updates, nested.rule) == (0, 3, "centered")
    assert nested.replace(mode="bandit") == ActPRMSettings(updates=3, examples="e")


@pytest.mark.parametrize("stage", STAGES.values())
def test_no_class_is_large_and_no_name_has_two_places(stage):
    classes = [stage]
    for each in classes:
        classes += [part for field in each.model_fields.values() for part in parts_of(field)]
        assert len(each.model_fields) <= 20
    assert stage(**stage().options()) == stage()


@pytest.mark.parametrize("name", PRESETS)
def test_a_recipe_is_stored_whole(name):
    recipe = Recipe.from_preset(name, updates=7, seed=3)
    assert Recipe.from_table(recipe.to_table() | recipe.context) == recipe
    assert recipe.updates == 7


def test_an_option_goes_to_the_stages_that_have_a_use_for_it():
    options = {"teacher": URL, "teacher_model": "m", "scorer": "base", "workers": 2, "updates": 9}
    relabel, sft, own = (recipe := Recipe.from_preset("taught", **options)).stages
    assert (relabel.best.scoring.scorer, relabel.ray, own.workers.value) == ("base", None, 2)
    assert "scorer" not in own.options()
    assert (recipe.limit.updates, sft.until.updates, own.until.updates) == (9, None, None)
    assert Recipe([SFTSettings(held_out=0.5), SFTSettings()]).stages[1].validation.held_out == 0.5
    assert Recipe.from_preset("babyai").context["history"] == 0


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([], "one or more"),
        ([RelabelSettings()], "needs a later sft stage"),
        ([RelabelSettings(), SFTSettings(think=False)], "needs a later sft stage"),
        ([RelabelSettings(), SFTSettings()] * 2, "the same labels again"),
        ([SFTSettings(held_out=0.2), SFTSettings(held_out=0.3)], "the same held_out"),
        ([SFTSettings(start="later"), SFTSettings(name="later")], "start must be one of"),
        ([SFTSettings(name="a"), SFTSettings(name="a")], "is taken"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(stages, cause):
    with pytest.raises(ActPRMError, match=cause):
        Recipe(stages)
