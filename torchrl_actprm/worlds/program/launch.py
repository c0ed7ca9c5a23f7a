"""One episode's run of a program: as a process, or as a function in a thread.

Either is a coroutine on the endpoint's event loop, and ends early once ``stop`` is set.
"""

import asyncio
import inspect
import os
import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from subprocess import PIPE
from typing import Any

import openai

from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._supervisor import SUPERVISED
from torchrl_actprm.worlds.hosting.runners import start_thread

_KEPT_BYTES = 2**16
_SEEDS = 2**31
_SUPERVISOR_SECONDS = 15


@dataclass(frozen=True)
class Ending:
    """How a run ended.

    Args:
        result: the last line of a process's stdout, or what a function returned.
        failure: what went wrong, if anything.
        stderr: the end of a process's stderr, or a function's traceback.
    """

    result: object = None
    failure: str | None = None
    stderr: str = ""


def environment(url: str, key: str, task: str | int) -> dict[str, str]:
    """Our own variables, with those that lead a program to the endpoint."""
    variables = {name: value for name, value in os.environ.items() if name != "ACTPRM_TASK"}
    direct = variables.get("no_proxy") or variables.get("NO_PROXY")
    variables["no_proxy"] = variables["NO_PROXY"] = f"{direct},127.0.0.1" if direct else "127.0.0.1"
    variables |= dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), url)  # LangChain reads both.
    variables["OPENAI_API_KEY"] = key
    variables["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # It would upload each episode with that key.
    if isinstance(task, int):
        return variables | {"ACTPRM_SEED": str(task)}
    return variables | {"ACTPRM_TASK": task, "ACTPRM_SEED": str(derive_seed(task) % _SEEDS)}


async def _tail(stream: Any) -> str:
    kept = b""
    while chunk := await stream.read(_KEPT_BYTES):
        kept = (kept + chunk)[-_KEPT_BYTES:]
    return kept.decode(errors="replace")


async def run_process(
    command: Sequence[str], variables: Mapping[str, str], stop: asyncio.Event
) -> Ending:
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), PIPE)
    process: Any = await asyncio.create_subprocess_exec(
        *SUPERVISED, *command, env=variables, start_new_session=True, **pipes
    )

    async def end_when_stopped() -> None:
        await stop.wait()
        process.stdin.close()
        await asyncio.sleep(_SUPERVISOR_SECONDS)
        with suppress(ProcessLookupError):  # Something has killed the supervisor itself.
            os.killpg(process.pid, signal.SIGKILL)

    ending = asyncio.ensure_future(end_when_stopped())
    stdout, stderr = await asyncio.gather(_tail(process.stdout), _tail(process.stderr))
    status = await process.wait()
    ending.cancel()
    failure = f"exited with status {status}" if status else None
    return Ending(stdout.strip().rpartition("\n")[2], failure, stderr)


async def run_function(
    function: Callable[..., Any], url: str, key: str, task: str | int, stop: asyncio.Event
) -> Ending:
    """An ``async`` function has a loop of its own, so that a blocking tool delays no other row."""
    ended, stopped = Future[Ending](), Future[None]()
    ended.set_running_or_notify_cancel()
    # Loopback needs no proxy, and no certificates, which are slow to load.
    direct: dict[str, Any] = {"verify": False, "trust_env": False}

    async def play_async() -> Any:
        http = openai.DefaultAsyncHttpxClient(**direct)
        async with openai.AsyncOpenAI(base_url=url, api_key=key, http_client=http) as client:
            playing = asyncio.ensure_future(function(client, task))
            asyncio.wrap_future(stopped).add_done_callback(lambda _: playing.cancel())
            return await playing

    def play() -> None:
        try:
            if inspect.iscoroutinefunction(function):
                result = asyncio.run(play_async())
            else:
                http = openai.DefaultHttpxClient(**direct)
                with openai.OpenAI(base_url=url, api_key=key, http_client=http) as client:
                    result = function(client, task)
            ended.set_result(Ending(result))
        except BaseException:  # noqa: BLE001 - The env reports each fault.
            ended.set_result(Ending(failure="raised an error", stderr=traceback.format_exc()))

    start_thread(play)
    waits: list[asyncio.Future[Any]] = [
        asyncio.wrap_future(ended),
        asyncio.ensure_future(stop.wait()),
    ]
    await asyncio.wait(waits, return_when="FIRST_COMPLETED")
    waits[1].cancel()
    if ended.done():
        return ended.result()
    stopped.set_result(None)
    return Ending(failure="was stopped")
