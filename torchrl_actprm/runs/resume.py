"""Opening a run folder: locking it, and checking that a resumed run has the same settings."""

import hashlib
import json
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import BusyError, PathLike, locked
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm import LanguageModel, weights
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.record import RECORD, check_new_run, has_record, read_record
from torchrl_actprm.runs.state import TrainerState
from torchrl_actprm.settings.recipe import Recipe

# The weights do not depend on these. The worked examples and the split are compared as data.
_FREE = {"time_limit", "save_every", "eval_every", "patience", "logger", "ray", "preset"}
_FREE |= {"teacher_requests", "teacher_cache", "examples", "held_out"}
_SIZED = {"learning_rate", "schedule", "steps_per_update", "eval_every", "eval_steps"}


def digest(values: Iterable[object]) -> str:
    """The SHA-256 hash of a sequence of JSON values."""
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value, sort_keys=True, default=str).encode())
    return total.hexdigest()


def describe(
    lm: LanguageModel, data: Record, recipe: Recipe, notes: Mapping[str, Any] | None, ranks: int = 1
) -> Record:
    """The part of ``run.json`` that describes the model, the data and the settings."""
    frozen = (p for p in lm.model.parameters() if not p.requires_grad and p.ndim == 2)
    samples = [matrix[0].bfloat16().contiguous() for matrix in frozen]  # Alike in any precision.
    shapes = [list(parameter.shape) for parameter in lm.trainable_parameters()]
    marks = digest([shapes, weights.checksums(samples) if samples else []])
    record = {"kind": recipe.kind, "model": lm.describe(), "weights": marks, "data": data}
    return record | {"ranks": ranks, "notes": dict(notes or {}), "settings": recipe.to_table()}


def _identity(record: Record) -> Record:
    model, recipe = record["model"], Recipe.from_table(record["settings"])
    found = {"ranks": record["ranks"], "model": model["base"], "weights": record["weights"]}
    found |= {"lora_rank": model["lora_rank"], "quantize": model.get("quantize", "none")}
    found |= model["context"] | record["data"] | {"token_limit": recipe.limit.token_limit}
    for number, stage in enumerate(recipe.stages, 1):
        place = f"stage {number}'s " if len(recipe.stages) > 1 else ""
        found |= {place + key: value for key, value in stage.options().items() if key not in _FREE}
    return found | {"updates": recipe.updates}


def differences(was: Record, now: Record, *, ignore: Iterable[str] = ()) -> str:
    """How two runs' records differ, in words. Empty if they are the same run."""
    old, new = (
        " and ".join(stage["stage"] for stage in each["settings"]["stages"]) for each in (was, now)
    )
    if old != new:
        return f"its stages were {old}, and are {new}"
    before, after = (_identity(json.loads(json.dumps(record))) for record in (was, now))
    compared = before.keys() - set(ignore)
    said = {"digest": "the data differ", "weights": "the model's weights differ"}
    return "; ".join(
        said.get(name, f"{name} was {before[name]!r} and is {value!r}")
        for name, value in after.items()
        if name in compared and before[name] != value
    )


def check_same(out: Path, was: Record, now: Record, *, ignore: Iterable[str] = ()) -> None:
    if difference := differences(was, now, ignore=ignore):
        raise ActPRMError(f"cannot resume {out}: {difference}; give the same, or a new --out")


def with_stored_defaults(recipe: Recipe, out: PathLike) -> Recipe:
    """The recipe, with what it leaves open decided as in the run in ``out``, if there is one."""
    stored = read_record(Path(out))["settings"]["stages"] if has_record(out) else []
    if [stage["stage"] for stage in stored] != [stage.kind for stage in recipe.stages]:
        return recipe
    stages = []
    for stage, was in zip(recipe.stages, stored, strict=True):
        unset = {name for name, value in stage.options().items() if value is None}
        if was.get("min_loss") is None:  # Or it sized itself to the logs, and does so again.
            stage = stage.replace(**{name: was[name] for name in unset & _SIZED & was.keys()})
        stages.append(stage)
    return recipe.with_stages(stages)


def keep_forms(lm: LanguageModel, out: PathLike) -> LanguageModel:
    """Give ``lm`` the forms, and the adapted layers, of the run in ``out``, if there is one."""
    if has_record(out):
        lm.restore_rules(read_record(Path(out))["model"])
    return lm


def _reopen(out: Path, recipe: Recipe, record: Record) -> tuple[Run, checkpoints.State | None]:
    run = Run(out)
    if "ranks" not in run.record:
        raise ActPRMError(f"no trainer made {out}, so it cannot be resumed; name a new --out")
    before, after = run.recipe().updates, recipe.updates
    planned = run.record.get("first_planned_updates", before)
    least = max(planned or 0, run.record.get("updates", 0))
    is_longer = before is not None and after is not None and after >= least
    check_same(out, run.record, record, ignore=["updates"] if is_longer else [])
    state, resumes = checkpoints.load(out), run.record.get("resumes", 0) + 1
    if state is None and run.record.get("finished"):
        raise ActPRMError(f"{out} has finished, and has no checkpoint left; name a new --out")
    if state is None and run.record.get("updates"):
        run.set_aside(f"before-resume-{resumes}")
    progress = TrainerState() if state is None else TrainerState.from_stored(state["standing"])
    if after is not None and progress.update > after:
        raise ActPRMError(f"cannot resume {out}: it has made more than {after} updates")
    if after != before:
        message = f"{out} was to end at update {before}, and now ends at {after}"
        warnings.warn(message, ActPRMWarning, stacklevel=2)
        run.note(first_planned_updates=planned)
    if (dtype := run.record["model"]["dtype"]) != record["model"]["dtype"]:
        message = f"{out} was trained in {dtype}, and goes on in {record['model']['dtype']}"
        warnings.warn(message, ActPRMWarning, stacklevel=2)
    run.rewind(progress.update, progress.validated)
    changed = {key: record[key] for key in ("settings", "model", "notes")}
    run.note(resumes=resumes, finished=False, **changed)
    return run, state


@contextmanager
def open_run_folder(
    out: Path, recipe: Recipe, record: Record, *, resume: bool
) -> Iterator[tuple[Run, checkpoints.State | None]]:
    """A new run, or the one in ``out`` with the checkpoint to go on from, locked meanwhile."""
    if not (resume and has_record(out)):
        check_new_run(out)  # Before the lock, which would litter a stranger's folder.
    with ExitStack() as held:
        try:
            held.enter_context(locked(out / RECORD))
        except BusyError as error:
            raise ActPRMError(f"another process is training in {out}; stop it first") from error
        if resume and has_record(out):
            run, state = _reopen(out, recipe, record)
        else:
            fields = {key: value for key, value in record.items() if key != "settings"}
            run, state = Run.create(out, recipe, id=uuid.uuid4().hex, **fields), None
        yield held.enter_context(closing(run)), state
