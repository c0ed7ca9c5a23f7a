"""A checker's results, which ``--outcomes`` joins to the episodes by id."""

from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.files import read_records
from torchrl_actprm.data.parsing.columns import episode_names, find, id_text, snake_case
from torchrl_actprm.data.parsing.outcomes import VERDICTS, reward_of
from torchrl_actprm.data.values import Record, expect, without

_OUTCOMES = (*VERDICTS, "passed", "reward", "score", "outcome", "result", "verdict", "status")


def _id_column(header: Any) -> str | None:
    sessions = map(snake_case, episode_names(header))
    return find(header, None, ("id", *sessions, "instance_id", "task_id"))


def _outcome(result: Any) -> float | None:
    if not isinstance(result, dict):
        return reward_of(result, "outcome")
    if (name := next(iter(result)) if len(result) == 1 else find(result, None, _OUTCOMES)) is None:
        raise ActPRMError(f"a result needs a 'success' or a 'reward', but has {list(result)}")
    return reward_of(result[name], name)


def read_outcomes(path: str) -> Record:
    """Rows of an id and an outcome, in JSON or a table, or one object of outcomes by id."""
    outcomes: Record = {}

    def add(row: Any) -> None:
        key = _id_column(expect(row, "a result", dict))
        results = row if key is None else {id_text(row[key]): without(row, key)}
        for name, result in results.items():
            if outcomes.setdefault(name, outcome := _outcome(result)) != outcome:
                raise ActPRMError(f"it has two outcomes for {name!r}")

    read_records(path, add, lambda header: 2 if len(header) > 1 and _id_column(header) else 0)
    if set(outcomes.values()) <= {None}:
        raise ActPRMError(f"{path}: it holds no outcomes")
    return outcomes
