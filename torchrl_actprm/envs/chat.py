"""A TorchRL ``ChatEnv``, with its transforms, as a world."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import islice
from typing import Any

from tensordict import TensorDict, lazy_stack
from torchrl.data.llm import History
from torchrl.envs import EnvBase
from torchrl.envs.llm.transforms import DataLoadingPrimer
from torchrl.modules.llm import ChatHistory

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.tool_calls import arguments_of, fallback_call
from torchrl_actprm.worlds.base import Outcome, Split, World, split_of

Batch = Any  # One task, as a data loader's batch of size 1.
_ENDLESS_LOADER_TASKS = 2000


def _primer(env: EnvBase) -> DataLoadingPrimer:
    if getattr(env, "input_mode", None) != "history" or tuple(env.batch_size) != (1,):
        raise ActPRMError('a TorchRL env must be a ChatEnv of batch size 1, in "history" mode')
    primers = [module for module in env.modules() if isinstance(module, DataLoadingPrimer)]
    if not primers:
        raise ActPRMError("the ChatEnv has no tasks; make it with ChatEnv.from_dataloader")
    return primers[0]


def _single_tasks(loader: Any, key: str) -> Iterator[Batch]:
    for batch in loader:
        for row in (slice(i, i + 1) for i in range(len(batch[key]))):
            yield {name: batch[name][row] for name in batch.keys()}  # noqa: SIM118


def chat_world_factory(make_env: Callable[[], Any], env: EnvBase) -> Callable[[], World]:
    """What makes the worlds of a ChatEnv's factory. ``env``, one of its envs, gives the tasks.

    They are read once and named by their queries, since each env's own loader would repeat the
    tasks of the other rows and of the other splits.
    """
    loader, key = _primer(env).dataloader, env.data_key
    is_finite = isinstance(getattr(loader, "dataset", loader), Sized)
    found = islice(_single_tasks(loader, key), None if is_finite else _ENDLESS_LOADER_TASKS)
    tasks = {f"{derive_seed(_query(task[key][0])):016x}": task for task in found}
    env.close(raise_if_closed=False)
    return partial(ChatWorld, make_env, tasks)


def _query(query: Any) -> str:
    return str(query.content if isinstance(query, History) else query)


class ChatWorld(World):
    """Plays one task at a time in a ChatEnv, whose transforms reward, answer and end it.

    The env is given the agent's action without its thought. What its transforms add to the history
    is the next observation. If they add nothing, the episode is over.
    """

    max_turns = 30

    def __init__(self, make_env: Callable[[], Any], tasks: Mapping[str, Batch]) -> None:
        self._make_env, self._tasks = make_env, tasks
        self._env: Any = None

    def tasks(self, split: Split) -> Sequence[str]:
        return [name for name in sorted(self._tasks) if split in ("all", split_of(name))]

    def reset(self, task: str) -> Conversation:
        if self._env is None:
            self._env = self._make_env()
        primer = _primer(self._env)
        primer.dataloader = [self._tasks[task]]
        primer.reset_dataloader()
        self._state: TensorDict = self._env.reset()
        history = self._state["history"].prompt[0].unbind(0)
        return Conversation(tuple(Message(each.role, each.content) for each in history))

    def step(self, action: Message) -> Outcome:
        calls = (fallback_call(call.name, arguments_of(call)) for call in action.tool_calls)
        text = "\n".join(filter(None, (action.content, *calls)))
        said = History(role=self._env.policy_role, content=text)
        prompt = self._state["history"].prompt
        full = [*prompt[0].unbind(0), said]
        response, whole = (lazy_stack([lazy_stack(messages)]) for messages in ([said], full))
        self._state["history"] = ChatHistory(prompt=prompt, response=response, full=whole)
        stepped = self._env.step(self._state)
        after, self._state = stepped["next"], self._env.step_mdp(stepped)
        news = [each.content for each in after["history"].prompt[0].unbind(0)[len(full) :]]
        terminated, truncated, success = (
            bool(after[key].any()) if key in after.keys() else None  # noqa: SIM118
            for key in ("terminated", "truncated", "success")
        )
        ended = bool(after["done"].any()) or not news
        return Outcome(
            observation="\n".join(news) or "Done.",
            reward=float(after["reward"].sum()) if "reward" in after.keys() else 0.0,  # noqa: SIM118
            terminated=bool(terminated or (ended and not (truncated and news))),
            truncated=bool(truncated),
            success=success,
        )

    def close(self) -> None:
        if self._env is not None:
            self._env.close(raise_if_closed=False)
