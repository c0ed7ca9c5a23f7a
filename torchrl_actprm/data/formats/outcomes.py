"""An episode's outcome and a turn's loss mask, under the names that data sets give them."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.columns import find, plain
from torchrl_actprm.data.formats.findings import Findings
from torchrl_actprm.data.values import Record, embedded, expect, without

TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
VERDICTS = ("success", "resolved", "is_resolved", "is_success", "label", "kto_tag")
_OURS = ("loss", "weight")
MASKS = (*_OURS, "train", "training", "loss_weight", "loss_scale")
# The objects in which harnesses keep their verdicts.
_HOLDERS = {"reward_info", "rewards", "report", "test_result", "verifier_result", "result"}
_HOLDERS |= {"info", "metadata", "meta", "extra", "extra_info", "metrics", "final_metrics"}
_HOLDERS |= {"eval", "evaluation", "outcome"}
_TOTALS = ("reward", "total", "value", "score", "success", "resolved")
_OUTCOME = re.compile(
    r"(\w+_)?(rewards?|scores?|success(ful)?|succeeded|(un)?resolved|solved|pass(ed)?|failed|won|"
    r"correct|outcome|verdict|grade|rating|label|csat|accuracy|exit_status|return)"
)
_MASK = re.compile(r"(\w+_)?(masks?|masked|train(able|ed|ing)?|loss|weights?|ignored?)(_\w+)?")


def number_of(value: Any) -> float | None:
    """A number, or true or false, quoted or not. ``None`` for anything else."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    try:
        return TRUTHS[text] if (text := value.strip().lower()) in TRUTHS else float(text)
    except ValueError:
        return None


def _strict(value: Any, key: str) -> float | None:
    if (number := number_of(value)) is None and value not in (None, ""):
        expect(value, repr(key), float, bool)
    return number


def looks_like_outcome(key: str) -> bool:
    return _OUTCOME.fullmatch(plain(key)) is not None


@lru_cache(maxsize=1024)
def _looks_like_mask(key: str) -> bool:
    return _MASK.fullmatch(plain(key)) is not None


def _outcome_fields(record: Record, path: str = "") -> Iterator[tuple[str, str, Any]]:
    """The path, the name and the value of whatever may be an outcome, outermost first."""
    inner = {}
    for key, value in record.items():
        if path.count(".") < 3 and plain(key) in _HOLDERS and isinstance(embedded(value), dict):
            inner[f"{path}{key}."] = embedded(value)
        elif value not in (None, "", [], {}) and (looks_like_outcome(key) or key in VERDICTS):
            yield path + key, plain(key), value
    for prefix, fields in inner.items():
        yield from _outcome_fields(fields, prefix)


def _at_path(record: Any, path: str) -> Any:
    if isinstance(record := embedded(record), dict):
        if (key := find(record, path, ())) is not None:
            return record[key]
        head, _, rest = path.partition(".")
        if rest and (key := find(record, head, ())) is not None:
            return _at_path(record[key], rest)
    return None


def _total(parts: Record) -> Any:
    if not (totals := [parts[key] for key in _TOTALS if key in parts]) and len(parts) > 1:
        raise ActPRMError(f"'reward' has the parts {sorted(parts)}; name one with --reward-column")
    return next(iter(totals or parts.values()), None)


def with_outcome(record: Record, found: Findings) -> Record:
    """The record with a number or ``None`` as its ``reward``. What stood for it stays there."""
    logged = embedded(record.get("reward"))
    details = {"reward_details": logged} if isinstance(logged, dict) else {}
    if (named := found.options.reward) is not None:
        if (reward := _strict(_at_path(record, named), named)) is not None:
            return record | details | {"reward": reward}
        found.notes[f"episodes have no {named!r}, which --reward-column names"] += 1
    reward = _strict(_total(logged) if details else logged, "reward")
    reward = _strict(record.get("success"), "success") if reward is None else reward
    fields = [field for field in _outcome_fields(record) if field[0] != "reward"]
    for wanted in ("reward", *VERDICTS) if reward is None else ():
        for path, name, value in fields:
            # A label of 0 or 1 may as well name a class.
            is_class = name == "label" and ("." in path or str(value).lower() not in TRUTHS)
            if reward is None and name == wanted and not is_class:
                reward = number_of(value)
                found.rewrites[f"episodes took their outcome from {path!r}"] += reward is not None
    for path, name, value in fields:
        if path == "success" and isinstance(value, bool):  # It decides, whatever the reward.
            continue
        disagrees = (number := number_of(value)) is not None and name in VERDICTS
        if reward is None or (disagrees and number is not None and (number > 0) != (reward > 0)):
            found.notes[
                f"episodes have {path!r}, which may be an outcome and was not used; "
                "see --reward-column"
            ] += 1
    for key in filter(_looks_like_mask, record):
        found.notes[f"episodes have {key!r}, which may be a loss mask and was not used"] += 1
    return without(record, "reward") | details | ({} if reward is None else {"reward": reward})


def note_masks(message: Record, found: Findings) -> None:
    """Name a turn's masks that are not obeyed. A ``mask`` may mark what is kept or what is not."""
    for key in filter(_looks_like_mask, message if message["role"] == "assistant" else ()):
        mark = number_of(message[key]) if key in MASKS else None
        if mark is None and message[key] not in (None, ""):
            found.notes[f"turns have {key!r}, which may be a loss mask and was not used"] += 1
        elif mark not in (None, 0, 1):
            found.notes[f"turns have a {key!r} other than 0 or 1, and count in full"] += 1


def take_mask(message: Record) -> bool:
    """Whether a turn is trained on. ``loss`` and ``weight``, which we write, are removed."""
    if not (marks := [number_of(message[key]) for key in MASKS if key in message]):
        return True
    for key in _OURS:
        if (mark := _strict(message.pop(key, None), key)) not in (None, 0, 1):
            raise ActPRMError(f"{key!r} should be a whole number, 0 or 1, but is {mark}")
    return 0 not in marks
