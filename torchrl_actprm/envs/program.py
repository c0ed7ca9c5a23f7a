"""The env of a user's own agent program."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.endpoint.urls import check_url
from torchrl_actprm.envs.world import WorldEnv

_OPENAI = "https://api.openai.com/v1"
_SPARE_SECONDS = 30  # In which a world ends its hung program, before it is itself given up.


class ProgramEnv(WorldEnv):
    """A batched env of a program that calls an OpenAI-compatible API. The program is unchanged.

    Each episode runs it once, against an endpoint on loopback. An observation is a whole request,
    an action is the reply, and the reward is the program's result. A program that crashes, hangs or
    gives no reward loses its episode to a fault.

    Args:
        program: a ``.py`` file or an executable, whose last line of output is its result. Or an
            ordinary or ``async`` function, or its name as ``"package.module:function"``, which is
            given an ``openai`` client and the task, and returns its result. A result is a number,
            a boolean, or a mapping with ``reward`` and optionally ``success``.
        tasks: a file with a task on each line, or a list of texts. By default, a task is a seed.
        model: the name under which the program asks for the policy. Requests for other models
            are passed on to ``upstream``. By default, the program may ask for only one model.
        upstream: the server of those models. By default, ``OPENAI_BASE_URL`` or else OpenAI's.
        timeout: the seconds that the program has for its next request or its end, or ``None``.
        options: the other keywords of :class:`WorldEnv`. The turn limit is 100 by default.

    Examples:
        >>> from torchrl_actprm.envs import ProgramEnv
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent
        >>> def program(client, task):
        ...     return "yes" in client.responses.create(model="agent", input="Say yes.").output_text
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> ProgramEnv(program, num_envs=2).rollout(3, Agent(lm)).shape
        torch.Size([2, 1])
    """

    def __init__(
        self,
        program: PathLike | Callable[..., Any],
        *,
        tasks: PathLike | Sequence[str] | None = None,
        model: str | None = None,
        upstream: str | None = None,
        timeout: float | None = 300,
        **options: Any,
    ) -> None:
        from torchrl_actprm.worlds.program import world  # The openai package loads slowly.

        check_range("timeout", timeout, 0.001)
        if upstream is not None and model is None:
            raise ActPRMError("upstream has no effect without model, which names the one to train")
        if upstream is None:
            upstream = os.environ.get("OPENAI_BASE_URL") or _OPENAI
        if model is not None:
            check_url(upstream)
        make_world = partial(
            world.ProgramWorld,
            world.find_program(program),
            None if tasks is None else world.read_tasks(tasks),
            model=None if model is None else str(model),
            upstream=upstream.rstrip("/"),
            timeout=timeout,
        )
        label = getattr(program, "__name__", "function") if callable(program) else program
        options.setdefault("name", f"program:{label}")
        patience = None if timeout is None else timeout + _SPARE_SECONDS
        super().__init__(make_world, timeout=patience, **options)

    def _world_action(self, reply: Reply) -> Reply:
        return reply
