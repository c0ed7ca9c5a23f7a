"""Whole runs of the trainer on tiny models."""

import json
from dataclasses import replace
from itertools import combinations, count
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Conversation, Episode, Message, Thought, split_by_task
from torchrl_actprm.evaluation.metrics import sameness, thought_metrics
from torchrl_actprm.evaluation.validation import score_thoughts
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.runs.samples import MetricsAndSamples
from torchrl_actprm.trainers import ActPRMSettings, Recipe, Run, relabel, run_recipe, train_actprm

LOGS = [tiny.episode(name, 2, calls=True) for name in "abcdef"]
pytestmark = pytest.mark.filterwarnings("ignore:by update .* all but equal rewards")


@pytest.fixture
def settings(tmp_path_factory):
    examples = tmp_path_factory.mktemp("examples") / "mine.jsonl"
    examples.write_text(json.dumps({"observation": "o", "thought": "t", "action": "a"}))
    return ActPRMSettings(
        examples=str(examples),
        num_thoughts=2,
        updates=4,
        steps_per_update=4,
        num_envs=2,
        eval_steps=2,
        learning_rate=0.02,
    )


def values(run, name):
    return [value for _, value in run.metrics()[name]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"mode": "rollouts"},
        {"mode": "rollouts", "gamma": 0.0, "weighting": "em", "proposal": "state", "max_ratio": 2},
        {"weighting": "top-k", "scorer": "base", "reward": "exact", "view": "both"},
        {"calls_only": True, "length_penalty": 0.1, "kl_coeff": 0.1, "max_turns": 1},
    ],
)
def test_training_raises_the_held_out_likelihood(lm, tmp_path, settings, changes):
    run = train_actprm(lm, LOGS, tmp_path, settings=settings.replace(**changes))
    before, after = values(run, "validation/likelihood_state")
    assert after > 1.2 * before
    assert values(run, "train/steps") == [4] * 4
    assert all(0 < count["computed"] < count["unshared"] for count in run.record["tokens"].values())
    assert (values(run, "train/loss_kl")[-1] > 0) == ("kl_coeff" in changes)


@pytest.mark.slow
def test_a_curriculum_is_two_stages_and_works_without_lora(tmp_path, settings):
    lm = LanguageModel(tiny.model("llama"), tiny.tokenizer(), lora=0, context=tiny.CONTEXT)
    recipe = Recipe([settings.replace(updates=1), settings.replace(proposal="state", updates=3)])
    run = run_recipe(lm, LOGS, tmp_path, recipe=recipe)
    assert values(run, "train/hindsight_share") == [1, 0, 0, 0]
    assert (run.best / "model.safetensors").exists()


@pytest.mark.slow
def test_a_seed_reproduces_a_run_whose_folder_stands_alone(tmp_path, settings):
    models = [tiny.language_model(), tiny.language_model()]
    first = train_actprm(models[0], LOGS, tmp_path / "a", settings=settings)
    saved = Run(tmp_path / "a").settings()
    assert saved.examples == str(tmp_path / "a" / "examples.jsonl")
    second = train_actprm(models[1], LOGS, tmp_path / "b", settings=saved)
    torch.testing.assert_close(*(lm.trainable_parameters() for lm in models), rtol=0, atol=0)
    assert values(first, "train/loss_actprm") == values(second, "train/loss_actprm")


@pytest.mark.slow
def test_the_best_model_is_picked_by_success_and_not_by_fit(
    model_folder, tmp_path, settings, monkeypatch
):
    rates = iter([0.2, 0.9, 0.1, 0.5])
    monkeypatch.setattr(
        "torchrl_actprm.trainers.stages.base.play_validation",
        lambda *_: MetricsAndSamples({"success_rate": next(rates)}),
    )
    torch.manual_seed(0)
    lm = LanguageModel.from_pretrained(model_folder, lora=2, context=tiny.CONTEXT)
    settings = settings.replace(eval_every=1, env="babyai:GoToObj")
    run = train_actprm(lm, LOGS, tmp_path, settings=settings)
    likelihoods = values(run, "validation/likelihood_state")
    assert run.record["best"]["update"] == 2
    assert likelihoods[2] < 0.99 * likelihoods[4]
    for name, update in (("best", 2), ("final", 4)):
        saved = LanguageModel.from_pretrained(tmp_path / name)
        again = score_thoughts(saved, split_by_task(LOGS)[1], settings).metrics
        assert again["likelihood_state"] == pytest.approx(likelihoods[update], rel=1e-3)


@pytest.mark.slow
def test_an_interrupted_run_keeps_what_it_learned(model_folder, tmp_path, settings):
    lm = LanguageModel.from_pretrained(model_folder, lora=2, context=tiny.CONTEXT)

    def interrupt(module, inputs):
        if lm.version == 2 and torch.is_grad_enabled():
            raise KeyboardInterrupt

    lm.model.get_input_embeddings().register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        train_actprm(lm, LOGS, tmp_path, settings=settings)
    run = Run(tmp_path)
    assert (run.record["updates"], run.record["finished"]) == (2, False)
    saved = LanguageModel.from_pretrained(run.best)
    torch.testing.assert_close(saved.trainable_parameters(), lm.trainable_parameters())


@pytest.mark.slow
def test_long_episodes_are_windowed_and_not_dropped(tmp_path, settings):
    lm = tiny.language_model(context=replace(tiny.CONTEXT, max_tokens=330))
    whole = settings.replace(updates=1, steps_per_update=20, num_envs=1, held_out=0)
    run = train_actprm(lm, [tiny.episode("a", 20)], tmp_path, settings=whole)
    assert values(run, "train/steps") == [20]
    assert run.record["context"]["windowed"] > 10
    assert run.record["best"]["picked_by"] == "latest"


def test_a_time_limit_of_zero_stops_after_one_update(lm, tmp_path, settings):
    run = train_actprm(lm, LOGS, tmp_path, settings=settings.replace(time_limit=0.0))
    assert (run.record["updates"], run.record["finished"]) == (1, True)


@pytest.mark.slow
def test_flat_rewards_and_a_forgetful_template_are_warned_of(tmp_path, settings):
    flat = settings.replace(temperature=0.0, updates=6, steps_per_update=1)
    with pytest.warns(ActPRMWarning) as caught:
        train_actprm(tiny.language_model(template="qwen3"), LOGS, tmp_path, settings=flat)
    messages = [str(warning.message) for warning in caught if warning.category is ActPRMWarning]
    assert len(set(messages)) == len(messages)
    assert "drops past thoughts" in messages[0]
    assert "all but equal rewards" in messages[1]


@pytest.mark.parametrize("context", [{"keep_thoughts": False}, {"history": 0}])
def test_credit_for_later_actions_needs_thoughts_in_the_context(tmp_path, settings, context):
    lm = tiny.language_model(context=replace(tiny.CONTEXT, **context))
    with pytest.raises(ActPRMError, match="set gamma to 0"):
        train_actprm(lm, LOGS, tmp_path, settings=settings.replace(mode="rollouts"))
    assert not any(tmp_path.iterdir())


def test_a_newer_run_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(ActPRMError, match="upgrade"):
        Run(tmp_path)


def test_relabel_adds_thoughts_and_changes_nothing_else(lm):
    greeted = Episode((Message("assistant", "Hello."), *tiny.episode("g", 1).messages[1:]))
    logs = [
        tiny.episode("a", 4, calls=True),
        Episode((Message("user", "unanswered"),)),
        greeted,
        *LOGS[:2],
    ]
    found = relabel(logs, *tiny.policy(lm, proposal="hindsight"), num_envs=2)
    assert found == relabel(logs, *tiny.policy(lm, proposal="hindsight"), num_envs=1)
    assert [sum(m.thought is not None for m in e.messages) for e in found] == [4, 0, 1, 2, 2]
    assert [
        replace(e, messages=tuple(replace(m, thought=None) for m in e.messages)) for e in found
    ] == logs


def test_thought_metrics():
    thoughts = [
        Thought(text="a b c a b c", sampled=(1,) * 6, capped=True),
        Thought(text="A b c", sampled=(1, 1)),
    ]
    assert thought_metrics(thoughts) == {
        "thought_length": 4,
        "thought_capped": 0.5,
        "thought_diversity": 3 / 4,
        "thought_repetition": 1 / 8,
    }


@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from("xy")), max_size=8))
def test_sameness_is_the_share_of_agreeing_pairs_across_states(seen):
    pairs = [(Conversation((Message("user", s),)), Thought(text=t)) for s, t in seen]
    agree = [one[1] == other[1] for one, other in combinations(seen, 2) if one[0] != other[0]]
    assert sameness(pairs) == pytest.approx({"thought_sameness": fmean(agree)} if agree else {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "capped", "sign"),
    [
        ("I go on", False, "the very same thought"),
        ("{n} " + "go on " * 9, False, "repeat themselves"),
        ("thought {n}", True, "run into the limit"),
        ("thought {n}", False, None),
    ],
)
def test_each_sign_of_collapse_is_warned_of_once(
    lm, tmp_path, settings, recwarn, monkeypatch, text, capped, sign
):
    read, numbers = lm.chat.read_thought, count()
    monkeypatch.setattr(
        lm.chat,
        "read_thought",
        lambda *a, **k: replace(read(*a, **k), text=text.format(n=next(numbers)), capped=capped),
    )
    train_actprm(
        lm, LOGS, tmp_path, settings=settings.replace(updates=7, proposal="state", held_out=0)
    )
    said = [str(w.message) for w in recwarn if "by update" in str(w.message)]
    assert [sign in each for each in said if "equal rewards" not in each] == [True] * bool(sign)


@pytest.mark.slow
def test_patience_stops_a_run_whose_validations_gain_nothing(lm, tmp_path, settings, monkeypatch):
    figures = iter([0.1, 0.3, 0.2, 0.4, 0.4, 0.1, 0.9])
    monkeypatch.setattr(
        "torchrl_actprm.trainers.stages.actprm.score_thoughts",
        lambda *_, **__: MetricsAndSamples({"likelihood_state": next(figures), "steps": 100}),
    )
    patient = settings.replace(updates=9, eval_every=1, patience=2, proposal="state")
    record = train_actprm(lm, LOGS, tmp_path / "a", settings=patient).record
    assert (record["updates"], record["stopped_early"], record["best"]["update"]) == (5, True, 4)
    with pytest.raises(ActPRMError, match="something to validate on"):
        train_actprm(lm, LOGS, tmp_path / "b", settings=patient.replace(held_out=0))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["bandit", "rollouts"])
def test_a_run_is_one_pass_by_default(lm, tmp_path, settings, mode):
    logs = [tiny.episode(name, 6) for name in "ab"]
    one_pass = settings.replace(mode=mode, updates=None, num_envs=None, held_out=0)
    assert sum(values(train_actprm(lm, logs, tmp_path, settings=one_pass), "train/steps")) == 12


def test_bad_actions_are_found_before_any_work(lm, tmp_path, settings):
    def with_action(text):
        return [
            *LOGS,
            replace(LOGS[0], id="z", messages=(*LOGS[0].messages, Message("assistant", text))),
        ]

    with pytest.raises(ActPRMError, match="episode 'z', whose message 7 takes 5001 tokens"):
        train_actprm(lm, with_action("x" * 5000), tmp_path, settings=settings)
    with pytest.raises(ActPRMError, match="episode 'z'"):
        relabel(with_action("x" * 5000), *tiny.policy(lm))
    assert lm.tokens["inference"].computed == 0
    with pytest.warns(ActPRMWarning, match="1 actions hold <think>"):
        relabel(with_action("<think>why</think>yes")[-1:], *tiny.policy(lm))
