"""The deployed policy: it sees the state alone, thinks, and acts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, exploration_type

from torchrl_actprm._choices import Decoding
from torchrl_actprm._errors import ActPRMError, check_choice, check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.openai_messages import assistant_record, read_conversation
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.lm.engine.logits import draw
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules import common, limits
from torchrl_actprm.modules.actor import LoggedDistribution, ReplyActor, token_distribution
from torchrl_actprm.modules.draws import Turn, choice_distribution, plan_draws, read_draws


class Agent(Renamable, TensorDictModuleBase):
    """Thinks and then acts, or only acts.

    Reads ``observation``. Writes ``action``, ``weight_version`` and ``action_log_prob``, which is
    the log-prob of all that was sampled, under the distribution that it was sampled from. The env's
    ``episode_id``, ``turn`` and ``rollout`` seed each reply. Without them, torch's generator does.

    Args:
        lm: the model.
        think: whether a thought comes before each action.
        decoding: ``"free"`` generates the action. ``"admissible"`` draws one of the env's
            admissible actions by its likelihood, normalised over them. ``"auto"`` does so wherever
            the env lists any.
        temperature: of thoughts and actions. At 0, and under TorchRL's deterministic exploration
            types, the likeliest is taken.
        seed: with the episode and the turn, decides each reply.

    Examples:
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import Agent
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> make_env("babyai:GoToObj").rollout(1, Agent(lm, think=False))["action_log_prob"].shape
        torch.Size([1, 1, 1])
        >>> Agent(lm).reply([{"role": "user", "content": "Hello?"}])["role"]
        'assistant'
    """

    def __init__(
        self,
        lm: LanguageModel,
        *,
        think: bool = True,
        decoding: Decoding = "auto",
        temperature: float = 1.0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_choice("decoding", decoding, Decoding)
        check_range("temperature", temperature, 0)
        self.in_keys = ["observation", *common.SEED_KEYS]
        self.out_keys = ["action", "action_log_prob", "weight_version"]
        self.lm, self.think, self.decoding = lm, think, decoding
        self.temperature, self.seed = temperature, seed

    def _choose(
        self, turns: dict[int, Turn], seeds: list[int], temperature: float
    ) -> dict[int, Reply]:
        scores = iter(self.lm.score([s for turn in turns.values() for s in turn.option_spans()]))
        replies = {}
        for row, turn in turns.items():
            log_probs = choice_distribution([next(scores) for _ in turn.options], temperature)
            index = int(draw(log_probs[None], [np.random.default_rng(seeds[row])]))
            replies[row] = Reply(
                turn.state.admissible[index],
                action_tokens=turn.options[index],
                action_log_probs=(float(log_probs[index]),),
                chosen=True,
            )
        return replies

    def _write(
        self, turns: dict[int, Turn], seeds: list[int], temperature: float
    ) -> dict[int, Reply]:
        chat, replies = self.lm.chat, {}
        for stop in dict.fromkeys(turn.state.limits.stop for turn in turns.values()):
            alike = {row: turn for row, turn in turns.items() if turn.state.limits.stop == stop}
            samples = self.lm.generate(
                [turn.prompt + turn.lead + turn.forced for turn in alike.values()],
                seeds=[seeds[row] for row in alike],
                max_tokens=[
                    limits.action_room(chat, turn.state, turn.thought, turn.forced)
                    for turn in alike.values()
                ],
                stop=chat.action_stop(stop),
                sampling=chat.action_sampling(temperature),
            )
            for (row, turn), sample in zip(alike.items(), samples, strict=True):
                replies[row] = Reply(
                    limits.read_action(chat, turn.state, turn.forced + sample.tokens),
                    action_tokens=sample.tokens,
                    action_log_probs=sample.log_probs,
                    capped=not sample.stopped,
                    prompt_length=len(turn.prompt),
                )
        return replies

    def _replies(self, states: Mapping[int, Conversation], seeds: list[int]) -> dict[int, Reply]:
        temperature = (
            self.temperature if exploration_type() in (None, ExplorationType.RANDOM) else 0.0
        )
        turns = {}
        for row, state in states.items():
            auto = self.decoding == "auto" and bool(state.admissible)
            turns[row] = Turn.open(
                self.lm.chat, state, choose=auto or self.decoding == "admissible"
            )
        if self.think:
            thoughts = common.think(
                self.lm,
                [turn.prompt for turn in turns.values()],
                [seeds[row] for row in turns],
                states=list(states.values()),
                temperature=temperature,
                max_tokens=[limits.thought_room(self.lm.chat, state) for state in states.values()],
            )
            for row, thought in zip(list(turns), thoughts, strict=True):
                turns[row] = replace(turns[row], thought=thought, lead=thought.tokens)
        seeds = [derive_seed(seed, "action") for seed in seeds]
        replies = self._choose({r: t for r, t in turns.items() if t.options}, seeds, temperature)
        replies |= self._write(
            {r: t for r, t in turns.items() if not t.options}, seeds, temperature
        )
        drawn_by = common.drawn_by(self.lm)
        for row, reply in replies.items():
            own = turns[row].thought
            message = replace(reply.message, thought=None if own is None else own.text)
            replies[row] = replace(
                reply, message=message, thought=own, temperature=temperature, drawn_by=drawn_by
            )
        return replies

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if "observation" not in tensordict and "history" in tensordict:
            raise ActPRMError("an Agent plays a ChatEnv as a world; use WorldEnv(make_chat_env)")
        states, seeds = common.states_in_play(tensordict), common.step_seeds(tensordict, self.seed)
        common.set_replies(tensordict, self._replies(states, seeds))
        common.stamp_version(tensordict, self.lm)
        return tensordict

    def reply(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> dict[str, Any]:
        """The next message of a conversation, all as the dicts of OpenAI's chat API.

        The thought is its ``reasoning_content``. Append it to ``messages`` to go on. Torch's
        generator seeds the draws.
        """
        state = read_conversation(messages, tools)
        turn = sum(message.role == "assistant" for message in state.messages)
        seeds = common.step_seeds(TensorDict(batch_size=[1]), self.seed)
        return assistant_record(self._replies({0: state}, seeds)[0].message, turn)

    def log_prob(self, tensordict: TensorDictBase) -> Tensor:
        """The ``action_log_prob`` of these replies under today's weights, with gradients."""
        replies = get_objects(tensordict := self.with_default_keys(tensordict), "action")
        states = common.states_in_play(tensordict)
        plans = [plan_draws(self.lm.chat, state, replies[row]) for row, state in states.items()]
        totals = torch.zeros(len(replies), device=self.lm.model.device)
        for row, draws in zip(states, read_draws(self.lm, plans), strict=True):
            totals[row] = draws.log_probs.sum()
        return totals.reshape(*tensordict.batch_size, 1)

    def as_actor(self) -> ReplyActor:
        """The ``actor_network`` for TorchRL's ``VTrace``.

        It gives the log-prob of each whole reply in a batch under the present weights. For a reply
        that those weights drew, that is exactly its ``action_log_prob``.
        """
        return ReplyActor(self)

    def get_dist(self, tensordict: TensorDictBase, **_: object) -> LoggedDistribution:
        """What TorchRL's ``GRPOLoss`` calls, on a batch that came through ``ReplyTokens``."""
        return token_distribution(self.lm, self.with_default_keys(tensordict))
