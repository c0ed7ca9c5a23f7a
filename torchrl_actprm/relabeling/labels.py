"""A folder of labels: thoughts and scores for a run's logged steps, made once and stored.

It holds ``episodes.jsonl``, canonical logs with every candidate and its score, and ``labels.json``,
which says what made them and what they cost. Labels do not depend on the seed, so runs that differ
only in how they train can share a folder. Labels that a limit cut short stay unfinished, as a
``ResumableFile``, and the next run that has the time goes on with them.
"""

import json
import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import locked, private_folder, write_versioned
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import PREAMBLE, Episode, Message, is_preamble
from torchrl_actprm.data.files import read_versioned
from torchrl_actprm.data.formats.canonical import episode_record, parse_episode
from torchrl_actprm.data.resumable import ResumableFile, changed_keys, side_files
from torchrl_actprm.data.scores import is_scored
from torchrl_actprm.data.traces import lines_of
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.envs.replay import steps_of
from torchrl_actprm.relabeling.job import RelabelJob
from torchrl_actprm.relabeling.relabeller import Label, Relabeller, with_labels
from torchrl_actprm.runs import migrations
from torchrl_actprm.runs.resume import digest

FORMAT_VERSION = 2
_EPISODES, _RECORD = "episodes.jsonl", "labels.json"


def has_labels(folder: Path) -> bool:
    """Whether any step has been labelled into this folder."""
    return (folder / _RECORD).is_file()


def are_whole(folder: Path) -> bool:
    """Whether labelling has come to its end there."""
    return (folder / _EPISODES).is_file()


def labelling_cost(folder: Path) -> Record:
    """The ``seconds`` and ``tokens`` that a folder's labels have taken so far."""
    if not has_labels(folder):
        return {"seconds": 0.0, "tokens": 0}
    return read_versioned(folder / _RECORD, FORMAT_VERSION)["cost"]


def _bare(episode: Episode) -> Episode:
    """Only what a model is shown. A log's other fields may hold keys and addresses."""

    def bare(message: Message) -> Message:
        extra = dumps({PREAMBLE: True} if is_preamble(message) else {})
        return replace(message.shown(thoughts=False), extra=extra)

    return replace(episode, messages=tuple(map(bare, episode.messages)), extra="{}")


class LabelsFolder:
    """The labels that a job makes of some logs.

    Args:
        folder: where they are kept.
        job: how they are made.
        episodes: the training logs. Whole episodes are drawn until they have ``teacher_steps``.
    """

    def __init__(self, folder: Path, job: RelabelJob, episodes: Sequence[Episode]) -> None:
        self._folder, self._file, self._job = folder, folder / _EPISODES, job
        steps, most = job.settings.steps, job.settings.teacher_steps or math.inf
        self._episodes, self._steps = list[Episode](), 0
        for index in sorted(range(len(episodes)), key=lambda i: derive_seed("labels", i)):
            if self._steps < most:
                self._episodes.append(episodes[index])
                indices = steps_of(episodes[index], calls_only=steps.calls_only)
                self._steps += len(indices[: steps.max_turns])

    @property
    def is_finished(self) -> bool:
        """Whether every step has its label. Those at which a server failed have none."""
        return self._file.is_file() and len(self._labels()) == self._steps

    def _labels(self) -> list[Label]:
        return [
            Label(number, index, message.thought, message.extra)
            for number, episode in enumerate(self.read())
            for index, message in enumerate(episode.messages)
            if is_scored(message)
        ]

    def _reopen(self, job: Record) -> None:
        """Take a file that lacks some labels back to being unfinished, with the labels it has."""
        labels, output = self._labels(), ResumableFile(self._file, resume=False, overwrite=True)
        output.begin(job)
        output.add([], labels)
        self._file.unlink()

    def read(self) -> list[Episode]:
        """The episodes that have any labels so far."""
        if self._file.is_file():
            return list(map(parse_episode, map(json.loads, self._file.read_bytes().splitlines())))
        output = ResumableFile(self._file, resume=True, overwrite=True)
        lines = output.partial.read_bytes()[: output.progress["bytes"]].splitlines()
        labels = [Label(*each) for each in output.progress["steps"]]
        return list(map(parse_episode, map(json.loads, lines))) + [
            with_labels(_bare(self._episodes[n]), (each for each in labels if each.episode == n))
            for n in sorted({label.episode for label in labels})
        ]

    def fill(self, *, seconds: float = math.inf, tokens: float = math.inf) -> None:
        """Label the missing steps, for at most ``seconds`` now and ``tokens`` over all runs."""
        job = self._job.identity() | {"logs": digest(map(episode_record, self._episodes))}
        private_folder(self._folder)
        with locked(self._file, wait=True):
            if has_labels(self._folder):
                was = read_versioned(self._folder / _RECORD, FORMAT_VERSION)["job"]
                if changed := changed_keys(was, job):
                    raise ActPRMError(
                        f"the labels in {self._folder} were made with other {changed}; "
                        "give the same, or another folder"
                    )
                if self._file.exists() and not self.is_finished:
                    self._reopen(job)
            elif self._file.exists():
                raise ActPRMError(f"{self._folder} holds {_EPISODES} but no labels; name another")
            is_begun = has_labels(self._folder) and side_files(self._file)[0].exists()
            affordable = not is_begun or labelling_cost(self._folder)["tokens"] < tokens
            if not self._file.exists() and affordable:
                self._label(job, time.monotonic() + seconds, tokens)

    def load(self) -> Relabeller:
        """Load the job's models."""
        relabeller = self._job.load(lambda: self._episodes, scores=True)
        return replace(relabeller, top_k=relabeller.sampler.num_thoughts)

    def _label(self, job: Record, deadline: float, most_tokens: float) -> None:
        start, cost, settings = time.monotonic(), labelling_cost(self._folder), self._job.settings
        # Work that has no record was cut off in its first batch, or was another job's.
        output = ResumableFile(self._file, resume=has_labels(self._folder), overwrite=True)
        models = (self._job.lm.folder, *map(settings.options().get, ("teacher", "scorer")))
        migrations.upgrade_progress(output, models)
        output.begin(job)
        batches = self._job.write(
            self.load(),
            lambda: map(_bare, self._episodes),
            output,
            partial(lines_of, view="state", inline=False),
            time_limit=None if deadline == math.inf else deadline - start,
        )
        tokens = cost["tokens"]
        with closing(batches):  # type: ignore[type-var]
            for more in batches:
                tokens, now = tokens + more, time.monotonic()
                spent = {"seconds": cost["seconds"] + now - start, "tokens": round(tokens)}
                write_versioned(self._folder / _RECORD, FORMAT_VERSION, {"job": job, "cost": spent})
                is_whole = output.progress["episodes"] == len(self._episodes)
                if not is_whole and (now >= deadline or tokens >= most_tokens):
                    break
