"""An episode's outcome: what its log or a checker says, or else unknown."""

import json
import re
from collections.abc import Iterator
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.parsing.columns import TRUTHS, cell_number, last_key, number_of, snake_case
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import Record, embedded, expect, walk_fields, without

VERDICTS = ("success", "resolved", "is_resolved", "is_success")
_LABELS = ("label", "kto_tag")
_WORDED = ("outcome", "result", "verdict", "status")
_PASSES = "success successful succeeded pass passed resolved solved correct win won"
_FAILS = "fail failed failure error errored crashed timeout timed_out unresolved incorrect lost"
_WORDS = dict.fromkeys(_PASSES.split(), 1.0) | dict.fromkeys(_FAILS.split(), 0.0)
# The objects in which harnesses keep their verdicts.
_HOLDERS = {"reward_info", "rewards", "report", "test_result", "verifier_result", "result"}
_HOLDERS |= {"info", "metadata", "meta", "extra", "extra_info", "metrics", "final_metrics"}
_HOLDERS |= {"eval", "evaluation", "outcome"}
_TOTALS = ("reward", "total", "value", "score", "success", "resolved")
_OUTCOME = re.compile(
    r"(\w+_)?(rewards?|scores?|success(ful)?|succeeded|(un)?resolved|solved|pass(ed)?|failed|won|win|"
    r"correct|outcome|verdict|grade|rating|label|csat|accuracy|exit_status|return)|kto_tag"
)


def looks_like_outcome(key: str) -> bool:
    return _OUTCOME.fullmatch(snake_case(key)) is not None


def reward_of(value: Any, name: str) -> float | None:
    """A number, true or false, or a word such as "pass". An empty value is unknown."""
    if not isinstance(value, str):
        return expect(value, repr(name), int, float, bool, type(None))
    reward = (TRUTHS | _WORDS).get(snake_case(value), cell_number(value))
    if reward is None and value.strip():
        raise ActPRMError(f"{name!r} should be a number or a verdict, not {value!r}")
    return reward


def verdict_in_words(fields: Record) -> bool | None:
    """What a status or a result says. An error is a failure, unless one of those says otherwise."""
    stated = {snake_case(key): value for key, value in fields.items()}
    for value in (stated[key] for key in _WORDED if isinstance(stated.get(key), str)):
        if (word := _WORDS.get(snake_case(value[:20]))) is not None:
            return bool(word)
    error = stated.get("error") or stated.get("exception")
    return False if error and str(error).lower() not in ("none", "null", "false", "0") else None


def _success_flags(fields: Record) -> dict[str, bool]:
    stated = {key: number_of(value) for key, value in fields.items() if snake_case(key) in VERDICTS}
    return {key: bool(number) for key, number in stated.items() if number in (0, 1)}


def succeeded(episode: Episode, above: float | None = None) -> bool | None:
    """Whether an episode was won, or ``None`` if its log does not say.

    A field such as ``success`` decides. Without one, a win is a reward of at least 1, since less
    is partial credit. If ``above`` is given, a win is any reward above that.
    """
    if above is not None and episode.reward is not None:
        return episode.reward > above
    if flags := _success_flags(fields := json.loads(episode.extra)):
        return all(flags.values())
    return verdict_in_words(fields) if episode.reward is None else episode.reward >= 1


def with_reward(fields: Record, reward: float) -> Record:
    """The fields with the outcome that the user chose, and without those that contradict it."""
    wrong = (key for key, won in _success_flags(fields).items() if won != (reward >= 1))
    return without(fields, *wrong) | {"reward": reward}


def _outcome_fields(record: Record) -> Iterator[tuple[str, str, Any]]:
    """The path, the name and the value of whatever may be an outcome, outermost first."""
    for path, value in walk_fields({k: v for k, v in record.items() if k != "reward"}):
        name = last_key(path)
        is_holder = name in _HOLDERS and isinstance(embedded(value), dict)
        is_outcome = looks_like_outcome(name) and value not in (None, "", [], {})
        if is_outcome and not is_holder:
            yield path, name, value


def _total(parts: Record) -> Any:
    if not (totals := [parts[key] for key in _TOTALS if key in parts]) and len(parts) > 1:
        raise ActPRMError(f"'reward' has the parts {sorted(parts)}; name one with --reward-column")
    return next(iter(totals or parts.values()), None)


def with_outcome(record: Record, found: Findings) -> Record:
    """The record with its outcome, if it has one, as ``reward``. What stood for it stays there."""
    logged = embedded(record.get("reward"))
    details = {"reward_details": logged} if isinstance(logged, dict) else {}
    named = found.options.named(record, "reward").get("reward")
    if (reward := reward_of(named, str(found.options.columns.reward))) is not None:
        return with_reward(record | details, reward)
    reward = reward_of(_total(logged) if details else logged, "reward")
    reward = reward_of(record.get("success"), "success") if reward is None else reward
    fields = list(_outcome_fields(record))
    for wanted in ("reward", *VERDICTS, *_LABELS):
        for path, name, value in fields:
            # A label of 0 or 1 may as well name a class.
            is_class = name == "label" and ("." in path or str(value).lower() not in TRUTHS)
            is_held = _HOLDERS.issuperset(map(snake_case, path.split(".")[:-1]))
            if reward is None and name == wanted and is_held and not is_class:
                reward = number_of(value)
                found.rewrites[f"episodes took their outcome from {path!r}"] += reward is not None
    worded = verdict_in_words(record)
    if reward is None and worded is False:
        found.rewrites["episodes failed, by their status, result or error"] += 1
        reward = 0.0
    for path, name, value in fields:
        is_verdict = name in (*VERDICTS, *_LABELS) and path not in VERDICTS
        number = number_of(value) if is_verdict else None
        unused = reward is None and not (worded and name in _WORDED)
        if unused or (number is not None and reward is not None and (number > 0) != (reward >= 1)):
            note = f"episodes have {path!r}, which may be an outcome and was not used"
            found.notes[f"{note}; see --reward-column"] += 1
    return without(record, "reward") | details | ({} if reward is None else {"reward": reward})
