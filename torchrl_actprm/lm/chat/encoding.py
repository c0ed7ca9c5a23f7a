"""Conversations, thoughts and actions as token ids.

A reply is put together from token ids: the thought's opening, the sampled thought, its closing,
the action and the end of the turn. So every span is known from lengths alone.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Final, TypeVar

from transformers import PreTrainedTokenizerBase

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.context import Context, Messages, Window, fit
from torchrl_actprm.data.conversation import Conversation, Message, ToolCall
from torchrl_actprm.data.hindsight import with_examples, with_hindsight
from torchrl_actprm.data.reply import Thought, Tokens, View
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.data.worked_examples import WorkedExample
from torchrl_actprm.evidence.quotes import NOTHING, SEPARATOR, units
from torchrl_actprm.lm.chat import serving
from torchrl_actprm.lm.chat.forms import TOOL
from torchrl_actprm.lm.chat.overflow import why_too_long
from torchrl_actprm.lm.chat.template import Template
from torchrl_actprm.lm.chat.versions import FORMS_VERSION
from torchrl_actprm.lm.constraint import Constraint
from torchrl_actprm.lm.spans import Sample, Sampling, Stop

_Shown = tuple[Message | None, tuple[WorkedExample, ...]]  # A revealed action, and examples.
_REMEMBERED = 256
_CHARS_A_TOKEN = 6  # More than most text has.
_SEAM_TOKENS = 64  # More than cutting a text in two can add.

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _remember(recent: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
    if len(recent) >= _REMEMBERED:
        del recent[next(iter(recent))]
    return recent.setdefault(key, value)


class Chat:
    """Renders prompts and replies for one tokenizer. A ``LanguageModel`` has one as ``chat``.

    Args:
        tokenizer: with the model's chat template, if it has one.
        context: what a prompt shows.
        max_tokens: the context length.
        vocab_size: the number of logits, where that is not the tokenizer's size.
        end_tokens: further tokens with which the model may end a turn.
        optional_thoughts: whether an agent that does not think starts with an empty thought. A
            model that is trained with thought dropout needs this.
        forms_version: of the rules that choose the forms of thoughts and calls. A saved model
            keeps the version that it was trained with.

    Attributes:
        quoting: whether a thought that is drawn from the state can only be quotes of it. Training
            on quotes sets it, and it is saved with the model.
        opening: the forced tokens before a thought.
        empty_thought: a thought's delimiters with nothing between them.
        end_tokens: those that end a turn.
        counts: of the ``prompts`` rendered, those ``windowed`` to fit, and the observations
            ``shortened`` in them.

    Examples:
        >>> from torchrl_actprm.data import Message
        >>> from torchrl_actprm.lm import LanguageModel
        >>> chat = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").chat
        >>> chat.decode(chat.action_tokens(Message("assistant", "turn left")))
        'turn left<|im_end|>'
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        context: Context,
        *,
        max_tokens: int,
        vocab_size: int | None = None,
        end_tokens: Sequence[int] = (),
        optional_thoughts: bool = False,
        forms_version: int = FORMS_VERSION,
    ) -> None:
        self.tokenizer = tokenizer
        self.context: Final = context
        self.max_tokens: Final = max_tokens
        self.counts: Counter[str] = Counter()
        self.optional_thoughts, self.quoting = optional_thoughts, False
        self._size = len(tokenizer) if vocab_size is None else vocab_size
        self._further_ends = tuple(end_tokens)
        self._probe(forms_version)

    def use_forms(self, version: int) -> None:
        """Render with the forms of this version from now on, as a resumed run must."""
        if version != self.forms_version:
            self._probe(version)

    def _probe(self, version: int) -> None:
        tokenizer, self.forms_version = self.tokenizer, version
        self._recent: dict[tuple[Conversation, int, _Shown | None], Tokens] = {}
        self._constraints: dict[Conversation, Constraint] = {}
        self._template = Template(tokenizer, version)
        forms = self._template.forms
        self._thoughts = forms.thoughts
        self.opening = self._encode(self._thoughts.opening)
        self._closing = self._encode(self._thoughts.closing)
        self.empty_thought = self.opening + self._closing

        controls = set(tokenizer.convert_tokens_to_ids(sorted(self._template.stock.controls)))
        self._turn_end = self._end_of(forms.turn_end, controls)
        self._call_end = self._end_of(forms.calls.end or forms.turn_end, controls)
        ends = {self._turn_end[-1], self._call_end[-1], tokenizer.eos_token_id, *self._further_ends}
        self.end_tokens = sorted(ends - {None})
        self._unused = tuple(range(len(tokenizer), self._size))
        banned = controls - set(self._encode(self._thoughts.marker))
        self._banned = (*sorted(token for token in banned if token < self._size), *self._unused)

    def _end_of(self, following: str, controls: set[int]) -> Tokens:
        """What ends an action: the text that follows it, up to the first control token."""
        after = self._encode(following)
        last = next((i for i, token in enumerate(after) if token in controls), None)
        if last is None and self.tokenizer.eos_token_id is None:
            raise ActPRMError("the model's chat template has no token that ends a turn")
        return (self.tokenizer.eos_token_id,) if last is None else after[: last + 1]

    @property
    def no_thought(self) -> Tokens:
        """What a reply that doesn't think starts with: the empty thought, if the model knows it."""
        return self.empty_thought if self._thoughts.native or self.optional_thoughts else ()

    @property
    def forms(self) -> dict[str, bool]:
        """What probing the chat template found."""
        return {
            "native_thoughts": self._thoughts.native,
            "native_tools": self._template.forms.calls.native,
            "keeps_thoughts": self._thoughts.kept,
        }

    @property
    def reply_markup(self) -> set[int]:
        """The control tokens that replies hold, around a thought or a call and at their end."""
        call = self.action_tokens(Message("assistant", tool_calls=(ToolCall("look"),)))
        tokens = {*self.empty_thought, *call, *self._turn_end}
        return tokens & self.tokenizer.added_tokens_decoder.keys()

    def preserves_prefixes(self, *, think: bool, tools: bool) -> bool:
        """Whether the next prompt begins with the last prompt and its reply, in a short talk."""
        call = Message("assistant", tool_calls=(ToolCall("look"),)), Message("tool", "A door.")
        reply = Message("assistant", "Done."), Message("user", "Again.")
        turns, schemas = ([call, reply, reply], [dumps(TOOL)]) if tools else ([reply, reply], [])
        messages: Messages = Message("system", "Be brief."), Message("user", "Look.")
        thought = "I will." if think else None
        lead = self.decode(self.no_thought if thought is None else self.thought_tokens(thought))
        for action, observation in turns:
            said = self._template.prompt(messages, schemas) + lead
            said += self._template.action_text(action)
            messages += (action.action(thought=thought), observation)
            if not self._template.prompt(messages, schemas).startswith(said):
                return False
        return True

    def _tokenize(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _tokenize_within(self, text: str, limit: int) -> Tokens | None:
        """The tokens, if they are at most ``limit``. Of a far longer text, only a part is read."""
        chars = (self.max_tokens + _SEAM_TOKENS) * _CHARS_A_TOKEN
        while chars < len(text):
            if len(self._tokenize(text[:chars])) > limit + _SEAM_TOKENS:
                return None
            chars *= 2
        tokens = self._tokenize(text)
        return tokens if len(tokens) <= limit else None

    def _encode(self, text: str) -> Tokens:
        """``text`` inside a sequence, without the space that some tokenizers put at the start."""
        anchor, joined = self._tokenize("\n"), self._tokenize("\n" + text)
        return joined[len(anchor) :] if joined[: len(anchor)] == anchor else self._tokenize(text)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of ``tokens``, control tokens included."""
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def _window(
        self, state: Conversation, action_room: int, shown: _Shown | None
    ) -> tuple[Window, Tokens]:
        if not state.messages:
            raise ActPRMError("there is nothing to reply to: the conversation has no messages")
        room = len(self.empty_thought) + self.context.thought_tokens + action_room
        rendered: dict[Messages, Tokens] = {}

        def with_shown(messages: Messages) -> Messages:
            action, examples = shown or (None, ())
            if action is None:
                return with_examples(messages, examples)
            return with_hindsight(messages, action, examples)

        def fits(messages: Messages) -> bool:
            text = self._template.prompt(with_shown(messages), state.tools)
            if (tokens := self._tokenize_within(text, self.max_tokens - room)) is not None:
                rendered[messages] = tokens
            return tokens is not None

        try:
            window = fit(state.messages, self.context, limit=self.max_tokens, fits=fits)
        except ActPRMError as error:
            if "do not fit a context" not in str(error):
                raise
            context = replace(self.context, max_tokens=self.max_tokens)
            cause = why_too_long(self.tokenizer, context, state, action_room, with_shown(()))
            raise ActPRMError(cause) from error
        return window, rendered[window.messages]

    def _fit(self, state: Conversation, action_room: int, shown: _Shown | None) -> Tokens:
        """Sampler, scorer and loss all ask for the same prompts, so recent ones are remembered."""
        if (known := self._recent.get((state, action_room, shown))) is not None:
            return known
        window, tokens = self._window(state, action_room, shown)
        windowed = int(window.dropped_turns > 0)
        self.counts.update(prompts=1, windowed=windowed, shortened=window.shortened)
        return _remember(self._recent, (state, action_room, shown), tokens)

    def visible(self, state: Conversation) -> Conversation:
        """The part of ``state`` that its prompt shows."""
        window, _ = self._window(state, self.context.action_tokens, None)
        return replace(state, messages=window.messages)

    def prompt(
        self, state: Conversation, *, action_length: int = 0, examples: Sequence[WorkedExample] = ()
    ) -> Tokens:
        """The prompt for ``state``, with room left for a thought and an action.

        Args:
            state: the conversation so far.
            action_length: the length of an action to be scored, in case it is longer than the
                context's ``action_tokens``. A proposal never gives it, and so can't depend on it.
            examples: shown as earlier turns, each with its thought before its action.
        """
        shown = (None, tuple(examples)) if examples else None
        return self._fit(state, max(action_length, self.context.action_tokens), shown)

    def hindsight_prompt(
        self, state: Conversation, action: Message, examples: Sequence[WorkedExample] = ()
    ) -> Tokens:
        """The prompt that shows ``action`` and asks for the thought behind it."""
        return self._fit(state, 0, (action, tuple(examples)))

    def action_tokens(self, action: Message) -> Tokens:
        """The action's tokens and the end of the turn, without any thought or narration."""
        if action.is_blank:
            raise ActPRMError("an action has no tokens: it needs some text or a tool call")
        end = self._call_end if action.tool_calls else self._turn_end
        return self._encode(self._template.action_text(action)) + end

    def reads_back(self, action: Message) -> bool:
        """Whether the model, by writing this action's tokens, would make its calls."""
        return self._template.reads_back(action)

    def thought_tokens(self, thought: str) -> Tokens:
        """A logged thought's tokens, with its delimiters."""
        return self.opening + self._encode(self._template.thought_text(thought)) + self._closing

    def encode_thought(self, thought: Thought) -> Thought:
        """A thought that came as text, with tokens and within the length limit. Others stay."""
        if thought.tokens:
            return thought
        tokens = self._encode(self._template.thought_text(thought.text))
        kept = tokens[: self.context.thought_tokens]
        return replace(
            thought,
            text=thought.text if kept == tokens else self.decode(kept).strip(),
            opening=self.opening,
            sampled=kept,
            closing=self._closing,
            log_probs=(),
            capped=thought.capped or kept != tokens,
        )

    def whole_text(self, state: Conversation) -> str:
        """The prompt as text, as if the context had no length limit."""
        shown = fit(state.messages, self.context, limit=self.max_tokens, fits=lambda _: True)
        return self._template.prompt(shown.messages, state.tools)

    def length(self, state: Conversation) -> int:
        """The tokens of that text."""
        return len(self._tokenize(self.whole_text(state)))

    def portable_template(self, *, think: bool = True) -> str:
        """A chat template with which a server renders that text, for an agent that may think."""
        return serving.chat_template(self._template, self.context, think=think)

    def response_template(self) -> Record:
        """What transformers' response parser needs to read this model's replies."""
        ends = self.tokenizer.convert_ids_to_tokens(self.end_tokens)
        return serving.response_template(self._template, ends)

    @property
    def stock_template(self) -> str:
        """The chat template that the model came with."""
        return self._template.stock.source

    def thought_sampling(self, temperature: float) -> Sampling:
        """How thoughts are drawn: without control tokens, so that an action always follows."""
        return Sampling(temperature=temperature, banned=self._banned)

    def quote_constraint(self, state: Conversation) -> Constraint:
        """Allows the thoughts that are whole quotes of what the prompt for ``state`` shows."""
        if (known := self._constraints.get(state)) is not None:
            return known
        quotes = dict.fromkeys([NOTHING, *(quote.text for quote in units(self.visible(state)))])
        texts, banned = list(map(self._template.thought_text, quotes)), set(self._banned)
        first, later = (
            tuple(filter(banned.isdisjoint, map(self._encode, each)))
            for each in (texts, [SEPARATOR + text.lstrip() for text in texts[1:]])
        )
        return _remember(self._constraints, state, Constraint(first, later, self._closing))

    def allowed(self, state: Conversation, thought: Thought) -> tuple[Tokens, ...]:
        """For a ``Span``: what could have been drawn in place of each token of ``thought``."""
        if not thought.quoted:
            return ()
        return tuple(self.quote_constraint(state).allowed(thought.sampled[:-1]))

    def action_sampling(self, temperature: float) -> Sampling:
        """How actions are drawn: from all the tokens that the tokenizer knows."""
        return Sampling(temperature=temperature, banned=self._unused)

    def thought_stop(self) -> Stop:
        """Where a thought ends: at its closing mark."""
        return Stop(texts=(self._thoughts.marker,))

    def action_stop(self, texts: Sequence[str] = ()) -> Stop:
        """Where an action ends: with the turn, or at one of these texts."""
        return Stop(tokens=tuple(self.end_tokens), texts=tuple(texts))

    def ends_thought(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these sampled tokens completes the thought's closing mark."""
        return self.thought_stop().is_met(tokens, self.decode)

    def ends_action(self, tokens: Sequence[int]) -> bool:
        """Whether the last of these sampled tokens ends the turn."""
        return tokens[-1] in self.end_tokens

    def read_thought(
        self, sample: Sample, *, temperature: float, proposal: View = "state", frozen: bool = False
    ) -> Thought:
        """A sampled thought, with whatever of its closing the model did not write itself."""
        text, _, written = self.decode(sample.tokens).partition(self._thoughts.marker)
        rest = self._thoughts.closing.partition(self._thoughts.marker)[2]
        return Thought(
            text=text.strip(),
            opening=self.opening,
            sampled=sample.tokens,
            closing=self._encode(rest.removeprefix(written)) if sample.stopped else self._closing,
            log_probs=sample.log_probs,
            capped=not sample.stopped,
            proposal=proposal,
            frozen=frozen,
            temperature=temperature,
        )

    def read_action(self, tokens: Sequence[int], *, tools: Sequence[str] = ()) -> Message:
        """Generated tokens as tool calls or, if they hold no well-formed call, a plain reply.

        The ``tools``' schemas give the arguments their types, where a call is not JSON.
        """
        body = tokens[:-1] if self.ends_action(tokens) else tokens
        return self.parse_action(self.decode(body), tools=tools)

    def parse_action(self, text: str, *, tools: Sequence[str] = ()) -> Message:
        """The same, of an action's text without the end of the turn."""
        return self._template.read_action(text.strip(), tools)
