"""The worker behind one row of an env: it calls a world without blocking, and restarts it."""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.worlds.base import Outcome, Parallel, check_messages
from torchrl_actprm.worlds.hosting.runners import (
    Fault,
    ProcessRunner,
    ThreadRunner,
    WorldCall,
    WorldRunner,
    start_thread,
)

_RUNNERS = {"none": WorldRunner, "threads": ThreadRunner, "processes": ProcessRunner}
_RETURNS = {"reset": Conversation, "step": Outcome, "expert": Message}
_START_SECONDS = 120  # At least: starting an interpreter is no sign of a hang.


class RestartingWorker:
    """Makes its world at the first call, and again at the first call after a fault."""

    def __init__(
        self, make_world: Callable[[], object], parallel: Parallel, timeout: float | None
    ) -> None:
        self._make_world, self._parallel, self._timeout = make_world, parallel, timeout
        self._runner: WorldRunner | None = None
        self._lock, self._closed = threading.RLock(), False

    def submit(self, request: WorldCall, *, ask_expert: bool = False) -> Future[tuple[Any, Any]]:
        """The answer and, if wanted, the expert's next action. Either may be a ``Fault``."""
        future: Future[tuple[Any, Any]] = Future()
        if self._parallel == "none":
            future.set_result(self._play(request, ask_expert))
        else:
            start_thread(self._fulfil, future, request, ask_expert)
        return future

    def _fulfil(
        self, future: Future[tuple[Any, Any]], request: WorldCall, ask_expert: bool
    ) -> None:
        try:
            future.set_result(self._play(request, ask_expert))
        except Exception as error:  # noqa: BLE001 - The future raises it again.
            future.set_exception(error)

    def _play(self, request: WorldCall, ask_expert: bool) -> tuple[Any, Any]:
        answer = self._call(request)
        ended = isinstance(answer, Outcome) and (answer.terminated or answer.truncated)
        goes_on = not ended and not isinstance(answer, Fault)
        return answer, self._call(("expert",)) if ask_expert and goes_on else None

    def _call(self, request: WorldCall) -> Any:
        with self._lock:
            if self._closed:
                return Fault("was closed")
            new = self._runner is None
            runner = self._runner = self._runner or _RUNNERS[self._parallel]()
        answer = None
        if new:
            patience = None if self._timeout is None else max(self._timeout, _START_SECONDS)
            answer = runner.call(("make", self._make_world), patience)
        if answer is None:
            answer = runner.call(request, self._timeout)
        if isinstance(answer, ActPRMError):
            raise answer
        method = request[0].removeprefix("last_")
        if isinstance(answer, Fault):
            if answer.broken:
                self._close_runner()
            return replace(answer, cause=f"its {method}() {answer.cause}")
        if not isinstance(answer, wanted := _RETURNS[method]):
            raise ActPRMError(
                f"a world's {method}() must return {wanted.__name__}, not {type(answer).__name__}"
            )
        if isinstance(answer, Conversation):
            check_messages("messages", answer.messages)
            check_messages("admissible", answer.admissible)
            if not answer.messages:
                raise ActPRMError("a world's reset() must return at least one message")
        return answer

    def _close_runner(self) -> object:
        with self._lock:
            runner, self._runner = self._runner, None
        return None if runner is None else runner.close()

    def close(self) -> None:
        self._closed = True
        if isinstance(problem := self._close_runner(), Fault):
            warnings.warn(f"a world's close() {problem.cause}", ActPRMWarning, stacklevel=2)
