"""Which turns are trained on: not those that a log masks, nor those that were cut short."""

import re
from functools import lru_cache
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.parsing.columns import number_of, snake_case
from torchrl_actprm.data.parsing.findings import Findings
from torchrl_actprm.data.values import Record, first_of

_CANONICAL_MASKS = ("loss", "weight")
MASKS = (*_CANONICAL_MASKS, "train", "training", "loss_weight", "loss_scale")
_MASK = re.compile(r"(\w+_)?(masks?|masked|train(able|ed|ing)?|loss|weights?|ignored?)(_\w+)?")
CUT_SHORT = "replies were cut short by a token limit, a filter or an error, and are only context"
# Where a message or a response says why the model stopped, and the reasons that mean too early.
_ENDS = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_HOLDERS = ["choices.0", "candidates.0", "response_metadata", "kwargs.response_metadata"]
_HOLDERS += ["data.response_metadata"]
_REASONS = (*_ENDS, *(f"{h}.{end}" for h in _HOLDERS for end in _ENDS), "incomplete_details.reason")
_END_FIELDS = {"is_truncated", "status", *(path.partition(".")[0] for path in _REASONS)}
_TOO_EARLY = re.compile(
    r"(model_)?length|max_(output_)?tokens|model_context_window_exceeded|content_filter(ed)?|"
    r"safety|recitation|prohibited_content|malformed_function_call|error|aborted"
)


def is_cut_short(record: Any) -> bool:
    """Whether this message, or the reply that this response holds, ended before its time."""
    if not isinstance(record, dict) or _END_FIELDS.isdisjoint(record):
        return False
    is_incomplete = "type" in record and record.get("status") == "incomplete"
    reason = snake_case(str(first_of(record, *_REASONS)))
    return is_incomplete or record.get("is_truncated") is True or bool(_TOO_EARLY.fullmatch(reason))


def cut_mark(response: Any) -> Record:
    """The field by which a message says what its response did, if that was cut short."""
    return {"finish_reason": "length"} if is_cut_short(response) else {}


@lru_cache(maxsize=1024)
def looks_like_mask(key: str) -> bool:
    return _MASK.fullmatch(snake_case(key)) is not None


def note_masks(message: Record, found: Findings) -> None:
    """Name a turn's masks that are not obeyed. A ``mask`` may mark what is kept or what is not."""
    for key in filter(looks_like_mask, message if message["role"] == "assistant" else ()):
        mark = number_of(message[key]) if key in MASKS else None
        if mark is None and message[key] not in (None, ""):
            found.notes[f"turns have {key!r}, which may be a loss mask and was not used"] += 1
        elif mark not in (None, 0, 1):
            found.notes[f"turns have a {key!r} other than 0 or 1, and count in full"] += 1


def take_mask(message: Record) -> bool:
    """Whether a turn is trained on. ``loss`` and ``weight``, which we write, are removed."""
    marks = [number_of(message[key]) for key in MASKS if key in message]
    for key in _CANONICAL_MASKS:
        if (mark := message.pop(key, None)) not in (None, "") and number_of(mark) not in (0, 1):
            raise ActPRMError(f"{key!r} should be a whole number, 0 or 1, but is {mark!r}")
    return 0 not in marks
