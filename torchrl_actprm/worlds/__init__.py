"""Worlds: one game at a time, in plain Python. They import no torch, and so start quickly."""

from torchrl_actprm.worlds.base import Outcome, World, WorldError
from torchrl_actprm.worlds.mcp import MCPWorld
from torchrl_actprm.worlds.tools import ToolTask, ToolWorld

__all__ = ["MCPWorld", "Outcome", "ToolTask", "ToolWorld", "World", "WorldError"]
