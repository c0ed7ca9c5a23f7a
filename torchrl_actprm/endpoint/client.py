"""Chat requests, several at a time, to servers that differ in what they accept.

A request gives a reply or raises. No error body and no empty reply is ever returned as a reply.
The ``openai`` package waits out rate limits and tries failed requests again. The key is read from
``OPENAI_API_KEY``, and appears in no file and no message.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from threading import Event
from typing import Any, TypeVar

import openai

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm.data.values import Record
from torchrl_actprm.endpoint.replies import CutOffError, PromptError, RequestError, ServedReply
from torchrl_actprm.endpoint.urls import api_key, check_url, without_key

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_RETRIES = 6
_FAILURES_IN_A_ROW = 8
_PROMPT_FAILURES_IN_A_ROW = 64  # One long or flagged episode fails at each of its later steps.
_REFUSALS = (400, 422, 500, 501)  # Servers give any of these for an option that they lack.
_FATAL = {
    None: "is the server up?",
    401: "check OPENAI_API_KEY",
    404: "check the model's name, and that the URL ends where the API begins, often in /v1",
    429: "lower --teacher-requests or --endpoint-requests, or check the quota",
}
_LIMIT_REACHED = re.compile(r"(max_tokens|output limit).* reached")
_LIMIT_TOO_HIGH = re.compile(r"too large|exceed|at most|maximum|less than|range|>")


def _expose_error(response: Any) -> None:
    """Give an error that came as HTTP 200, as OpenRouter's do, its real status."""
    with suppress(ValueError, AttributeError):  # The body is no JSON object, and so no error body.
        if response.status_code == 200 and (error := json.loads(response.read()).get("error")):
            code = error.get("code") if isinstance(error, dict) else None
            response.status_code = code if code in range(400, 600) else 502


def _refused_option(error: openai.APIStatusError, body: Record) -> str | None:
    """The option that a server may have refused a request for."""
    if error.status_code not in _REFUSALS:
        return None
    # A status of 500 may quote a reply that failed to parse, whatever words it holds.
    words = re.findall(r"\w+", error.message) if error.status_code != 500 else []
    options = ("temperature", "seed", "max_tokens", "max_completion_tokens")
    return next(
        (name for name in (*filter(words.__contains__, options), "n") if name in body), None
    )


def _without(body: Record, option: str) -> Record:
    rest = {name: value for name, value in body.items() if name != option}
    if option == "max_tokens" and option in body:
        rest["max_completion_tokens"] = body[option]  # Newer models know only this name.
    return rest


class Client:
    """One model on an OpenAI-compatible server."""

    def __init__(self, url: str, model: str, *, requests: int = 8) -> None:
        check_url(url)
        check_range("requests", requests, 1)
        self.url, self.model, self.requests = url.rstrip("/"), model, requests
        http = openai.DefaultHttpxClient(event_hooks={"response": [_expose_error]})
        self._client = openai.OpenAI(
            base_url=self.url, api_key=api_key(), max_retries=_RETRIES, http_client=http
        )
        self._unsupported: frozenset[str] = frozenset()
        self._failures, self.has_answered = 0, False

    def __getstate__(self) -> tuple[str, str, int]:
        """A copy in another process opens its own connections."""
        return self.url, self.model, self.requests

    def __setstate__(self, state: tuple[str, str, int]) -> None:
        Client.__init__(self, *state[:2], requests=state[2])

    @cached_property
    def served_model(self) -> Record | None:
        """What the server's list of models says of the weights behind the name, if anything."""
        try:
            page = self._client.with_options(max_retries=0, timeout=10).models.list()
            listed = [model.to_dict(warnings=False) for model in page.data or ()]
        except (openai.APIError, AttributeError):  # It is down, or has no such list.
            return None
        named = [each for each in listed if each.get("id") in (self.model, f"{self.model}:latest")]
        if len(found := named or listed) != 1:  # llama-server answers to any name.
            return None
        # Ollama dates a model by its last change. Other servers give the time of the request.
        dated = ("created",) if found[0].get("owned_by") == "library" else ()
        return {key: found[0].get(key) for key in ("id", "root", "meta", *dated)}

    def request(self, **body: Any) -> list[ServedReply]:
        """At least one reply, each of which has a text or a call.

        Raises:
            RequestError: if this request failed, and others may succeed.
            ActPRMError: if none will.
        """
        for option in self._unsupported:
            body = _without(body, option)
        try:
            response = self._create(body)
        except openai.APIError as error:
            # The error that caused these may quote the key, and so is not chained.
            status = getattr(error, "status_code", None)
            said = without_key(f"{self.url} failed: {error.message}")[:400].rstrip(".")
            if status is None or status in _FATAL:
                raise ActPRMError(f"{said}; {_FATAL[status]}") from None
            if status == 403 and not self.has_answered:  # It may also mean one flagged prompt.
                said += f"; {_FATAL[401]}"
            raise (PromptError if status < 500 else RequestError)(said) from None
        if not hasattr(response, "choices"):
            raise ActPRMError(f"{self.url} sent no chat completion; {_FATAL[404]}")
        return ServedReply.all_of(response.to_dict(warnings=False), self.url)

    def _create(self, body: Record) -> Any:
        """Send a request, and send it again without each option that the server refuses."""
        try:
            return self._client.chat.completions.create(model=self.model, **body)
        except openai.APIStatusError as error:
            if error.status_code == 400 and _LIMIT_REACHED.search(error.message):
                raise CutOffError(self.url) from None
            if (option := _refused_option(error, body)) is None:
                raise
            is_too_high = option.startswith("max_") and _LIMIT_TOO_HIGH.search(error.message)
        if is_too_high:  # The server's own limit is the lower one.
            return self._create({name: body[name] for name in body.keys() - {option}})
        response = self._create(_without(body, option))
        if option in {"temperature", "seed"} - self._unsupported:
            message = f"{self.url} takes no {option}, and so uses its own"
            warnings.warn(message, ActPRMWarning, stacklevel=1)
        self._unsupported |= {option}
        return response

    def map(
        self, work: Callable[[_Job], _Result], jobs: Iterable[_Job]
    ) -> Sequence[_Result | RequestError]:
        """Do several jobs at once, and give each one's result or its ``RequestError``.

        Raises:
            ActPRMError: if so many jobs in a row have failed that the server seems broken.
        """
        stop = Event()

        def attempt(job: _Job) -> _Result | RequestError:
            try:
                return RequestError("the job was stopped") if stop.is_set() else work(job)
            except RequestError as failure:
                return failure
            except ActPRMError:
                stop.set()
                raise

        with ThreadPoolExecutor(self.requests) as pool:
            try:
                results = list(pool.map(attempt, jobs))
            finally:
                stop.set()
        for result in results:
            self._failures = self._failures + 1 if isinstance(result, RequestError) else 0
            self.has_answered |= self._failures == 0
        is_prompts_fault = self.has_answered and results and isinstance(results[-1], PromptError)
        limit = _PROMPT_FAILURES_IN_A_ROW if is_prompts_fault else _FAILURES_IN_A_ROW
        if results and self._failures >= limit:
            raise ActPRMError(f"{self._failures} requests in a row failed; lately, {results[-1]}")
        return results
