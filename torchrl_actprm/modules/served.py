"""A model behind an OpenAI-compatible server, as a policy."""

import json
import math
from dataclasses import replace

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.openai_messages import request_of
from torchrl_actprm.data.reply import NO_ACTION, Reply
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.endpoint.cache import Answer, AnswerCache
from torchrl_actprm.endpoint.replies import THOUGHT_FIELDS, CutOffError, RequestError, read_message
from torchrl_actprm.modules import common

_SEEDS = 2**31
_ECHO = "send_back"  # The field of a message that holds what its server wants to see again.
_ECHOED_FIELDS = ("id", "extra_content", "reasoning_details")
# Gemini 3 wants a signature on each call, and takes this one for a call that it did not make.
_UNSIGNED = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


def _echoed(record: Record) -> Record:
    return {name: record[name] for name in _ECHOED_FIELDS if record.get(name)}


def _action(record: Record) -> Message:
    """A served message, with the ids and signatures that must go back with its calls."""
    if not (message := read_message(record)).tool_calls:
        return message
    echo = _echoed(record) | {"calls": [_echoed(call) for call in record["tool_calls"]]}
    return replace(message, extra=dumps({_ECHO: echo}))


def _request(state: Conversation, thought_field: str, model: str) -> Record:
    """The conversation, with each call as its server sent it, or else as any server takes it."""
    request, unanswered = request_of(state, thought_field), list[tuple[str, str]]()
    for turn, (message, record) in enumerate(zip(state.messages, request["messages"], strict=True)):
        if "tool_calls" in record:
            echo = json.loads(message.extra).get(_ECHO, {})
            served, unanswered = echo.pop("calls", None), []
            record |= echo
            for place, call in enumerate(record["tool_calls"]):
                logged, call["id"] = call["id"], f"{turn:06}{place:03}"  # Mistral wants nine.
                if served:
                    call |= served[place]
                elif "gemini" in model.lower():
                    call |= _UNSIGNED
                unanswered.append((logged, call["id"]))
        elif "tool_call_id" in record:
            place = [logged for logged, _ in unanswered].index(record["tool_call_id"])
            record["tool_call_id"] = unanswered.pop(place)[1]
    return request


def _limited(options: Record, state: Conversation) -> Record:
    """The request's options, with what the observation asks of its reply."""
    limits, options = state.limits, dict(options)
    if limits.stop:
        options["stop"] = list(limits.stop)
    if limits.max_tokens is not None:
        options["max_tokens"] = min(limits.max_tokens, options.get("max_tokens", math.inf))
    if limits.tool is not None:
        options["tool_choice"] = {"type": "function", "function": {"name": limits.tool}}
    elif limits.tool_choice != "auto" and state.tools:
        options["tool_choice"] = limits.tool_choice
    return options


class EndpointPolicy(Renamable, TensorDictModuleBase):
    """Acts as a served model does, with the key in ``OPENAI_API_KEY``. It cannot be trained.

    Reads ``observation``. Writes ``action``, and an ``action_log_prob`` of 0. The server is sent
    the whole conversation, with its own past thoughts. A request that fails, and a reply that is
    empty or cut off, give a ``Reply`` with a ``fault``, which is never scored or logged. Only the
    observation's own ``limits`` may cut a reply short.

    Args:
        url: where the API begins, such as ``http://localhost:8000/v1``.
        model: the server's name for the model.
        temperature: of the sampling.
        max_tokens: the longest reply, with its thought. By default, the server's limit.
        requests: how many may be in flight at once.
        seed: with the episode and the turn, decides the seed that the server is sent.
        cache: keep the replies in ``~/.cache/torchrl_actprm``, so that a repeated job asks nothing
            twice.

    Examples:
        >>> from torchrl_actprm.modules import EndpointPolicy
        >>> EndpointPolicy("http://localhost:8000/v1", "agent").out_keys
        ['action', 'action_log_prob']
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        temperature: float = 1.0,
        max_tokens: int | None = None,
        requests: int = 8,
        seed: int = 0,
        cache: bool = False,
    ) -> None:
        from torchrl_actprm.endpoint.client import Client  # The openai package loads slowly.

        super().__init__()
        check_range("temperature", temperature, 0)
        check_range("max_tokens", max_tokens, 1)
        self.in_keys = ["observation", *common.SEED_KEYS]
        self.out_keys = ["action", "action_log_prob"]
        self.seed, self._thought_field = seed, THOUGHT_FIELDS[0]
        self._client = Client(url, model, requests=requests)
        self._cache = AnswerCache(self._client, enabled=cache)
        self._options: Record = {"temperature": temperature}
        self._options |= {} if max_tokens is None else {"max_tokens": max_tokens}

    def _act(self, job: tuple[Conversation, int]) -> Reply:
        state, seed = job
        options = _limited(self._options, state) | {"seed": seed % _SEEDS}
        key = [options, request_of(state, "thought")]
        cached = next(iter(self._cache.read(key)), Answer("{}", cut=False, tokens=0))
        record: Record = json.loads(cached.text)
        cut = cached.cut
        if read_message(record).is_blank:
            request = _request(state, self._thought_field, self._client.model)
            reply = self._client.request(**request, **options)[0]
            if reply.cut and options.get("max_tokens", math.inf) != state.limits.max_tokens:
                raise CutOffError(self._client.url)
            record, cut = reply.record, reply.cut
            self._cache.write(key, [Answer(json.dumps(record), cut=cut, tokens=0)])
        self._thought_field = next(filter(record.get, THOUGHT_FIELDS), self._thought_field)
        return Reply(_action(record), capped=cut)

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        states, seeds = common.states_in_play(tensordict), common.step_seeds(tensordict, self.seed)
        found = self._client.map(self._act, [(state, seeds[row]) for row, state in states.items()])
        replies = {
            row: Reply(NO_ACTION, fault=str(each)) if isinstance(each, RequestError) else each
            for row, each in zip(states, found, strict=True)
        }
        common.set_replies(tensordict, replies)
        return tensordict
