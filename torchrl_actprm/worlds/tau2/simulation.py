"""One run of tau2's own orchestrator and grader, with the agent's turns handed in from outside.

The orchestrator calls its agent, and an env calls its world. So the orchestrator runs in a thread,
and its agent only relays. Every exception there is raised again in the caller.
"""

import os
from queue import SimpleQueue
from typing import Any

# Else litellm downloads a price list when it is imported.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")

from loguru import logger

logger.disable("tau2")  # It logs every message, from its import on.

from tau2 import LLMAgent, LLMSoloAgent, Orchestrator, TextRunConfig  # noqa: E402
from tau2.config import DEFAULT_MAX_ERRORS, DEFAULT_MAX_STEPS  # noqa: E402
from tau2.data_model.message import AssistantMessage, ToolCall  # noqa: E402
from tau2.evaluator import evaluator_nl_assertions  # noqa: E402
from tau2.registry import registry  # noqa: E402
from tau2.runner import build_environment, build_user, run_simulation  # noqa: E402
from tau2.runner.build import _build_env_kwargs  # noqa: E402
from tau2.user.user_simulator import DummyUser  # noqa: E402

from torchrl_actprm.data.conversation import Message  # noqa: E402
from torchrl_actprm.data.tool_calls import arguments_of  # noqa: E402
from torchrl_actprm.worlds.hosting.runners import start_thread  # noqa: E402

__all__ = ["LLMSoloAgent", "Simulation", "build_environment", "registry"]
LLM = tuple[str, dict[str, Any]]  # A model's name for litellm, and the arguments of a request.


class _AbandonedError(Exception):
    """Ends the thread of an episode that will not be played on."""


class Simulation:
    """A task under way.

    Attributes:
        agent: tau2's, for its tools and its system prompt.
        seen: the messages that the agent has been sent, and its own.
        result: the graded ``SimulationRun``, once it is over.
    """

    def __init__(
        self, domain: str, task: Any, *, user: LLM | None, judge: LLM | None, retrieval: str
    ) -> None:
        self.seen, self.result = list[Any](), None  # type: tuple[list[Any], Any]
        self._actions, self._turns = SimpleQueue[Any](), SimpleQueue[BaseException | None]()
        # The grader builds environments too, and needs the same arguments.
        retrieval_config = retrieval if domain == "banking_knowledge" else None
        config = TextRunConfig(domain=domain, retrieval_config=retrieval_config)
        self._env_kwargs = _build_env_kwargs(config, task)
        environment = build_environment(domain, solo_mode=user is None, env_kwargs=self._env_kwargs)
        tools, policy = environment.get_tools(), environment.get_policy()
        if user is None:
            tools = tools + (environment.get_user_tools() if environment.user_tools else [])
            self.agent, other = LLMSoloAgent(tools, policy, task, llm="relay"), DummyUser()
        else:
            self.agent = LLMAgent(tools, policy, llm="relay")
            other = build_user("user_simulator", environment, task, llm=user[0], llm_args=user[1])
        self.agent.generate_next_message = self._relay
        if judge is not None:  # tau2 has no setting for this, and would ask OpenAI.
            evaluator_nl_assertions.DEFAULT_LLM_NL_ASSERTIONS = judge[0]
            evaluator_nl_assertions.DEFAULT_LLM_NL_ASSERTIONS_ARGS = judge[1]
        limits = {"max_steps": DEFAULT_MAX_STEPS, "max_errors": DEFAULT_MAX_ERRORS}
        orchestrator = Orchestrator(
            domain, self.agent, other, environment, task, solo_mode=user is None, **limits
        )
        start_thread(self._run, orchestrator)
        self._wait()

    def _run(self, orchestrator: Any) -> None:
        try:
            self.result = run_simulation(orchestrator, env_kwargs=self._env_kwargs or None)
        except Exception as error:  # noqa: BLE001 - It is raised again in ``_wait``.
            self._turns.put(error)
        else:
            self._turns.put(None)

    def _relay(self, message: Any, state: Any) -> tuple[Any, Any]:
        if message is not None:
            state.messages += getattr(message, "tool_messages", [message])
        self.seen = state.messages
        self._turns.put(None)
        if (action := self._actions.get()) is None:
            raise _AbandonedError
        state.messages.append(action)
        return action, state

    def _wait(self) -> None:
        if (error := self._turns.get()) is not None:
            raise error

    def act(self, action: Message) -> None:
        """Play on until it is the agent's turn again, or the task is graded."""
        calls = [
            ToolCall(id=f"call_{len(self.seen)}_{n}", name=call.name, arguments=arguments_of(call))
            for n, call in enumerate(action.tool_calls)
        ]
        content = None if calls else action.content
        stop = getattr(self.agent, "STOP_FUNCTION_NAME", None)
        if any(call.name == stop for call in calls):
            content, calls = self.agent.STOP_TOKEN, []
        self._actions.put(
            AssistantMessage(role="assistant", content=content, tool_calls=calls or None, cost=0.0)
        )
        self._wait()

    def close(self) -> None:
        self._actions.put(None)
