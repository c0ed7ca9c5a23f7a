"""A checker's results, which ``--outcomes`` joins to the episodes by id."""

from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm.data.formats.columns import episode_names, find, id_text
from torchrl_actprm.data.formats.outcomes import VERDICTS, reward_of
from torchrl_actprm.data.sources import file_records
from torchrl_actprm.data.values import Record, expect, listed, without

_IDS = ("id", "instance_id", "task_id")
_OUTCOMES = (*VERDICTS, "passed", "reward", "score", "outcome", "result", "verdict", "status")


def _id_column(header: Any) -> str | None:
    return find(header, None, _IDS[:1]) or next(
        iter(episode_names(header)), find(header, None, _IDS)
    )


def _outcome(result: Any) -> float | None:
    if not isinstance(result, dict):
        return reward_of(result, "outcome")
    if (name := next(iter(result)) if len(result) == 1 else find(result, None, _OUTCOMES)) is None:
        raise ActPRMError(f"a result needs a 'success' or a 'reward', but has {list(result)}")
    return reward_of(result[name], name)


def read_outcomes(path: str) -> Record:
    """Rows of an id and an outcome, in JSON or a table, or one object of outcomes by id."""
    outcomes: Record = {}
    with at(path):
        for _, value in file_records(
            Path(path), lambda row: 2 if _id_column(row) and row[1:] else 0
        ):
            if isinstance(value, ActPRMError):
                raise value
            for row in [] if isinstance(value, tuple) else listed(value):
                key = _id_column(expect(row, "a result", dict))
                results = row if key is None else {id_text(row[key]): without(row, key)}
                for name, result in results.items():
                    if outcomes.setdefault(name, outcome := _outcome(result)) != outcome:
                        raise ActPRMError(f"it has two outcomes for {name!r}")
        if set(outcomes.values()) <= {None}:
            raise ActPRMError("it holds no outcomes")
    return outcomes
