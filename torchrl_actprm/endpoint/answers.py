"""Several text answers to each prompt, from a server or from the cache."""

import json
import warnings
from collections.abc import Sequence
from functools import partial

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm.data.values import Record
from torchrl_actprm.endpoint.cache import Answer, AnswerCache
from torchrl_actprm.endpoint.client import Client
from torchrl_actprm.endpoint.replies import CutOffError, EmptyReplyError, RequestError

Prompt = list[Record]
_EMPTY_REPLIES = 2  # How many empty replies to one prompt are asked for again.
_REASONING_TOKENS = (0, 2048, 16384)  # Added to the length limit, for a model that thinks first.


def estimated_tokens(prompt: Prompt) -> int:
    """At four characters a token, as the server's tokenizer is not known."""
    return sum(len(message["content"]) for message in prompt) // 4


class Endpoint:
    """One model on an OpenAI-compatible server, at one temperature and length limit.

    Attributes:
        tokens: what the answers given out so far took, whether they came from the cache or not.
        faults: how many prompts have got no answer, because the server failed on them.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        temperature: float,
        max_tokens: int,
        requests: int = 8,
        cache: bool = True,
    ) -> None:
        self._client = Client(url, model, requests=requests)
        self._cache = AnswerCache(self._client, enabled=cache)
        self._temperature, self._max_tokens = temperature, max_tokens
        self.tokens, self.faults = 0.0, 0
        self._room = 0  # The reasoning tokens that the model has needed.
        self._thinks: bool | None = None  # Unknown, until a reply shows it.

    def _key(self, prompt: Prompt) -> list[object]:
        return [self._temperature, self._max_tokens, prompt]

    def is_cached(self, prompt: Prompt, count: int) -> bool:
        """Whether ``count`` answers to this prompt take no request."""
        return len(self._cache.read(self._key(prompt))) >= count

    def complete(self, prompts: Sequence[Prompt], count: int) -> list[list[Answer]]:
        """``count`` answers to each prompt, or none and a warning where the server fails."""
        distinct = {json.dumps(prompt): prompt for prompt in prompts}
        results = self._client.map(partial(self._answers, count), distinct.values())
        found = {}
        for key, result in zip(distinct, results, strict=True):
            if not isinstance(result, RequestError):
                found[key] = result
                self.tokens += sum(answer.tokens for answer in result)
            elif self._client.has_answered:
                self.faults += 1
                warnings.warn(f"a step gets no thought, as {result}", ActPRMWarning, stacklevel=2)
            else:
                raise ActPRMError(str(result))
        return [found.get(json.dumps(prompt), []) for prompt in prompts]

    def _answers(self, count: int, prompt: Prompt) -> list[Answer]:
        answers, empty = self._cache.read(self._key(prompt)), 0
        while len(answers) < count:
            try:
                answers += self._ask(prompt, count - len(answers))
            except RequestError as error:
                if isinstance(error, EmptyReplyError) and (empty := empty + 1) <= _EMPTY_REPLIES:
                    continue
                if answers:
                    break
                raise
            self._cache.write(self._key(prompt), answers)
        return answers[:count]

    def _ask(self, prompt: Prompt, count: int) -> list[Answer]:
        """At least one answer. A model that may have thought until the limit gets more room.

        Where a template opens ``<think>`` in the prompt, cut-off reasoning looks like a cut-off
        answer. So a cut text counts only after a thought, or from a model that has none.
        """
        options = {"temperature": self._temperature} | ({"n": count} if count > 1 else {})
        spent, guess = 0.0, estimated_tokens(prompt) / count + self._max_tokens
        for room in (each for each in _REASONING_TOKENS if each >= self._room):
            try:
                limit = self._max_tokens + room
                replies = self._client.request(messages=prompt, max_tokens=limit, **options)
            except CutOffError:  # It gave no text, so it thinks, though the server may hide that.
                self._thinks = True
                continue
            spent += sum(reply.tokens or guess for reply in replies)
            if any(reply.message.thought for reply in replies):
                self._thinks = True
            elif self._thinks is None and not all(reply.cut for reply in replies):
                self._thinks = False
            plain = self._thinks is False
            usable = [r for r in replies if plain or r.message.thought or not r.cut]
            if usable := [reply for reply in usable if reply.message.content]:
                if self._thinks:
                    self._room = max(self._room, room)
                return [Answer(r.message.content or "", r.cut, spent / len(usable)) for r in usable]
        raise CutOffError(self._client.url)
