"""Conversations and TensorDicts as plain containers, which load without unpickling.

The stored names below, and the fields of their classes, are part of the checkpoint's format.
"""

from dataclasses import fields
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase, is_non_tensor
from torch import Tensor

from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation, Message, ReplyLimits, ToolCall
from torchrl_actprm.data.reply import Candidates, Reply, Thought
from torchrl_actprm.envs.snapshot import EpisodeSnapshot

_CLASSES: dict[str, Any] = {
    "Candidates": Candidates,
    "Conversation": Conversation,
    "Message": Message,
    "Place": EpisodeSnapshot,
    "Reply": Reply,
    "ReplyLimits": ReplyLimits,
    "Thought": Thought,
    "ToolCall": ToolCall,
}
_STORED_NAMES = {kind: name for name, kind in _CLASSES.items()}
_KIND = "$"


def pack(value: Any) -> Any:
    if isinstance(value, TensorDictBase):
        entries = {key: value.get(key) for key in value.keys()}  # noqa: SIM118
        objects = {key: get_objects(value, key) for key, e in entries.items() if is_non_tensor(e)}
        rest = {key: entry.clone() for key, entry in entries.items() if key not in objects}
        return pack(
            {_KIND: "TensorDict", "shape": list(value.shape), "objects": objects, "rest": rest}
        )
    if type(value) in _STORED_NAMES:
        parts = {field.name: pack(getattr(value, field.name)) for field in fields(value)}
        return {_KIND: _STORED_NAMES[type(value)]} | parts
    if isinstance(value, dict):
        return {key: pack(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(pack, value))
    if value is None or isinstance(value, Tensor):
        return value
    plain = value.item() if isinstance(value, np.generic) else value
    for kind in (bool, int, float, str):  # A subclass, such as an enum, would be pickled as such.
        if isinstance(plain, kind):
            return str.__str__(plain) if kind is str else kind(plain)
    raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")


def unpack(value: Any) -> Any:
    if not isinstance(value, dict):
        return type(value)(map(unpack, value)) if type(value) in (list, tuple) else value
    parts = {key: unpack(each) for key, each in value.items()}
    if (kind := parts.pop(_KIND, None)) == "TensorDict":
        objects = {
            key: stack_objects(each, parts["shape"]) for key, each in parts["objects"].items()
        }
        return TensorDict(parts["rest"] | objects, batch_size=parts["shape"])
    return parts if kind is None else _CLASSES[kind](**parts)
