"""Relabelling whole logs into a file: ``actprm relabel``, and the traces of a comparison."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import locked
from torchrl_actprm._progress import note
from torchrl_actprm.data.reply import View
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.data.traces import lines_of
from torchrl_actprm.endpoint.urls import is_url
from torchrl_actprm.relabeling.job import Episodes, RelabelJob
from torchrl_actprm.relabeling.relabeller import Relabeller
from torchrl_actprm.runs import migrations
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.settings.relabel import RelabelSettings

_FOR_A_TEACHER = ("examples", "num_thoughts", "temperature", "calls_only", "length_penalty")
_OWN_THOUGHTS = {"proposal": "state", "temperature": 1.0, "reward": "exact", "scorer": "policy"}


def relabel_settings(trained: Recipe | None, **changes: Any) -> RelabelSettings:
    """How a model that this recipe trained is best used to relabel, with ``changes`` on top."""
    options = {} if trained is None or trained.on_logs is None else trained.options()
    kept = (*_FOR_A_TEACHER, "frozen_hindsight", "reward", "scorer")
    usual = {"reward": "mean", "scorer": "policy"} | {k: options[k] for k in kept if k in options}
    if "teacher_steps" in options or options.get("mode") == "self-training":
        usual |= _OWN_THOUGHTS  # They are all that it learned.
    if (teacher := changes.get("teacher")) is not None:
        usual = {name: usual[name] for name in _FOR_A_TEACHER if name in usual}
        usual["scorer"] = "policy" if is_url(teacher) else "teacher"
    return RelabelSettings.from_some(usual, **changes)


@dataclass(frozen=True, kw_only=True)
class OutputForm:
    """What a relabelled file holds. The fields are those of ``relabel`` and ``write_logs``."""

    top_k: int | None = None
    only_missing: bool = False
    scores: bool = False
    view: View = "state"
    inline: bool = False

    def load(self, job: RelabelJob, episodes: Episodes) -> Relabeller:
        """The job's models, set to write this form."""
        options = {"top_k": self.top_k, "only_missing": self.only_missing, "scores": self.scores}
        return job.load(episodes, **options)


def relabel_file(
    job: RelabelJob,
    episodes: Episodes,
    out: Path,
    form: OutputForm,
    *,
    resume: bool,
    overwrite: bool,
) -> Iterator[float]:
    """Write the episodes with their thoughts, and yield the tokens of each batch of steps."""
    digest, count, has_steps = hashlib.sha256(), 0, False
    for episode in episodes():
        digest.update(ascii(lines_of(episode, view="state", inline=False)).encode())
        count, has_steps = count + 1, has_steps or bool(episode.step_indices)
    if not has_steps:
        raise ActPRMError("the logs have no action to find a thought for")
    with locked(out):
        output, lm = ResumableFile(out, resume=resume, overwrite=overwrite), job.lm
        named = map(job.settings.options().get, ("teacher", "scorer"))
        migrations.upgrade_progress(output, (lm.folder, lm.model.name_or_path, *named))
        identity = job.identity() | {"logs": digest.hexdigest(), "output": [*vars(form).values()]}
        relabeller = form.load(job, episodes)
        output.begin(identity)
        if job.progress and (done := output.progress["episodes"]):
            note(f"Going on after {done} of {count} episodes.")
        lines = partial(lines_of, view=form.view, inline=form.inline)
        yield from job.write(relabeller, episodes, output, lines)
