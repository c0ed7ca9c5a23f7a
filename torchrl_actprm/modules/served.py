"""A model behind an OpenAI-compatible server, as a policy."""

import json
from threading import Event

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase

from torchrl_actprm._errors import check_range
from torchrl_actprm._keys import Renamable, renamable
from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.data.openai_messages import request_of
from torchrl_actprm.data.reply import NO_ACTION, Reply
from torchrl_actprm.data.values import Record
from torchrl_actprm.endpoint.cache import Answer, cache_file, read_answers, write_answers
from torchrl_actprm.modules import common

_THOUGHT_FIELDS = ("reasoning_content", "reasoning")
_SEEDS = 2**31


def _read(record: Record) -> Message:
    """Text that only looks like a call stays text, as it would for any client of the server."""
    thought = next((record[name] for name in _THOUGHT_FIELDS if record.get(name)), None)
    inline, closed, content = (record.get("content") or "").rpartition("</think>")
    if closed and thought is None:
        thought = inline.strip().removeprefix("<think>")
    functions = [call["function"] for call in record.get("tool_calls") or ()]
    calls = tuple(ToolCall(each["name"], each.get("arguments") or "{}") for each in functions)
    said = content.strip() or (None if calls else "")
    return Message("assistant", said, thought=thought and thought.strip(), tool_calls=calls)


class EndpointPolicy(Renamable, TensorDictModuleBase):
    """Acts as a served model does, with the key in ``OPENAI_API_KEY``. It cannot be trained.

    Reads ``observation``. Writes ``action``, and an ``action_log_prob`` of 0. The server is sent
    the whole conversation, with its own past thoughts. A request that it fails on gives an empty
    action and a warning, and eight in a row give an error.

    Args:
        url: where the API begins, such as ``http://localhost:8000/v1``.
        model: the server's name for the model.
        temperature: of the sampling.
        max_tokens: the longest reply, with its thought. By default, the server's limit.
        requests: how many may be in flight at once.
        seed: with the episode and the turn, decides the seed that the server is sent.
        cache: keep the replies in ``~/.cache/torchrl_actprm``, so that a repeated job asks nothing
            twice. Leave it off if another model may come to have this URL and name.

    Examples:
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
        self.seed, self._caches, self._thought_field = seed, cache, _THOUGHT_FIELDS[0]
        self._client = Client(url, model, requests=requests)
        self._options: Record = {"temperature": temperature}
        self._options |= {} if max_tokens is None else {"max_tokens": max_tokens}

    def _ask(self, state: Conversation, seed: int) -> Record:
        from torchrl_actprm.endpoint.client import RequestError

        client, options = self._client, self._options | {"seed": seed % _SEEDS}
        path = cache_file([client.url, client.model, options, request_of(state, "thought")])
        if self._caches and (known := read_answers(path)):
            return json.loads(known[0].text)
        response = client.request(**request_of(state, self._thought_field), **options)
        if not response.choices or response.choices[0].message is None:
            raise RequestError(f"{client.url} sent no reply")
        record = response.choices[0].message.model_dump(warnings=False)
        if self._caches:
            write_answers(path, [Answer(json.dumps(record), cut=False, tokens=0)])
        return record

    def _act(self, job: tuple[Conversation, int], stop: Event) -> tuple[Message, str | None]:
        """The action, and why the server gave none, if it failed."""
        from torchrl_actprm.endpoint.client import RequestError

        try:
            record = {} if stop.is_set() else self._ask(*job)
        except RequestError as error:
            return NO_ACTION, str(error)
        self._thought_field = next(filter(record.get, _THOUGHT_FIELDS), self._thought_field)
        return _read(record), None

    @renamable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        states, seeds = common.states_in_play(tensordict), common.step_seeds(tensordict, self.seed)
        found = self._client.map(self._act, [(state, seeds[row]) for row, state in states.items()])
        failures = [failure for _, failure in found]
        self._client.report(failures, None in failures, "a turn gets an empty action")
        replies = (Reply(message) for message, _ in found)
        common.set_replies(tensordict, dict(zip(states, replies, strict=True)))
        return tensordict
