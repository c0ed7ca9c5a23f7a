"""A world of plain Python functions: a task, tools to do it with, and a check."""

import asyncio
import inspect
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any, get_type_hints

import pydantic

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.worlds.base import ExpertError, Outcome, World, WorldError
from torchrl_actprm.worlds.hosting.runners import start_thread
from torchrl_actprm.worlds.moves import say, tool_schema

_SYSTEM = "Use the tools to do the task. When you have finished, reply in plain text."
_JSON_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_SYSTEM_WITH_USER = "Help the user. In each turn, either call tools or write to the user."
# Given a goal and the talk so far, says the user's next message, or None to end the talk.
User = Callable[[str, Sequence[Message]], str | None]


@dataclass(frozen=True)
class ToolTask:
    """One task of a :class:`ToolWorld`.

    Args:
        prompt: what the agent is asked to do.
        tools: functions, plain or ``async``. Their names, docstrings and annotations describe them
            to the agent.
        check: given the agent's plain reply, which ends the episode, says whether it succeeded. A
            number is the reward, and succeeds from 1 up. With a user, it is given all the agent's
            replies, one a line, once the user or the turn limit ends the talk.
        solution: an expert's actions: a function and its arguments for a call, or a reply's text.
        goal: what the world's user wants and knows. The agent does not see it. ``prompt`` is then
            the user's first message.
        system: the system prompt, in place of a short general one.

    Examples:
        >>> from torchrl_actprm.worlds import ToolTask, ToolWorld
        >>> task = ToolTask("Say yes.", tools=[], check=lambda reply: reply == "yes")
        >>> ToolWorld(lambda seed: task).reset(0).messages[-1].content
        'Say yes.'
    """

    prompt: str
    _: KW_ONLY
    tools: Sequence[Callable[..., object]]
    check: Callable[[str], bool | float]
    solution: Sequence[tuple[Callable[..., object], Mapping[str, object]] | str] | None = None
    goal: str | None = None
    system: str | None = None


class DescribedTool:
    """A tool that comes with its schema, and checks its own arguments."""

    def __init__(self, name: str, schema: str, function: Callable[..., str]) -> None:
        self.__name__, self.schema, self._function = name, schema, function

    def __call__(self, /, **arguments: object) -> str:
        return self._function(**arguments)


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for each process, since the clients that async tools share are bound to a loop."""
    loop = asyncio.new_event_loop()
    start_thread(loop.run_forever)
    return loop


def _awaited(result: Any) -> Any:
    """What a user's function gives, whether it is ``async`` or not."""
    if not inspect.iscoroutine(result):
        return result
    return asyncio.run_coroutine_threadsafe(result, _event_loop(os.getpid())).result()


class _WrongArgumentsError(Exception):
    pass


def _validated(validate: Callable[[str], Any], arguments: str) -> Any:
    try:
        return validate(arguments)
    except pydantic.ValidationError as error:
        faults = (": ".join([*map(str, e["loc"]), e["msg"]]) for e in error.errors())
        raise _WrongArgumentsError("; ".join(faults)) from error


def _arguments(tool: Callable[..., object]) -> type[pydantic.BaseModel]:
    hints, fields = get_type_hints(tool, include_extras=True), dict[str, Any]()
    for number, (name, each) in enumerate(inspect.signature(tool).parameters.items()):
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise ActPRMError(f"the tool {tool.__name__} must take {each} by name")
        default = ... if each.default is each.empty else each.default
        # Under an alias, a name such as "json" or "copy" hides nothing of pydantic's.
        fields[f"field{number}"] = (hints.get(name, Any), pydantic.Field(default, alias=name))
    config = pydantic.ConfigDict(extra="forbid")
    return pydantic.create_model(tool.__name__, __config__=config, **fields)


def _described(tool: Callable[..., object]) -> DescribedTool:
    """A plain function, described and checked by its signature."""
    if isinstance(tool, DescribedTool):
        return tool
    if not getattr(tool, "__name__", "").isidentifier():
        raise ActPRMError(f"each tool must be a function with a name of its own, not {tool!r}")
    model = _arguments(tool)
    parameters = model.model_json_schema()
    for part in (parameters, *parameters["properties"].values()):
        part.pop("title", None)

    def call(**arguments: object) -> str:
        checked = _validated(model.model_validate_json, json.dumps(arguments))
        values = [value for _, value in checked]
        named = dict(zip(inspect.signature(tool).parameters, values, strict=True))
        if isinstance(result := _awaited(tool(**named)), str):
            return result
        return json.dumps(result, ensure_ascii=False, default=str)

    schema = tool_schema(tool.__name__, inspect.getdoc(tool) or "", parameters)
    return DescribedTool(tool.__name__, schema, call)


class ToolWorld(World):
    """Plain functions as tools. The agent calls them until it replies in plain text.

    A call with wrong arguments, or one that raises, is answered with the error and is invalid. But
    a ``WorldError``, ``ConnectionError`` or ``TimeoutError`` is an outage, and so a fault. A result
    that is not text is shown as JSON. The default turn limit is 30.

    Args:
        make_task: makes the task of a seed. Make the tools' state in it, so that no two episodes
            share any.
        replayable: whether a resumed run may call the tools again, to rebuild its episodes.
        user: answers the agent's replies in tasks that have a ``goal``: a ``SimulatedUser``, or a
            function of the goal and the talk so far that returns a message, or ``None`` to end the
            talk. If it raises or says nothing, the episode is a fault, and is not learned from.

    Examples:
        >>> from torchrl_actprm.envs import WorldEnv
        >>> from torchrl_actprm.worlds import ToolTask, ToolWorld
        >>> def task(seed):
        ...     def secret() -> int:
        ...         "Look the secret up."
        ...         return seed % 7
        ...
        ...     return ToolTask("The secret?", tools=[secret], check=lambda r: r == str(secret()))
        >>> WorldEnv(lambda: ToolWorld(task)).rollout(1)["next", "terminated"].item()
        True
    """

    max_turns = 30
    states_success = True

    def __init__(
        self,
        make_task: Callable[[int], ToolTask],
        *,
        replayable: bool = False,
        user: User | None = None,
    ) -> None:
        self._make_task, self.replayable, self._user = make_task, replayable, user

    def reset(self, task: int) -> Conversation:
        self._task, self._turn = _awaited(self._make_task(task)), 0
        if not isinstance(self._task, ToolTask):
            raise ActPRMError(f"a task must be a ToolTask, not a {type(self._task).__name__}")
        if self._task.goal is not None and self._user is None:
            raise ActPRMError("the task has a goal, so its world needs a user")
        tools = list(map(_described, self._task.tools))
        self._tools = {tool.__name__: tool for tool in tools}
        if len(self._tools) < len(tools):
            names = [tool.__name__ for tool in tools]
            raise ActPRMError(f"each tool must be a function with a name of its own, not {names}")
        if (system := self._task.system) is None:
            system = _SYSTEM if self._task.goal is None else _SYSTEM_WITH_USER
        self._dialogue = [Message("user", self._task.prompt)]
        messages = Message("system", system), *self._dialogue
        return Conversation(messages, tools=tuple(tool.schema for tool in tools))

    def _call(self, call: ToolCall) -> tuple[str, bool]:
        """The result, and whether it is an error."""
        if call.name not in self._tools:
            return f"Error: there is no tool {call.name}. Use {', '.join(self._tools)}.", True
        try:
            arguments = _validated(_JSON_OBJECT.validate_json, call.arguments)
            return self._tools[call.name](**arguments), False
        except _WrongArgumentsError as error:
            return f"Error: wrong arguments. {error}.", True
        except (WorldError, ConnectionError, TimeoutError):
            raise
        except Exception as error:  # noqa: BLE001 - It is the tool's answer, and is shown.
            return f"Error: {type(error).__name__}: {error}", True

    def _users_answer(self) -> str | None:
        if self._task.goal is None or self._user is None:
            return None
        try:
            answer = _awaited(self._user(self._task.goal, tuple(self._dialogue)))
        except Exception as error:
            raise WorldError(f"the user failed: {error!r}") from error
        if answer is not None and not (isinstance(answer, str) and answer.strip()):
            raise WorldError(f"the user answered {answer!r}")
        return answer

    def step(self, action: Message) -> Outcome:
        if action.tool_calls:
            results, errors = zip(*map(self._call, action.tool_calls), strict=True)
            self._turn += not any(errors)
            return Outcome(observation=results, invalid=any(errors))
        if action.is_blank and self._task.goal is not None:
            return Outcome(observation="Error: the message is empty.", invalid=True)
        self._dialogue.append(say((action.content or "").strip()))
        self._turn += 1
        if (answer := self._users_answer()) is not None:
            self._dialogue.append(Message("user", answer))
            return Outcome(observation=answer)
        return self._checked(Outcome(observation="Done."))

    def last_step(self, action: Message) -> Outcome:
        """A user who never ends the talk does not undo the agent's work."""
        outcome = self.step(action)
        if outcome.terminated or self._task.goal is None:
            return outcome
        checked = self._checked(outcome)
        return checked if checked.reward else outcome

    def _checked(self, outcome: Outcome) -> Outcome:
        said = "\n".join(message.content or "" for message in self._dialogue[1::2])
        reward = float(_awaited(self._task.check(said)))
        return replace(outcome, reward=reward, terminated=True, success=reward >= 1)

    def expert(self) -> Message:
        if (solution := self._task.solution) is None:
            raise ActPRMError("the task has no expert; give its ToolTask a solution")
        if self._turn >= len(solution):
            raise ExpertError("the solution does not end with a reply")
        if isinstance(step := solution[self._turn], str):
            return say(step)
        call = ToolCall(step[0].__name__, json.dumps(step[1], ensure_ascii=False))
        return Message("assistant", tool_calls=(call,))
