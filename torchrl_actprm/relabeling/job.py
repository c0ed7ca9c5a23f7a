"""The relabel stage: it loads the models that its settings name, and writes a resumable file."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cache
from itertools import islice
from typing import Any, TypeVar

from torchrl_actprm._errors import at
from torchrl_actprm._process_group import ALONE, ProcessGroup
from torchrl_actprm._progress import note, progress_bar
from torchrl_actprm.data import Conversation, Episode, read_examples
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm import LanguageModel, stored_fingerprint
from torchrl_actprm.modules import (
    ActionScorer,
    EndpointTeacher,
    ModelTeacher,
    Proposer,
    ThoughtReward,
)
from torchrl_actprm.relabeling.parts import Unscored, make_proposer, make_quoter, make_reward
from torchrl_actprm.relabeling.relabeller import Relabeller
from torchrl_actprm.runs.resume import digest
from torchrl_actprm.settings.relabel import LocalTeacher, Quotes, RelabelSettings, ServedTeacher

T = TypeVar("T")
Episodes = Callable[[], Iterable[Episode]]
_IDENTITY_OPTIONS = (
    *("teacher", "teacher_model", "teacher_history", "frozen_hindsight", "temperature"),
    *("reward", "scorer", "length_penalty", "num_thoughts", "calls_only", "max_turns"),
)


def class_name(part: object | None) -> str | None:
    """What a record says of a user's own proposer or reward."""
    return None if part is None else type(part).__qualname__


@dataclass(frozen=True, kw_only=True)
class RelabelJob:
    """A way to give thoughts to logged steps.

    Args:
        lm: the student.
        settings: they name the teacher, the reward and the scorer.
        seed: decides the proposals.
        proposer: takes the teacher's place.
        reward: takes the place of the settings' reward and scorer.
        progress: whether to show progress on stderr.
        ranks: they share the steps. The first writes the file, inside :meth:`run`.
    """

    lm: LanguageModel
    settings: RelabelSettings
    seed: int = 0
    proposer: Proposer | None = None
    reward: ThoughtReward | None = None
    progress: bool = False
    ranks: ProcessGroup = ALONE

    def identity(self) -> Record:
        """Everything other than the logs that the thoughts depend on, as JSON values."""
        settings, options, model = self.settings, self.settings.options(), self.lm.describe()
        found = {name: options[name] for name in _IDENTITY_OPTIONS if name in options} | {
            "hindsight": settings.proposal.value == "hindsight",
            "scored": settings.best is not None,
            "quotes": isinstance(settings.proposal, Quotes),
            "examples": digest(map(asdict, read_examples(settings.examples))),
            "context": model["context"],
            "quantize": model["quantize"],
            "seed": self.seed,
            "own parts": [class_name(self.proposer), class_name(self.reward)],
            "weights": self._fingerprints(),
        }
        return json.loads(json.dumps(found))

    def _fingerprints(self) -> Record:
        teacher, best, found = self.settings.teacher, self.settings.best, {}
        scoring = None if best is None else best.scoring
        if isinstance(teacher, LocalTeacher):
            with at("teacher"):
                found["teacher"] = stored_fingerprint(teacher.value)
        if scoring is not None and scoring.other_model is not None:
            with at("scorer is none of policy, base and teacher"):
                found["scorer"] = stored_fingerprint(scoring.other_model)
        return found | {"student": self.lm.fingerprint()}

    def load(self, episodes: Episodes, **output: Any) -> Relabeller:
        """Load the models. ``output`` has the ``Relabeller``'s options for what it writes."""
        settings, best, teacher = self.settings, self.settings.best, self.settings.teacher
        if (proposer := self.proposer) is None and isinstance(settings.proposal, Quotes):
            proposer = make_quoter(self.lm, episodes(), settings.steps.calls_only)
        proposer = proposer or make_proposer(self.lm, settings, self.seed)
        scorer = ActionScorer(self.lm, reward=Unscored())
        if best is not None:
            local = proposer.lm if isinstance(proposer, ModelTeacher) else None
            reward = self.reward or make_reward(self.lm, best.scoring, settings.examples, local)
            penalty = best.scoring.length_penalty
            scorer = ActionScorer(self.lm, reward=reward, length_penalty=penalty)
        rows, size = settings.num_envs, None
        if isinstance(teacher, ServedTeacher):
            rows = max(rows, teacher.teacher_requests)  # So that the server is kept busy.
            size = None if teacher.teacher_size is None else teacher.teacher_size * 1e9
        return Relabeller(
            sampler=proposer,
            scorer=scorer,
            num_envs=rows * self.ranks.world_size,
            calls_only=settings.steps.calls_only,
            max_turns=settings.steps.max_turns,
            workers=0 if settings.ray is None else settings.ray.workers,
            ray=None if settings.ray is None else settings.ray.value,
            served_size=size,
            ranks=self.ranks,
            **output,
        )

    def run(self, work: Callable[[], T], load: Callable[[], Relabeller]) -> T:
        """Rank 0 does the ``work``. The others ``load`` their models once it has steps for them."""
        loaded = cache(load)
        return self.ranks.run_on_rank_zero(work, lambda share: loaded().label_next(share))

    def write(
        self,
        relabeller: Relabeller,
        episodes: Episodes,
        output: ResumableFile,
        lines: Callable[[Episode], str],
        *,
        time_limit: float | None = None,
    ) -> Iterator[float]:
        """Label the episodes. After saving each batch of steps, yield the tokens that it cost.

        The caller may stop at any yield. If it does not, the file is finished.
        """
        done, known = output.progress["episodes"], output.progress["steps"]
        if self.progress and isinstance(relabeller.sampler, EndpointTeacher):
            note(_forecast(relabeller, relabeller.sampler, islice(episodes(), done, None)))
        total = sum(len(relabeller.steps(e)) for e in islice(episodes(), done, None)) - len(known)
        with (
            progress_bar("Labelling", total, show=self.progress, time_limit=time_limit) as advance,
            closing(relabeller.stream(episodes(), skip=done, known=known)) as batches,  # type: ignore[type-var]
        ):
            for batch in batches:
                output.add(list(map(lines, batch.finished)), batch.unfinished)
                advance(batch.steps)
                yield batch.tokens
        output.finish()


def _forecast(relabeller: Relabeller, teacher: EndpointTeacher, episodes: Iterable[Episode]) -> str:
    """A sentence on how many requests and tokens a served teacher will need for these episodes."""
    from torchrl_actprm.endpoint.answers import estimated_tokens

    count, cached, asked, tokens = teacher.num_thoughts, 0, 0, 0
    for episode in episodes:
        for index in relabeller.steps(episode):
            state = Conversation(episode.messages[:index], tools=episode.tools)
            action = episode.messages[index].action()
            request = teacher.request(state, action if teacher.proposal == "hindsight" else None)
            if teacher.endpoint.is_cached(request, count):
                cached += 1
            else:
                asked, tokens = asked + 1, tokens + estimated_tokens(request)
    text = (
        f"The teacher will get {asked:,} requests, with about {tokens:,} tokens in and up to "
        f"{asked * count * teacher.max_tokens:,} out. {cached:,} more steps are cached."
    )
    if asked and count > 1:
        text += f" A server that ignores n takes {count} times the requests and tokens in."
    return f"{text} A model that thinks by itself writes more." if asked else text
