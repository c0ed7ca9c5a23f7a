"""Conversations, replies and logs. Nothing here knows of tensors or models."""

from torchrl_actprm.data.context import Context
from torchrl_actprm.data.conversation import Conversation, Episode, Message, ReplyLimits, ToolCall
from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.formats.registry import register_format
from torchrl_actprm.data.logs import read_logs, write_logs
from torchrl_actprm.data.parsing.columns import Columns
from torchrl_actprm.data.reader import LogReader
from torchrl_actprm.data.reply import Candidates, Reply, Thought
from torchrl_actprm.data.splits import split_by_task, successful
from torchrl_actprm.data.worked_examples import WorkedExample, read_examples

__all__ = [
    "Candidates",
    "Columns",
    "Context",
    "Conversation",
    "Episode",
    "LogFormat",
    "LogReader",
    "Message",
    "Reply",
    "ReplyLimits",
    "Thought",
    "ToolCall",
    "WorkedExample",
    "read_examples",
    "read_logs",
    "register_format",
    "split_by_task",
    "successful",
    "write_logs",
]
