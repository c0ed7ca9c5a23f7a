"""The tools of a Model Context Protocol server, as a world."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from torchrl_actprm._errors import require
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.values import dumps
from torchrl_actprm.worlds.base import WorldError
from torchrl_actprm.worlds.moves import tool_schema
from torchrl_actprm.worlds.tools import DescribedTool, ToolTask, ToolWorld, User


class ToolError(Exception):
    """The server's answer to a call that it refused or could not carry out."""


def _text(block: Any) -> str:
    content = getattr(block, "resource", block)
    if (text := getattr(content, "text", None)) is not None:
        return text
    facts = [getattr(content, name, None) for name in ("name", "uri", "description")]
    return f"[{block.type}: {', '.join(map(str, filter(None, facts))) or 'left out'}]"


class MCPWorld(ToolWorld):
    """A :class:`ToolWorld` whose tools come from an MCP server. It needs the ``mcp`` extra.

    Each episode connects anew, so a server that is given as a command starts afresh. An error of a
    tool is shown to the agent. A server that fails, dies or hangs is a fault.

    Args:
        make_task: makes the task of a seed. It is also given the server's tools by name, as
            functions that take keywords and return text. Use them to prepare the task and in its
            check, and list in the task those that the agent may call.
        server: what ``mcp.Client`` takes, such as a URL or a ``StdioServerParameters``. Or a
            function that makes one from the seed, to give each episode a state of its own.
        user: as in :class:`ToolWorld`.
        replayable: as in :class:`ToolWorld`.

    Examples:
        >>> from torchrl_actprm.worlds import MCPWorld, ToolTask
        >>> def task(seed, tools):
        ...     return ToolTask("Add 2 and 3.", tools=[tools["add"]], check=lambda r: r == "5")
        >>> MCPWorld(task, server="http://localhost:8000/mcp").max_turns
        30
    """

    def __init__(
        self,
        make_task: Callable[[int, Mapping[str, Callable[..., str]]], ToolTask],
        *,
        server: Any,
        user: User | None = None,
        replayable: bool = False,
    ) -> None:
        require("mcp")
        super().__init__(
            lambda seed: make_task(seed, self._served), user=user, replayable=replayable
        )
        self._server, self._connection = server, ExitStack()

    def _listed(self) -> Iterator[Any]:
        cursor = None
        while True:
            page = self._portal.call(partial(self._client.list_tools, cursor=cursor))
            yield from page.tools
            if (cursor := page.next_cursor) is None:
                return

    def _ask(self, name: str, /, **arguments: Any) -> str:
        from mcp import MCPError, types

        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except Exception as error:
            # Only this code blames the call. An HTTP failure comes as any of several others.
            if isinstance(error, MCPError) and error.code == types.INVALID_PARAMS:
                raise ToolError(error.message) from error
            raise WorldError(f"the MCP server failed in {name}: {error!r}") from error
        text = "\n".join(map(_text, result.content))
        if not text and result.structured_content is not None:
            text = dumps(result.structured_content)
        if result.is_error:
            raise ToolError(text)
        return text

    def reset(self, task: int) -> Conversation:
        from anyio.from_thread import start_blocking_portal
        from mcp import Client

        self.close()
        client = Client(self._server(task) if callable(self._server) else self._server)
        self._portal = self._connection.enter_context(start_blocking_portal())
        self._client = self._connection.enter_context(
            self._portal.wrap_async_context_manager(client)
        )
        self._served = {
            tool.name: DescribedTool(
                tool.name,
                tool_schema(tool.name, tool.description or "", tool.input_schema),
                partial(self._ask, tool.name),
            )
            for tool in self._listed()
        }
        return super().reset(task)

    def close(self) -> None:
        self._connection.close()
