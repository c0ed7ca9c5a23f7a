"""TorchRL's own LLM wrappers as policies for our envs."""

from collections import defaultdict

from tensordict import TensorDict, TensorDictBase, lazy_stack
from tensordict.nn import TensorDictModuleBase
from torchrl.data.llm import History

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm.data.conversation import Conversation, Episode
from torchrl_actprm.data.reply import Reply
from torchrl_actprm.data.traces import inline_messages, read_inline_reply
from torchrl_actprm.modules import common


class _Prompt(History):
    def extend(self, history: History, *, inplace: bool = True, dim: int = 0) -> History:
        """The stock one fails where only some of the messages hold a call."""
        if inplace:
            return super().extend(history, dim=dim)
        return lazy_stack([*self.unbind(dim), *history.unbind(dim)], dim)


def _history(state: Conversation) -> History:
    records = inline_messages(Episode(state.messages, tools=state.tools))
    return lazy_stack([_Prompt(role=r["role"], content=r["content"]) for r in records])


class HistoryPolicy(Renamable, TensorDictModuleBase):
    """Lets a ``History``-based wrapper (transformers, vLLM, SGLang) play, for evaluation and logs.

    It turns each ``observation`` into a ``("history", "prompt")``, with thoughts, tools and calls
    as text, and the response into an ``action``. The replies hold no token ids, so only cloning
    can train on them. The wrapper fails on a batch whose histories differ in length, or in which
    only some replies are calls. So it gets each length, and each row with tools, by itself.

    Args:
        wrapper: with ``input_mode="history"`` and ``generate=True``.

    Examples:
        >>> from torchrl.modules.llm import TransformersWrapper
        >>> from torchrl_actprm.envs import make_env
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import HistoryPolicy
        >>> from torchrl_actprm.trainers import evaluate
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> tokenizer = lm.chat.tokenizer
        >>> tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)  # Not the end of a turn.
        >>> wrapper = TransformersWrapper(
        ...     lm.model,
        ...     tokenizer=tokenizer,
        ...     chat_template_name="chatml_format",
        ...     generate_kwargs={"max_new_tokens": 4},
        ... )
        >>> env = make_env("babyai:GoToObj", max_turns=2, max_episodes=1)
        >>> evaluate(env, HistoryPolicy(wrapper)).episodes
        1
    """

    def __init__(self, wrapper: TensorDictModuleBase) -> None:
        super().__init__()
        if getattr(wrapper, "input_mode", None) != "history" or not wrapper.generate:
            raise ActPRMError('the wrapper needs input_mode="history" and generate=True')
        if getattr(wrapper, "num_samples", None) is not None:
            raise ActPRMError("a turn takes one reply; leave out the wrapper's num_samples")
        self.in_keys, self.out_keys = ["observation"], ["action", "action_log_prob"]
        self.wrapper = wrapper

    def _text(self, response: History) -> str:
        text = response[0].content
        return text.partition(self.wrapper.tokenizer.eos_token)[0]

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        batches: defaultdict[tuple[int, int], dict[int, History]] = defaultdict(dict)
        for row, state in common.states_in_play(tensordict).items():
            history = _history(state)
            batches[len(history), row if state.tools else -1][row] = history
        replies = {}
        for histories in batches.values():
            asked = TensorDict(batch_size=[len(histories)])
            asked[self.wrapper.input_key] = lazy_stack(list(histories.values()))
            responses = self.wrapper(asked)[self.wrapper.history_key].response
            for row, response in zip(histories, responses.unbind(0), strict=True):
                replies[row] = Reply(read_inline_reply(self._text(response)))
        common.set_replies(tensordict, replies)
        return tensordict
