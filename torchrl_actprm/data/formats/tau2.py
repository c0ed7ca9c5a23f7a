"""tau2-bench's results files."""

from collections.abc import Iterator
from typing import Any

from torchrl_actprm.data.formats.base import LogFormat
from torchrl_actprm.data.values import Record, first_of, get

_UNSEEN = "calls and results of tau2's user, unseen by the agent, were left out"


def _is_users_own(message: Any) -> bool:
    if first_of(message, "role") == "user":
        return bool(message.get("tool_calls"))
    return first_of(message, "requestor") == "user"


class Tau2(LogFormat):
    """Each simulation as the agent saw it. The domain's policy is the system prompt."""

    name = "tau2"
    lists_messages = False

    def matches(self, record: Any) -> bool:
        return isinstance(record, dict) and "simulations" in record

    def episodes(self, record: Record) -> Iterator[Any]:
        policy = first_of(record, "info.environment_info.policy")
        for simulation in get(record, "simulations", list) or ():
            logged = first_of(simulation, "messages")
            if isinstance(logged, list):
                seen = [message for message in logged if not _is_users_own(message)]
                self.note(_UNSEEN, len(logged) - len(seen))
                reward = first_of(simulation, "reward_info.reward")
                simulation = simulation | {"messages": seen, "system": policy, "reward": reward}
            yield simulation
