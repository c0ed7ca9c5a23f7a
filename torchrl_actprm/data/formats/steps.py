"""The Act-PRM authors' data sets, which have a row a step."""

from itertools import pairwise
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.formats.base import GroupedFormat
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import Record, as_list, embedded, expect, take

_NAMING = ("unique_data_sample_id", "generation_id")


class StepRows(GroupedFormat):
    """A data set's shards may divide an episode, so the reader keeps it open until it is whole."""

    name, label = "steps", "Act-PRM steps"

    def matches(self, record: Any) -> bool:
        needed = {"state", "action", "timestep", _NAMING[0]}
        return isinstance(record, dict) and needed <= record.keys()

    def piece(self, record: Record) -> tuple[str, Record]:
        task, generation = (take(dict(record), key, str, int) for key in _NAMING)
        if task is None:
            raise ActPRMError(f"a step needs {_NAMING[0]!r}, which names its task")
        return f"{task}/{0 if generation is None else generation}", record

    def group(self, name: str) -> "Steps":
        return Steps(name)


class Steps:
    """The rows of one episode, in any order.

    Only the first state is read: the later ones repeat the episode, with old observations hidden.
    """

    def __init__(self, name: str) -> None:
        self._name, self._rows = name, dict[int, Record]()
        self._first: int | None = None
        self._last: int | None = None

    def add(self, row: Record) -> None:
        row = dict(row)
        step = expect(take(row, "timestep", int), "'timestep'", int)
        if step in self._rows:
            raise ActPRMError(f"timestep {step} comes twice; give each try its own generation_id")
        self._rows[step] = row
        first = self._first = step if self._first is None else self._first
        if step != first:
            for key in ("state", "tools", "system_prompt"):
                self._rows[max(step, first)].pop(key, None)
            self._first = min(step, first)
        if take(row, "done", bool, int):
            self._last = step

    @property
    def complete(self) -> bool:
        return self._first == 0 and self._last == len(self._rows) - 1 == max(self._rows)

    def record(self, found: Findings) -> Record:
        steps = sorted(self._rows)
        for step, following in pairwise(steps):
            if following != step + 1:
                raise ActPRMError(f"timestep {step + 1} is missing")
        rows = [self._rows[step] for step in steps]
        messages = [*as_list(embedded(rows[0].get("state")))]
        for row in rows:
            messages += as_list(embedded(row["action"])) + as_list(embedded(row.get("next_obs")))
        found.notes["episodes have no step that is done"] += self._last is None
        returns = [take(row, "return_", int, float) for row in rows]
        return {
            "id": self._name,
            "task_id": rows[0][_NAMING[0]],
            # Whether each row has the episode's return, the rest of it, or a discounted share.
            "reward": max((each for each in returns if each is not None), key=abs, default=None),
            "messages": messages,
            **{key: rows[0].get(key) for key in ("tools", "system_prompt")},
        }
