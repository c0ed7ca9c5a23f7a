"""Where a world runs: in the caller's thread, in a thread of its own, or in a process.

A runner answers one call at a time. A world that raises, hangs or dies gives a ``Fault``.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import IO, Any

import cloudpickle

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.worlds.base import ExpertError, WorldError
from torchrl_actprm.worlds.gym import as_world

WorldCall = tuple[Any, ...]  # A method's name, and its arguments.
_CLOSE_SECONDS = 5


@dataclass(frozen=True)
class Fault:
    """Why a world gave no answer, and whether it must be replaced."""

    cause: str
    broken: bool = True


def start_thread(target: Callable[..., object], *arguments: object) -> None:
    """As a daemon, so that a hung world cannot keep the program from ending."""
    threading.Thread(target=target, args=arguments, daemon=True).start()


class WorldRunner:
    """Runs a world in the caller's thread, where nothing can time it out."""

    def __init__(self) -> None:
        self._world: Any = None

    def answer(self, request: WorldCall) -> Any:
        """A user's mistake is returned too, for the caller to raise."""
        method, *arguments = request
        try:
            if method == "make":
                self._world = as_world(arguments[0]())
            elif self._world is not None:
                return getattr(self._world, method)(*arguments)
        except ActPRMError as error:
            return error
        except ExpertError as error:
            return Fault(f"gave up: {error}", broken=method != "expert")
        except WorldError as error:
            return Fault(str(error))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - The env reports each fault.
            place = traceback.extract_tb(error.__traceback__)[-1]
            return Fault(f"raised {error!r} at {place.filename}:{place.lineno}")
        return None

    def call(self, request: WorldCall, timeout: float | None) -> Any:
        return self.answer(request)

    def close(self) -> Any:
        return self.call(("close",), _CLOSE_SECONDS)


class ThreadRunner(WorldRunner):
    """A thread cannot be killed. One that hangs is left behind, to close its world if it wakes."""

    def __init__(self) -> None:
        super().__init__()
        self._requests: SimpleQueue[WorldCall] = SimpleQueue()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._busy = False
        start_thread(self._serve)

    def _serve(self) -> None:
        while True:
            self._answers.put(self.answer(request := self._requests.get()))
            if request == ("close",):
                return

    def call(self, request: WorldCall, timeout: float | None) -> Any:
        self._busy = True
        self._requests.put(request)
        try:
            answer = self._answers.get(timeout=timeout)
        except Empty:
            return Fault(f"gave no answer in {timeout:g} s")
        self._busy = False
        return answer

    def close(self) -> Any:
        if not self._busy:
            return super().close()
        self._requests.put(("close",))
        return None if self._world is None else self._world.interrupt()


def _send(pipe: IO[bytes], value: object) -> None:
    pipe.write(cloudpickle.dumps(value))
    pipe.flush()


class ProcessRunner(ThreadRunner):
    """A new interpreter that imports the world alone, and not torch or the user's main script.

    Its thread only talks to it, so that a timeout works as it does for any thread.
    """

    def __init__(self) -> None:
        # Planners and generators that iterate over sets of strings depend on the hash seed.
        variables = {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            start_new_session=True,
        )
        super().__init__()

    def answer(self, request: WorldCall) -> Any:
        try:
            _send(self._process.stdin, request)
            return pickle.load(self._process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._kill()
            return Fault(f"died with exit status {self._process.returncode}")
        except (TypeError, pickle.PicklingError) as error:
            return ActPRMError(f"the world cannot go to a process ({error}); use parallel=threads")

    def _kill(self) -> None:
        """With whatever it started, such as a compiler."""
        if self._process.returncode is None and os.name == "posix":
            with suppress(ProcessLookupError, PermissionError):  # It has gone already.
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()

    def close(self) -> Any:
        answer = super().close()
        self._kill()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(BrokenPipeError):  # A request to a dead process is still in the buffer.
                pipe.close()
        return answer


@contextmanager
def _ending_the_process() -> Iterator[None]:
    """With whatever the world started: the process leads a group of its own."""
    try:
        yield
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    if os.name == "posix":
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def serve() -> None:
    """The main function of a world's process. It ends when its parent does, even in mid-call."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What a library prints goes to stderr.
    sys.stdout = sys.stderr
    waiting: SimpleQueue[WorldCall | None] = SimpleQueue()

    def listen() -> None:
        with _ending_the_process():
            with suppress(EOFError):  # The parent has gone.
                while True:
                    waiting.put(pickle.load(requests))
            waiting.put(None)
            time.sleep(_CLOSE_SECONDS)

    start_thread(listen)
    runner = WorldRunner()
    with _ending_the_process():
        with suppress(BrokenPipeError):
            while (request := waiting.get()) is not None:
                _send(answers, runner.answer(request))
        runner.close()
