"""Writing the best thought into each step of some logs."""

import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_actprm._errors import ActPRMError, check_range, require
from torchrl_actprm._process_group import ALONE, ProcessGroup
from torchrl_actprm._progress import progress_bar
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation, Episode, Message
from torchrl_actprm.data.scores import NO_THOUGHT_SCORE, SCORE, THOUGHTS
from torchrl_actprm.data.values import dumps
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.lm.chat.fitting import FitCheck
from torchrl_actprm.modules import ActionScorer, EndpointTeacher, Proposer, ThoughtSampler
from torchrl_actprm.relabeling.parts import size_of, weighted_tokens
from torchrl_actprm.runs.preflight import check_actions

_AHEAD = 4  # The most episodes per row that are started but not yet saved.


class Label(NamedTuple):
    """What was written into one message of the episode with this number."""

    episode: int
    message: int
    thought: str | None
    extra: str


class Progress(NamedTuple):
    """What one batch of steps did.

    Attributes:
        finished: the episodes that are whole now, in order.
        unfinished: all the labels of later episodes so far.
        steps: how many steps it labelled.
        tokens: what the models computed for them, each weighted by its size.
    """

    finished: list[Episode]
    unfinished: list[Label]
    steps: int
    tokens: float


@dataclass
class _OpenEpisode:
    number: int
    episode: Episode
    shown: list[Message]
    steps: deque[int]
    labels: list[Label]

    def add(self, label: Label) -> None:
        self.steps.remove(label.message)
        self.shown[label.message] = replace(self.shown[label.message], thought=label.thought)
        self.labels.append(label)


def with_labels(episode: Episode, labels: Iterable[Label]) -> Episode:
    messages = list(episode.messages)
    for _, index, thought, extra in labels:
        messages[index] = replace(messages[index], thought=thought, extra=extra)
    return replace(episode, messages=tuple(messages))


@dataclass(frozen=True, kw_only=True)
class Relabeller:
    """Streams episodes through a proposer and a scorer. Most arguments are those of ``relabel``.

    Args:
        served_size: the parameters of a served teacher. By default, as many as the scorer's model.
        ranks: they share each batch of steps. All but the first call ``label_next`` when asked.
    """

    sampler: Proposer
    scorer: ActionScorer
    num_envs: int
    calls_only: bool
    only_missing: bool = False
    top_k: int | None = None
    scores: bool = False
    max_turns: int | None = None
    workers: int = 0
    ray: str | None = None
    served_size: float | None = None
    ranks: ProcessGroup = ALONE

    def __post_init__(self) -> None:
        check_range("num_envs", self.num_envs, 1)
        check_range("top_k", self.top_k, 1, self.sampler.num_thoughts)
        check_range("workers", self.workers, 0)
        if (self.workers > 0) != (self.ray is not None):
            raise ActPRMError("workers and ray go together here, as in --workers 2 --ray local")
        if self.ray is not None and self.ranks.world_size > 1:
            raise ActPRMError("under torchrun the ranks share the steps; leave out workers and ray")
        if self.ray is not None:
            require("ray")

    def steps(self, episode: Episode) -> list[int]:
        steps = steps_of(episode, calls_only=self.calls_only)[: self.max_turns]
        return [i for i in steps if not (self.only_missing and episode.messages[i].logged_thought)]

    def _tokens(self) -> float:
        student = self.scorer.lm
        parts = {*self.sampler.modules(), *self.scorer.modules()}
        local = sum(weighted_tokens(m, student) for m in parts if isinstance(m, LanguageModel))
        if not isinstance(self.sampler, EndpointTeacher):
            return local
        weight = 1.0 if self.served_size is None else self.served_size / size_of(student)
        return local + weight * self.sampler.endpoint.tokens

    def _open(self, number: int, episode: Episode, known: Sequence[Label]) -> _OpenEpisode:
        shown = [message.shown(thoughts=self.only_missing) for message in episode.messages]
        work = _OpenEpisode(number, episode, shown, deque(self.steps(episode)), [])
        for label in known:
            if label.episode == number:
                work.add(label)
        return work

    def _label(self, work: _OpenEpisode, index: int, step: TensorDictBase) -> Label:
        extra = json.loads(work.episode.messages[index].extra)
        for name in (THOUGHTS, SCORE, NO_THOUGHT_SCORE):
            extra.pop(name, None)  # An earlier relabelling's.
        thought = get_objects(step, "action")[0].message.thought
        texts = [each.text for each in get_objects(step, "candidates")[0].thoughts]
        if isinstance(self.sampler, EndpointTeacher) and not any(texts):
            return Label(work.number, index, None, dumps(extra))  # The server failed on this step.
        if self.scores:
            extra[SCORE] = float(step["candidate_log_reward"][step["chosen"]])
            extra[NO_THOUGHT_SCORE] = float(step["no_thought_log_reward"])
        if self.top_k is not None:
            logs = step["candidate_log_reward"].tolist()
            ranks = sorted(range(len(logs)), key=lambda i: (i != int(step["chosen"]), -logs[i]))
            extra[THOUGHTS] = [
                {"text": texts[i], "likelihood": math.exp(logs[i]), "log_likelihood": logs[i]}
                for i in ranks[: self.top_k]
            ]
        return Label(work.number, index, thought, dumps(extra))

    @torch.no_grad()
    def label_next(self, works: Sequence[_OpenEpisode]) -> tuple[list[Label], float]:
        """The label of each episode's next step, and the tokens that they cost."""
        if not works:
            return [], 0.0
        before = self._tokens()
        size, places = [len(works)], [work.steps[0] for work in works]
        pairs = list(zip(works, places, strict=True))
        states = [Conversation(tuple(w.shown[:i]), tools=w.episode.tools) for w, i in pairs]
        batch = TensorDict(
            observation=stack_objects(states, size),
            logged_action=stack_objects([w.shown[i].action() for w, i in pairs], size),
            episode_id=torch.tensor([[derive_seed(work.number)] for work in works]),
            turn=torch.tensor(places)[:, None],
            rollout=torch.zeros(*size, 1, dtype=torch.int64),
            batch_size=size,
        )
        steps = zip(pairs, self.scorer(self.sampler(batch)).unbind(0), strict=True)
        return [self._label(work, i, step) for (work, i), step in steps], self._tokens() - before

    def stream(
        self, episodes: Iterable[Episode], *, skip: int = 0, known: Iterable[Any] = ()
    ) -> Iterator[Progress]:
        """Label the episodes after the first ``skip``. Steps whose labels are ``known`` keep them.

        An episode's thoughts are seeded by its number, so they do not depend on where work stopped.
        """
        upcoming, labels = islice(enumerate(episodes), skip, None), [Label(*x) for x in known]
        if self.ray is None:
            return self._stream(upcoming, labels)
        from torchrl_actprm.relabeling.remote import map_on_ray

        def label_part(part: list[tuple[int, Episode]]) -> Progress:
            batches = list(self._stream(iter(part), labels))
            return Progress(
                [episode for batch in batches for episode in batch.finished],
                [label for label in labels if label.episode > part[-1][0]],
                sum(batch.steps for batch in batches),
                sum(batch.tokens for batch in batches),
            )

        parts = iter(lambda: list(islice(upcoming, self.num_envs)), [])
        return map_on_ray(
            label_part, parts, address=self.ray, workers=self.workers, model=self.scorer
        )

    def _stream(
        self, upcoming: Iterator[tuple[int, Episode]], known: Sequence[Label]
    ) -> Iterator[Progress]:
        begun: deque[_OpenEpisode] = deque()
        while True:
            active = [work for work in begun if work.steps]
            has_room = len(active) < self.num_envs and len(begun) < _AHEAD * self.num_envs
            if has_room and (numbered := next(upcoming, None)) is not None:
                begun.append(self._open(*numbered, known))
                continue
            if not begun:
                return
            finished, latest = [], begun[-1].number
            labels, costs = zip(*self.ranks.delegate(active, self.label_next), strict=True)
            for work, label in zip(active, chain(*labels), strict=True):
                work.add(label)
            while begun and not begun[0].steps:
                work = begun.popleft()
                finished.append(with_labels(work.episode, work.labels))
            unfinished = [label for work in begun for label in work.labels]
            unfinished += (label for label in known if label.episode > latest)
            yield Progress(finished, unfinished, len(active), sum(costs))


def relabel(
    episodes: Sequence[Episode],
    sampler: Proposer,
    scorer: ActionScorer,
    *,
    num_envs: int = 4,
    calls_only: bool = False,
    only_missing: bool = False,
    top_k: int | None = None,
    scores: bool = False,
    workers: int = 0,
    ray: str | None = None,
    progress: bool = False,
) -> list[Episode]:
    """The same episodes in the same order, with each step's best thought. Nothing else changes.

    Args:
        episodes: the logs.
        sampler: proposes the thoughts.
        scorer: picks one a step.
        num_envs: how many episodes are worked on at once.
        calls_only: whether only tool calls get a thought.
        only_missing: whether turns that have a thought, or narration, keep it and get no other.
        top_k: also keep this many thoughts a step, best first, in the message's extra field
            ``thoughts``. Each has its ``text``, and the scorer's ``likelihood`` of the action.
        scores: also write the log-rewards of the best thought and of none, in the extra fields
            ``thought_score`` and ``no_thought_score``.
        workers: how many Ray workers share the episodes. One that dies is replaced.
        ray: where they run: ``"local"``, or a cluster's address.
        progress: whether to show progress on stderr.

    Examples:
        >>> from torchrl_actprm.data import Episode, Message
        >>> from torchrl_actprm.lm import LanguageModel
        >>> from torchrl_actprm.modules import ActionScorer, ThoughtSampler
        >>> from torchrl_actprm.trainers import relabel
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> action = relabel([log], ThoughtSampler(lm), ActionScorer(lm))[0].messages[1]
        >>> action.content, action.thought is not None
        ('Hi.', True)
    """
    in_hindsight = isinstance(sampler, ThoughtSampler) and sampler.proposal == "hindsight"
    fit = FitCheck(scorer.lm.chat, examples=sampler.examples if in_hindsight else None)
    check_actions(scorer.lm, episodes, calls_only=calls_only, fit=fit)
    job = Relabeller(
        sampler=sampler,
        scorer=scorer,
        num_envs=num_envs,
        calls_only=calls_only,
        only_missing=only_missing,
        top_k=top_k,
        scores=scores,
        workers=workers,
        ray=ray,
    )
    total, labelled = sum(len(job.steps(episode)) for episode in episodes), []
    with progress_bar("Relabelling", total, show=progress) as advance:
        for batch in job.stream(episodes):
            labelled += batch.finished
            advance(batch.steps)
    return labelled
