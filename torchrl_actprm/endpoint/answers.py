"""Several text answers to each prompt, from a server or from the cache."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from threading import Event
from typing import Any

from torchrl_actprm.data.values import Record
from torchrl_actprm.endpoint.cache import Answer, cache_file, read_answers, write_answers
from torchrl_actprm.endpoint.client import Client, RequestError

Prompt = list[Record]
_SPARE_ANSWERS = 2  # How many empty answers to one prompt are asked for again.
_REASONING_TOKENS = (0, 2048, 16384)  # Added to the length limit, for a model that thinks first.
_REASONING = re.compile(r"^.*</think>|^\s*<think>.*", re.DOTALL)


def estimated_tokens(prompt: Prompt) -> int:
    """At four characters a token, as the server's tokenizer is not known."""
    return sum(len(message["content"]) for message in prompt) // 4


class Endpoint:
    """One model on an OpenAI-compatible server, at one temperature and length limit.

    Attributes:
        tokens: what the answers given out so far took, whether they came from the cache or not.
    """

    def __init__(
        self, url: str, model: str, *, temperature: float, max_tokens: int, requests: int = 8
    ) -> None:
        self._client = Client(url, model, requests=requests)
        self.url, self.model, self.requests, self.tokens = self._client.url, model, requests, 0.0
        self._temperature, self._max_tokens, self._reasoning = temperature, max_tokens, 0

    def _file(self, prompt: Prompt) -> Path:
        return cache_file([self.url, self.model, self._temperature, self._max_tokens, prompt])

    def is_cached(self, prompt: Prompt, count: int) -> bool:
        """Whether ``count`` answers to this prompt take no request."""
        return _missing(read_answers(self._file(prompt)), count) == 0

    def complete(self, prompts: Sequence[Prompt], count: int) -> list[list[Answer]]:
        """Up to ``count`` answers to each prompt. Empty ones are left out."""
        distinct = {json.dumps(prompt): prompt for prompt in prompts}
        work = self._client.map(lambda p, stop: self._answers(p, count, stop), distinct.values())
        self.tokens += sum(answer.tokens for answers, _ in work for answer in answers)
        answered = any(answers for answers, _ in work)
        self._client.report([failure for _, failure in work], answered, "a step gets no thought")
        found = dict(zip(distinct, work, strict=True))
        return [[a for a in found[json.dumps(prompt)][0] if a.text] for prompt in prompts]

    def _answers(self, prompt: Prompt, count: int, stop: Event) -> tuple[list[Answer], str | None]:
        """The answers, and why the server gave no more, if it failed on this prompt."""
        answers = read_answers(path := self._file(prompt))
        while (missing := _missing(answers, count)) and not stop.is_set():
            try:
                answers += self._ask(prompt, missing)
            except RequestError as error:
                return answers, str(error)
            write_answers(path, answers)
        while _missing(answers[:-1], count) == 0:  # An earlier job asked for more.
            answers.pop()
        return answers, None

    def _ask(self, prompt: Prompt, count: int) -> list[Answer]:
        """At least one answer. A model that thinks until the limit is asked with more room."""
        spent, options = 0, {"temperature": self._temperature} | ({"n": count} if count > 1 else {})
        for room in (each for each in _REASONING_TOKENS if each >= self._reasoning):
            limit = self._max_tokens + room
            response = self._client.request(messages=prompt, max_tokens=limit, **options)
            choices = response.choices or []
            guess = estimated_tokens(prompt) + len(choices) * self._max_tokens
            spent += getattr(response.usage, "total_tokens", None) or guess
            read = [(text_of(choice), choice.finish_reason == "length") for choice in choices]
            if not any(cut and not text for text, cut in read):
                self._reasoning = max(self._reasoning, room)
                break
        return [Answer(text, cut, spent / max(1, len(read))) for text, cut in read or [("", False)]]


def text_of(choice: Any) -> str:
    """A reply's content, without any ``<think>`` block that the server left in it."""
    return _REASONING.sub("", getattr(choice.message, "content", None) or "").strip()


def _missing(answers: Sequence[Answer], count: int) -> int:
    usable = sum(bool(answer.text) for answer in answers)
    return max(0, min(count - usable, count + _SPARE_ANSWERS - len(answers)))
