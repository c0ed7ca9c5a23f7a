"""tau2-bench (Barres et al., 2025), through its own package."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.data.values import dumps
from torchrl_actprm.endpoint.urls import api_key, check_url, without_key
from torchrl_actprm.worlds.base import SPLITS, ExpertError, Outcome, Split, World, WorldError

if TYPE_CHECKING:
    from torchrl_actprm.worlds.tau2.simulation import LLM, Simulation

_VALIDATION_EVERY = 5
_USAGE = "give a served model as ,user=URL,user_model=NAME"


def _package() -> Any:
    # The "tau2" on PyPI is another project, and has no orchestrator.
    spec = find_spec("tau2")
    if spec is None or not any(
        (Path(folder) / "orchestrator").is_dir() for folder in spec.submodule_search_locations or ()
    ):
        raise ActPRMError(
            "tau2-bench is not installed; it needs Python 3.12, and comes from "
            "https://github.com/sierra-research/tau2-bench, not from PyPI"
        )
    from torchrl_actprm.worlds.tau2 import simulation

    return simulation


@cache
def _task_set(name: str) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """The tasks by id, and tau2's splits of them."""
    registry = _package().registry
    if name not in registry.get_task_sets():
        raise ActPRMError(f"tau2 has no tasks {name!r}; use {', '.join(registry.get_task_sets())}")
    splits = registry.get_task_splits_loader(name)
    tasks = {task.id: task for task in registry.get_tasks_loader(name)()}
    return tasks, {} if splits is None else splits()


@cache
def _has_solo_mode(domain: str) -> bool:
    try:
        _package().build_environment(domain, solo_mode=True)
    except ValueError:  # That is how a domain says so.
        return False
    return True


def _llm(url: str | None, model: object, name: str) -> "LLM | None":
    if (url is None) != (model is None):
        raise ActPRMError(f"{name} and {name}_model go together")
    if url is None:
        return None
    check_url(url)
    return f"openai/{model}", {"api_base": url, "api_key": api_key(), "temperature": 0.0}


@contextmanager
def _as_fault() -> Iterator[None]:
    """A server's error may quote the key."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - The env reports it.
        raise WorldError(without_key(f"tau2 raised {error!r}")) from None


def _message(sent: Any) -> Message:
    listed = getattr(sent, "tool_calls", None) or ()
    calls = tuple(ToolCall(call.name, dumps(call.arguments), id=call.id) for call in listed)
    answered = sent.id if sent.role == "tool" else None
    return Message(sent.role, sent.content, tool_calls=calls, tool_call_id=answered)


def _needs_judge(task: Any) -> bool:
    criteria = task.evaluation_criteria
    return bool(criteria and criteria.nl_assertions and "NL_ASSERTION" in criteria.reward_basis)


class Tau2World(World):
    """A domain of tau2-bench, with its tasks, tools, policy, simulated user and grader.

    The reward is the grader's, at the end. A user or a judge that fails is a fault. The test tasks
    are tau2's, and a fifth of its training tasks are kept for validation.

    Args:
        domain: such as ``"retail"``, ``"airline"``, ``"telecom"`` or ``"mock"``.
        user: the URL of an OpenAI-compatible server that plays the user. Without one the domain
            runs in solo mode, where the agent gets a ticket and the user's tools too.
        user_model: its name there.
        judge: the server that grades assertions in plain language. By default, the user's.
        judge_model: its name there.
        tasks: one of tau2's task sets, such as ``"telecom_small"``. By default, the domain's.
        retrieval: how ``banking_knowledge`` searches its documents, by tau2's name for it. Its own
            runner's default, ``"alltools"``, asks OpenAI for embeddings.
        instructions: put tau2's instructions around the policy, as its own agent does. By default
            the system prompt is the policy alone, as in its logs. Solo mode always has them.
    """

    ids_match_logs = states_success = True

    def __init__(
        self,
        domain: str,
        *,
        user: str | None = None,
        user_model: str | None = None,
        judge: str | None = None,
        judge_model: str | None = None,
        tasks: str | None = None,
        instructions: bool = False,
        retrieval: str = "bm25",
    ) -> None:
        self._user = _llm(user, user_model, "user")
        self._judge = _llm(judge, judge_model, "judge") or self._user
        tau2 = _package()
        if domain not in (domains := tau2.registry.get_domains()):
            raise ActPRMError(f"tau2 has no domain {domain!r}; use {', '.join(domains)}")
        self._domain, self._instructions = domain, instructions or user is None
        self._retrieval = retrieval
        self._tasks, self._splits = _task_set(domain if tasks is None else tasks)
        self.unsplit, self.replayable = "test" not in self._splits, user is None
        if user is None:
            if not _has_solo_mode(domain):
                raise ActPRMError(f"tau2's {domain} has no solo mode; {_USAGE}")
            is_solo = tau2.LLMSoloAgent.check_valid_task
            self._tasks = {name: task for name, task in self._tasks.items() if is_solo(task)}
        if self._judge is None and any(map(_needs_judge, self._tasks.values())):
            raise ActPRMError("some tasks are graded by a model; add ,judge=URL,judge_model=NAME")
        self._simulation: Simulation | None = None

    def tasks(self, split: Split) -> Sequence[str]:
        names = sorted(self._tasks, key=lambda name: derive_seed("tau2", name))
        if split == "all":
            return names
        if self.unsplit:
            return names[SPLITS.index(split) :: len(SPLITS)]
        listed = set(self._splits["test" if split == "test" else "train"])
        names = [name for name in names if name in listed]
        held_out = names[::_VALIDATION_EVERY]
        if split == "train":
            return [name for name in names if name not in held_out]
        return held_out if split == "validation" else names

    def reset(self, task: str) -> Conversation:
        self.close()
        self._task, self._turn = self._tasks[task], 0
        with _as_fault():
            self._simulation = simulation = _package().Simulation(
                self._domain,
                self._task,
                user=self._user,
                judge=self._judge,
                retrieval=self._retrieval,
            )
        if simulation.result is not None:
            raise WorldError("the simulated user ended the talk before the agent's first turn")
        agent = simulation.agent
        system = Message(
            "system", agent.system_prompt if self._instructions else agent.domain_policy
        )
        tools = tuple(dumps(tool.openai_schema) for tool in agent.tools)
        return Conversation((system, *map(_message, simulation.seen)), tools=tools)

    def step(self, action: Message) -> Outcome:
        simulation = self._simulation
        assert simulation is not None
        if action.is_blank or not all(isinstance(arguments_of(c), dict) for c in action.tool_calls):
            refusal = "Error: send a message, or calls whose arguments are JSON objects."
            return Outcome(observation=refusal, invalid=True)
        self._turn += 1
        with _as_fault():
            simulation.act(action)
        result = simulation.result
        seen = simulation.seen if result is None else result.messages
        last = max(index for index, message in enumerate(seen) if message.role == "assistant")
        answers = seen[last + 1 :]
        results = [m for m in answers if m.role == "tool" and m.requestor == "assistant"]
        said = [m.content for m in answers if m.role == "user" and m.content] or ["Done."]
        observation = tuple(m.content or "" for m in results) or said[-1]
        invalid = any(message.error for message in results)
        if result is None:
            return Outcome(observation=observation, invalid=invalid)
        reward, timed_out = result.reward_info.reward, result.termination_reason == "max_steps"
        return Outcome(
            observation=observation,
            invalid=invalid,
            reward=reward,
            success=reward >= 1 - 1e-6,
            terminated=not timed_out,
            truncated=timed_out,
        )

    def expert(self) -> Message:
        """In solo mode, the task's reference actions."""
        if self._user is not None:
            raise ActPRMError("tau2 has no expert that talks to a user; record one with --endpoint")
        criteria = self._task.evaluation_criteria
        reference = [(each.name, each.arguments) for each in (criteria and criteria.actions) or ()]
        if self._turn > len(reference):
            raise ExpertError("the reference actions did not end the task")
        name, arguments = reference[self._turn] if self._turn < len(reference) else ("done", {})
        return Message("assistant", tool_calls=(ToolCall(name, dumps(arguments)),))

    def close(self) -> None:
        if self._simulation is not None:
            self._simulation.close()
            self._simulation = None
