"""The mixed levels of BabyAI-Text (Carta et al., 2023).

A train mission names no held-out target, and a test mission names no other. Each seed has its own
kind of mission, of five.
"""

import random
from itertools import product
from typing import Any

from minigrid.core.constants import COLOR_NAMES
from minigrid.envs.babyai.core import verifier
from minigrid.envs.babyai.core.roomgrid_level import RoomGridLevel

MIXED_LEVELS = ("MixedTrainLocal", "MixedTestLocal")
_HELD_OUT = {"yellow box", "red key", "red door", "green ball", "grey door"}
_KINDS = ("go to", "pick up", "open", "put next", "pick up, then go to")
_DISTRACTORS = 8


class _MixedLevel(RoomGridLevel):
    def __init__(self, kind: str, *, test: bool) -> None:
        self._kind, self._test = kind, test
        super().__init__(room_size=8, num_rows=1, num_cols=2 if kind == "open" else 1)

    def _allowed(self, *types: str) -> list[tuple[str, str]]:
        pairs = product(types, COLOR_NAMES)
        return [(t, color) for t, color in pairs if (f"{color} {t}" in _HELD_OUT) == self._test]

    def _locked_door(self, room: int) -> Any:
        _, color = self._rand_elem(self._allowed("door"))
        self.add_door(0, 0, 0, color=color, locked=True)
        self.add_object(room, 0, "key", color)
        named = self._test or self._rand_bool()
        return verifier.OpenInstr(verifier.ObjDesc("door", color if named else None))

    def _errand(self) -> Any:
        count = 1 if self._kind in ("go to", "pick up") else 2
        targets = self._rand_subset(self._allowed("ball", "box", "key"), count)
        for target in targets:
            self.add_object(0, 0, *target)
        first, last = verifier.ObjDesc(*targets[0]), verifier.ObjDesc(*targets[-1])
        if self._kind == "put next":
            return verifier.PutNextInstr(first, last)
        take, go = verifier.PickupInstr(first), verifier.GoToInstr(last)
        if count == 1:
            return go if self._kind == "go to" else take
        if self._rand_bool():
            return verifier.BeforeInstr(take, go)
        return verifier.AfterInstr(go, take)

    def gen_mission(self) -> None:
        room = self._rand_int(0, self.num_cols)
        self.instrs = self._locked_door(room) if self._kind == "open" else self._errand()
        self.add_distractors(room, 0, num_distractors=_DISTRACTORS, all_unique=False)
        self.place_agent(room, 0)
        self.check_objs_reachable()


def mixed_level(name: str, seed: int) -> Any:
    return _MixedLevel(random.Random(seed).choice(_KINDS), test=name == "MixedTestLocal")
