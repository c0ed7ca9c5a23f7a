"""The choices that settings, flags and parts have in common. Help needs them without torch."""

from typing import Literal

Decoding = Literal["auto", "free", "admissible"]
RewardKind = Literal["mean", "exact", "joint"]
Rule = Literal["em", "raw", "centered", "top-k", "uniform"]
Views = Literal["state", "hindsight", "both"]
Quantize = Literal["none", "nf4", "int8"]
