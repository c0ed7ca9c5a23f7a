"""Proposers whose thoughts come from another model than the one in training, as text."""

import re
from collections.abc import Iterable, Sequence

from torchrl_actprm.data.conversation import Conversation, Message
from torchrl_actprm.data.hindsight import thought_request
from torchrl_actprm.data.reply import Thought, Tokens, View
from torchrl_actprm.data.values import Record
from torchrl_actprm.data.worked_examples import WorkedExample, read_examples
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.modules.proposer import Proposer
from torchrl_actprm.modules.sampler import ThoughtSampler

_ECHO_WORDS = 8
# Chinese and Japanese put no space after a sentence. The other marks are of Arabic, Urdu, Hindi,
# Armenian, Amharic, Burmese and Khmer.
_FULL_STOPS = "\u3002\uff01\uff1f\uff0e\u061f\u06d4\u0964\u0589\u1362\u104b\u17d4"
_CLOSERS = "[\"')\u201d\u2019\u300d\uff09]*"
_SENTENCES = re.compile(rf".*([.!?]{_CLOSERS}(?=\s|$)|[{_FULL_STOPS}]{_CLOSERS})", re.DOTALL)
_LABELS = re.compile(
    r"^\W*thought\W*:\W*?\s+|\n\W*(?:next )?action\W*:.*", re.IGNORECASE | re.DOTALL
)


def _whole_sentences(text: str) -> str:
    """A text that was cut short, up to its last full stop. Without one, it stays as it is."""
    found = _SENTENCES.match(text)
    return text.rstrip("\ufffd") if found is None else found[0]


def _without_echoes(state: Conversation, texts: Iterable[str]) -> list[str]:
    """Leave out the thoughts that open by repeating one of the agent's earlier replies.

    A weak teacher often writes those, and the joint reward would pick them, as they are so likely.
    """
    said = (m.content.split() for m in state.messages if m.role == "assistant" and m.content)
    openings = {tuple(words[:_ECHO_WORDS]) for words in said if len(words) >= _ECHO_WORDS}
    return [text for text in texts if tuple(text.split()[:_ECHO_WORDS]) not in openings]


class ModelTeacher(ThoughtSampler):
    """Thoughts from a local model, which may have any tokenizer.

    The arguments are those of :class:`ThoughtSampler`. The worked examples are shown to a state
    proposal too, and a thought that reaches the length limit loses its unfinished sentence.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.envs import LogReplayEnv, get_objects
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ModelTeacher
        >>> name = "HuggingFaceTB/SmolLM2-360M-Instruct"
        >>> teacher = ModelTeacher(LanguageModel.from_pretrained(name, frozen=True))
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> get_objects(teacher(LogReplayEnv([log]).reset()), "candidates")[0].thoughts[0].tokens
        ()
    """

    def _prompt(self, state: Conversation, action: Message | None) -> Tokens:
        if action is None:
            return self.lm.chat.prompt(state, examples=self.examples)
        return super()._prompt(state, action)

    def _is_frozen(self) -> bool:
        return self.frozen_hindsight and bool(self.lm.trainable_parameters())

    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> Sequence[Sequence[str | Thought]]:
        return [
            _without_echoes(
                state, (_whole_sentences(z.text) if z.capped else z.text for z in group)
            )
            for state, group in zip(states, self._sample(states, actions, seeds), strict=True)
        ]


class EndpointTeacher(Proposer):
    """Thoughts from an OpenAI-compatible server, with the key in ``OPENAI_API_KEY``.

    A reply that is too long for the student loses its unfinished sentence. A step on which the
    server fails gets no thought and a warning, and is counted in ``endpoint.faults``.

    Args:
        lm: the student. The teacher is shown what the student sees, but for past thoughts.
        url: where the API begins, such as ``http://localhost:8080/v1``.
        model: the server's name for the teacher.
        num_thoughts: thoughts a step.
        proposal: whether the teacher is told the logged action (``"hindsight"``) or not.
        examples: by default, the generic ones.
        temperature: of the sampling.
        requests: how many may be in flight at once.
        cache: keep the answers in ``~/.cache/torchrl_actprm``, so that no step is asked about
            twice. If false, the cache is neither read nor written.

    Examples:
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import EndpointTeacher
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> EndpointTeacher(lm, "http://localhost:8080/v1", "teacher").num_thoughts
        4
    """

    def __init__(
        self,
        lm: LanguageModel,
        url: str,
        model: str,
        *,
        num_thoughts: int = 4,
        proposal: View = "hindsight",
        examples: Sequence[WorkedExample] | None = None,
        temperature: float = 1.0,
        requests: int = 8,
        cache: bool = True,
    ) -> None:
        from torchrl_actprm.endpoint.answers import Endpoint  # The openai package loads slowly.

        super().__init__(num_thoughts=num_thoughts, proposal=proposal)
        self.examples = read_examples() if examples is None else tuple(examples)
        self._chat, self.max_tokens = lm.chat, lm.chat.context.thought_tokens
        self.endpoint = Endpoint(
            url,
            model,
            temperature=temperature,
            max_tokens=self.max_tokens,
            requests=requests,
            cache=cache,
        )

    def request(self, state: Conversation, action: Message | None) -> list[Record]:
        """The messages that the server is sent for one step."""
        messages = tuple(message.shown(thoughts=False) for message in state.messages)
        seen = self._chat.visible(Conversation(messages, tools=state.tools))
        return thought_request(seen, action, self.examples, words=max(1, self.max_tokens * 2 // 3))

    def _thought(self, reply: str, cut: bool) -> str:
        fitted = self._chat.encode_thought(Thought(text=_LABELS.sub("", reply).strip()))
        if cut and not fitted.capped and not _SENTENCES.match(fitted.text):
            return ""  # The server broke off the only sentence.
        return _whole_sentences(fitted.text) if cut or fitted.capped else fitted.text

    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> Sequence[Sequence[str | Thought]]:
        answers = self.endpoint.complete(
            list(map(self.request, states, actions)), self.num_thoughts
        )
        return [
            _without_echoes(state, (self._thought(answer.text, answer.cut) for answer in group))
            for state, group in zip(states, answers, strict=True)
        ]
