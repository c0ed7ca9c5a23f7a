"""Chat requests, several at a time, to servers that differ in what they accept.

The ``openai`` package waits out rate limits and tries failed requests again. The key is read from
``OPENAI_API_KEY``, and appears in no file and no message.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from typing import Any, TypeVar

import openai

from torchrl_actprm._errors import ActPRMError, ActPRMWarning, check_range
from torchrl_actprm.endpoint.urls import api_key, check_url, without_key

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_RETRIES = 6
_FAILURES_IN_A_ROW = 8
_REFUSALS = (400, 422, 500, 501)  # Servers give any of these for an option that they lack.
_OPTIONAL = ("temperature", "max_tokens", "seed")
_FATAL = {
    401: "check OPENAI_API_KEY",
    403: "check OPENAI_API_KEY",
    404: "check the model's name, and that the URL ends where the API begins, often in /v1",
    429: "lower --teacher-requests or --endpoint-requests, or check the quota",
}


class RequestError(Exception):
    """A server failed on one request, and may answer others."""


class Client:
    """One model on an OpenAI-compatible server."""

    def __init__(self, url: str, model: str, *, requests: int = 8) -> None:
        check_url(url)
        check_range("requests", requests, 1)
        self.url, self.model, self.requests = url.rstrip("/"), model, requests
        self._client = openai.OpenAI(base_url=self.url, api_key=api_key(), max_retries=_RETRIES)
        self._refused: set[str] = set()
        self._failures, self._answered = 0, False

    def __getstate__(self) -> tuple[str, str, int]:
        """A copy in another process opens its own connections."""
        return self.url, self.model, self.requests

    def __setstate__(self, state: tuple[str, str, int]) -> None:
        Client.__init__(self, *state[:2], requests=state[2])

    def request(self, **body: Any) -> Any:
        """One chat completion. It raises :class:`RequestError`, or worse if no other will do."""
        try:
            response = self._accepted(body)
        except openai.APIError as error:
            status = getattr(error, "status_code", None)
            said = without_key(f"{self.url} failed: {error.message[:300]}")
            # The error that caused these may quote the key.
            if status is None or status in _FATAL:
                advice = "is the server up?" if status is None else _FATAL[status]
                raise ActPRMError(f"{said.rstrip('.')}; {advice}") from None
            raise RequestError(said) from None
        if not hasattr(response, "choices"):
            raise ActPRMError(f"{self.url} sent no chat completion; {_FATAL[404]}")
        return response

    def _accepted(self, body: dict[str, Any]) -> Any:
        """The request is sent again without each option that the server refuses."""
        refused = set(self._refused)
        while True:
            sent = {name: value for name, value in body.items() if name not in refused}
            if "max_tokens" in refused & body.keys():
                sent["max_completion_tokens"] = body["max_tokens"]
            try:
                response = self._client.chat.completions.create(model=self.model, **sent)
            except openai.APIStatusError as error:
                # A status of 500 may quote a reply that failed to parse, whatever words it holds.
                words = re.findall(r"\w+", error.message) if error.status_code != 500 else []
                suspects = set(_OPTIONAL).intersection(words)
                suspects = suspects & sent.keys() or {"n"} & sent.keys()
                if error.status_code not in _REFUSALS or not suspects:
                    raise
                refused |= suspects
            else:
                for name in sorted((refused - self._refused) & {"temperature", "seed"}):
                    message = f"{self.url} takes no {name}, and so uses its own"
                    warnings.warn(message, ActPRMWarning, stacklevel=1)
                self._refused |= refused
                return response

    def map(self, work: Callable[[_Job, Event], _Result], jobs: Iterable[_Job]) -> list[_Result]:
        """Do several jobs at once. After an error or Ctrl-C, the event tells them to stop."""
        stop = Event()

        def stopping_the_others(job: _Job) -> _Result:
            try:
                return work(job, stop)
            except ActPRMError:
                stop.set()
                raise

        with ThreadPoolExecutor(self.requests) as pool:
            try:
                return list(pool.map(stopping_the_others, jobs))
            finally:
                stop.set()

    def report(self, failures: Sequence[str | None], answered: bool, consequence: str) -> None:
        """Warn of each job's failure, or give up if the server seems to fail on all."""
        self._answered |= answered
        for failure in failures:
            self._failures = 0 if failure is None else self._failures + 1
        for failure in filter(None, failures):
            if self._failures >= _FAILURES_IN_A_ROW or not self._answered:
                raise ActPRMError(failure)
            warnings.warn(f"{consequence}, as {failure}", ActPRMWarning, stacklevel=3)
