"""A program as a world: each request is an observation, and the reward comes at its end."""

import asyncio
import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, SupportsFloat

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike, cache_folder, private_folder, write_whole
from torchrl_actprm._imports import import_callable
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.worlds.base import Outcome, Split, World, WorldError, split_of
from torchrl_actprm.worlds.program import launch
from torchrl_actprm.worlds.program.server import shared_server, without_secret
from torchrl_actprm.worlds.program.session import Session, Turn

Program = Sequence[str] | Callable[..., Any]  # A command, or a function.
_LONGEST_TASK = 100_000  # Bytes. Linux passes on no variable of over 128 KiB.
_QUOTED = 300  # Characters of a program's output that a warning shows.


def find_program(program: PathLike | Callable[..., Any]) -> Program:
    """The function itself, or the command that runs a file."""
    if callable(program):
        return program
    path, (module, _, function) = Path(program).absolute(), str(program).partition(":")
    if not path.is_file():
        usage = "a .py file, an executable or package.module:function"
        return import_callable(module, function, missing=f"there is no file {program}", usage=usage)
    if path.suffix == ".py":
        return [sys.executable, str(path)]
    if not os.access(path, os.X_OK):
        raise ActPRMError(f"{program} is neither a .py file nor executable; run chmod +x on it")
    return [str(path)]


def read_tasks(tasks: PathLike | Sequence[str]) -> list[str]:
    """The distinct tasks of a list, or of a file that has one a line."""
    if isinstance(tasks, str | os.PathLike):
        try:
            tasks = Path(tasks).read_text(encoding="utf-8-sig").split("\n")
        except (OSError, UnicodeError) as error:
            raise ActPRMError(f"cannot read the tasks in {tasks}: {error}") from error
    if not isinstance(tasks, Sequence):
        raise ActPRMError(f"tasks must be a file or a list of texts, not {tasks!r}")
    for number, task in enumerate(tasks, 1):
        if not isinstance(task, str) or "\0" in task or len(task.encode()) > _LONGEST_TASK:
            raise ActPRMError(
                f"task {number} must be a text of at most {_LONGEST_TASK:,} bytes, without a NUL; "
                "pass a longer one by its id or its file's name"
            )
    return list(dict.fromkeys(filter(None, map(str.strip, tasks))))


def read_result(result: object) -> tuple[float, bool | None] | None:
    """The reward and the success in a program's result, if it has a valid one."""
    if isinstance(result, str):
        with suppress(ValueError, RecursionError):
            result = json.loads(result.lower() if result in ("True", "False") else result)
    if isinstance(result, bool):
        return float(result), result
    fields = result if isinstance(result, Mapping) else {"reward": result}
    reward, success = fields.get("reward"), fields.get("success")
    if isinstance(reward, SupportsFloat) and math.isfinite(reward) and success in (None, 0, 1):
        return float(reward), None if success is None else bool(success)
    return None


def _fault(cause: str, stderr: str) -> WorldError:
    """An error that names the private file in which the program's stderr is kept."""
    if not (stderr := without_secret(stderr).strip()):
        return WorldError(without_secret(cause))
    private_folder(folder := cache_folder() / "stderr")
    name = hashlib.sha256(stderr.encode(errors="replace")).hexdigest()[:16]  # One file an error.
    with write_whole(path := folder / f"{name}.txt") as file:
        file.write(stderr + "\n")
    last = stderr.rpartition("\n")[2][:_QUOTED]
    return WorldError(f"{without_secret(cause)}; its stderr is in {path}, and ends: {last}")


class ProgramWorld(World):
    """Runs a program once for each episode. The arguments are those of ``ProgramEnv``.

    Unlike other worlds, it is given whole replies, whose lengths its responses state.
    """

    max_turns = 100
    ids_match_logs = True

    def __init__(
        self,
        program: Program,
        tasks: Sequence[str] | None,
        *,
        model: str | None,
        upstream: str,
        timeout: float | None,
    ) -> None:
        self._program, self._tasks, self._timeout = program, tasks, timeout
        self._model, self._upstream = model, upstream
        self._running: asyncio.Future[launch.Ending] | None = None
        self._interrupted = False

    def tasks(self, split: Split) -> Sequence[str] | None:
        if self._tasks is None:
            return None
        return [task for task in self._tasks if split in ("all", split_of(task))]

    def reset(self, task: str | int) -> Conversation:
        return shared_server().run(self._start(task))

    def step(self, action: Any) -> Outcome:
        return shared_server().run(self._answer(action))

    def last_step(self, action: Any) -> Outcome:
        outcome = self.step(action)
        self.close()
        return outcome

    def expert(self) -> Any:
        raise ActPRMError("a program has no expert; give --endpoint, --from or --model")

    def interrupt(self) -> None:
        self._interrupted = True
        shared_server().run(self._end())

    def close(self) -> None:
        if self._running is not None:
            shared_server().run(self._end())

    async def _start(self, task: str | int) -> Conversation:
        await self._end()
        if self._interrupted:
            raise WorldError("was closed")
        server, self._stop = shared_server(), asyncio.Event()
        self._session = session = Session(self._model, self._upstream)
        server.sessions[session.key] = session
        if callable(self._program):
            run = launch.run_function(self._program, server.url, session.key, task, self._stop)
        else:
            variables = launch.environment(server.url, session.key, task)
            run = launch.run_process(self._program, variables, self._stop)
        self._running = asyncio.ensure_future(run)
        if isinstance(event := await self._next(self._running), launch.Ending):
            wanted = "a model" if self._model is None else f"the model {self._model!r}"
            failure = event.failure or f"ended without a request for {wanted} at OPENAI_BASE_URL"
            raise _fault(f"failed, as the program {failure}", event.stderr)
        self._turn = event
        return event.observation

    async def _answer(self, reply: Reply) -> Outcome:
        if self._running is None:
            raise WorldError("was closed")
        message = self._session.answer(self._turn, reply)
        must_call = self._turn.observation.limits.tool_choice == "required"
        lacks_call = must_call and not message.tool_calls
        invalid = message.is_blank or lacks_call or self._turn.cut_by_policy(reply)
        if isinstance(event := await self._next(self._running), Turn):
            self._turn = event
            return Outcome(observation=event.observation, invalid=invalid)
        if event.failure is not None or (result := read_result(event.result)) is None:
            failure = event.failure or f"gave no reward, but {repr(event.result)[:_QUOTED]}"
            raise _fault(f"failed, as the program {failure}", event.stderr)
        return Outcome(
            observation=self._turn.observation.extended(message),
            reward=result[0],
            success=result[1],
            terminated=True,
            invalid=invalid,
        )

    async def _next(self, running: asyncio.Future[launch.Ending]) -> Turn | launch.Ending:
        """The program's next request or, once it has ended or been ended, how that went."""
        asked = asyncio.ensure_future(self._session.turns.get())
        either: list[asyncio.Future[Any]] = [asked, running]
        done, _ = await asyncio.wait(either, timeout=self._timeout, return_when="FIRST_COMPLETED")
        asked.cancel()
        event = asked.result() if asked in done else None
        if isinstance(event, Turn) and running not in done:
            return event
        await self._end()
        if isinstance(event, ActPRMError):
            raise event
        if self._interrupted:
            raise WorldError("was closed")
        if done:
            return running.result()
        failure = f"neither made a request nor ended in {self._timeout:g} s"
        return launch.Ending(failure=failure, stderr=running.result().stderr)

    async def _end(self) -> None:
        if self._running is not None:
            self._stop.set()
            await asyncio.wait([self._running])
            shared_server().sessions.pop(self._session.key, None)
            self._session.close()
            self._running = None
