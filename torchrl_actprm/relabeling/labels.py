"""Labelling before training: thoughts and scores for the logged steps, made once and stored.

A labels folder holds ``episodes.jsonl``, canonical logs with every candidate and its score, and
``labels.json``, which says what made them and what they cost. No seed bears on them, so runs that
differ only in how they train can share one folder.
"""

import gc
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from filelock import FileLock

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import write_versioned
from torchrl_actprm._progress import note, progress_bar
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data import Episode, LogReader, read_examples
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.data.traces import lines_of
from torchrl_actprm.data.values import Record
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.lm.integrity import weights_digest
from torchrl_actprm.modules import Proposer, ThoughtReward
from torchrl_actprm.relabeling.labellers import ProposerAndScorer, Unscored
from torchrl_actprm.relabeling.relabeller import Relabeller
from torchrl_actprm.runs import budget
from torchrl_actprm.runs.resume import digest
from torchrl_actprm.settings import ActPRMSettings

FORMAT_VERSION = 1
_EPISODES, _RECORD = "episodes.jsonl", "labels.json"
_METHOD = ("teacher", "teacher_model", "teacher_size", "temperature", "reward", "scorer")


def read_labels(folder: Path) -> list[Episode]:
    return list(LogReader(folder / _EPISODES))  # Its notes were given when the logs were read.


def finished_cost(folder: Path) -> Record | None:
    """The ``seconds`` and ``tokens`` that a folder's labels took, if they are all there."""
    if not (folder / _EPISODES).exists():
        return None
    return read_versioned(folder / _RECORD, FORMAT_VERSION)["cost"]


def class_name(part: object | None) -> str | None:
    """What a record says of a user's own proposer or reward."""
    return None if part is None else type(part).__qualname__


@dataclass(frozen=True, kw_only=True)
class Labelling:
    """The work of filling a labels folder.

    Args:
        lm: the student, before training.
        episodes: the training logs.
        settings: they name the teacher, the reward and the scorer.
        proposer: takes the teacher's place.
        reward: takes the place of the settings' reward and scorer.
        progress: whether to show progress on stderr.
    """

    lm: LanguageModel
    episodes: Sequence[Episode]
    settings: ActPRMSettings
    proposer: Proposer | None = None
    reward: ThoughtReward | None = None
    progress: bool = False

    @property
    def _count(self) -> int:
        return (self.settings if self.proposer is None else self.proposer).num_thoughts

    @property
    def _is_scored(self) -> bool:
        return self._count > 1 or self.settings.keep < 1

    def _steps(self, episode: Episode) -> list[int]:
        return steps_of(episode, calls_only=self.settings.calls_only)[: self.settings.max_turns]

    def _chosen(self) -> Iterator[Episode]:
        """Shuffled whole episodes, up to ``teacher_steps``."""
        left = self.settings.teacher_steps
        for index in sorted(range(len(self.episodes)), key=lambda i: derive_seed("labels", i)):
            yield self.episodes[index]
            if left is not None and (left := left - len(self._steps(self.episodes[index]))) <= 0:
                return

    def _job(self, episodes: Sequence[Episode]) -> Record:
        settings, model = self.settings, self.lm.describe()
        job = {name: getattr(settings, name) for name in (*_METHOD, "calls_only", "max_turns")} | {
            "logs": digest(map(episode_record, episodes)),
            "examples": digest(map(asdict, read_examples(settings.examples))),
            "model": [model["base"], self.lm.folder and str(self.lm.folder)],
            "context": model["context"],
            "num_thoughts": self._count,
            "hindsight": settings.proposal != "state",
            "scored": self._is_scored,
            "own parts": [class_name(self.proposer), class_name(self.reward)],
        }
        return json.loads(json.dumps(job))

    def fill(self, folder: Path) -> Record:
        """Label whatever the folder lacks. Returns the ``seconds`` and ``tokens`` that all took."""
        job = self._job(episodes := list(self._chosen()))
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if (folder / _RECORD).is_file():
                was = read_versioned(folder / _RECORD, FORMAT_VERSION)["job"]
                if changed := [name for name in job if was.get(name) != job[name]]:
                    raise ActPRMError(
                        f"the labels in {folder} were made with other {' and '.join(changed)}; "
                        "give the same, or another folder"
                    )
            elif (folder / _EPISODES).exists():
                raise ActPRMError(f"{folder} holds {_EPISODES} but no labels; name another folder")
            if not (folder / _EPISODES).exists():
                self._write(folder, job, episodes)
                gc.collect()  # The teacher must be gone before training needs its memory.
                torch.cuda.empty_cache()
            return read_versioned(folder / _RECORD, FORMAT_VERSION)["cost"]

    def _write(self, folder: Path, job: Record, episodes: Sequence[Episode]) -> None:
        settings, start = replace(self.settings, seed=0), time.monotonic()
        labellers = ProposerAndScorer.load(
            self.lm,
            settings,
            proposal="hindsight" if job["hindsight"] else "state",
            proposer=self.proposer,
            reward=self.reward if self._is_scored else Unscored(),
        )
        relabeller = Relabeller(
            sampler=labellers.proposer,
            scorer=labellers.scorer,
            num_envs=labellers.rows(settings.episodes_at_once),
            calls_only=settings.calls_only,
            max_turns=settings.max_turns,
            top_k=self._count,
            scores=True,
        )
        # Work that has no record was cut off before its first episode, or was another job's.
        begun = (folder / _RECORD).is_file()
        output = ResumableFile(folder / _EPISODES, resume=begun, overwrite=True)
        output.begin(job, weights=weights_digest(self.lm.folder, settings.teacher, settings.scorer))
        cost = read_versioned(folder / _RECORD, FORMAT_VERSION)["cost"] if begun else {}
        seconds, tokens = cost.get("seconds", 0.0), cost.get("tokens", 0) - labellers.tokens()
        done = output.done
        work = [(episode, self._steps(episode)) for episode in episodes[done:]]
        if self.progress and (forecast := labellers.forecast(work)) is not None:
            note(forecast)
        total, limit = sum(len(steps) for _, steps in work), settings.time_limit
        left = None if limit is None else limit * budget.LABELLING_SHARE

        def while_affordable() -> Iterator[Episode]:
            """No episode is begun past the limit, and those in hand are finished."""
            for number, episode in enumerate(episodes):
                used = (tokens + labellers.tokens(), settings.token_limit)
                spent = budget.share_spent((time.monotonic() - start, limit), used)
                if number > done and spent >= budget.LABELLING_SHARE:
                    return
                yield episode

        with progress_bar("Labelling", total, show=self.progress, time_limit=left) as advance:
            for episode in relabeller.stream(while_affordable(), advance, skip=done):
                now, used = time.monotonic() - start, round(tokens + labellers.tokens())
                cost = {"seconds": seconds + now, "tokens": used}
                write_versioned(folder / _RECORD, FORMAT_VERSION, {"job": job, "cost": cost})
                output.add(lines_of(episode, view="state", inline=False))
        output.finish()
        self.lm.forget()
