"""Opening a run folder: locking it, and checking that a resumed run has the same settings."""

import hashlib
import json
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from torchrl_actprm._errors import ActPRMError, ActPRMWarning
from torchrl_actprm._files import PathLike
from torchrl_actprm.data.files import RUN_LOCK, RUN_RECORD, check_new_run, read_run_record
from torchrl_actprm.data.values import Record
from torchrl_actprm.lm import LanguageModel, weights
from torchrl_actprm.runs import checkpoints
from torchrl_actprm.runs.folder import Run
from torchrl_actprm.runs.state import TrainerState
from torchrl_actprm.settings import LATER_SETTINGS, ActPRMSettings, LogSettings, RLSettings

# The weights do not depend on these. Worked examples count as data, wherever their file lies.
_FREE = {"time_limit", "save_every", "eval_every", "patience", "logger", "ray", "examples"}
_FREE |= {"teacher_requests"}


def digest(values: Iterable[object]) -> str:
    """The SHA-256 hash of a sequence of JSON values."""
    total = hashlib.sha256()
    for value in values:
        total.update(json.dumps(value, sort_keys=True, default=str).encode())
    return total.hexdigest()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system frees the lock when a process dies, however it does."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / RUN_LOCK).acquire(blocking=False)
    except Timeout as error:
        raise ActPRMError(f"another process is training in {folder}; stop it first") from error
    with held:
        try:
            yield
        finally:
            if [path.name for path in folder.iterdir()] == [RUN_LOCK]:
                (folder / RUN_LOCK).unlink(missing_ok=True)


def describe(
    kind: str,
    lm: LanguageModel,
    data: Record,
    settings: LogSettings | RLSettings,
    notes: Mapping[str, Any] | None,
    ranks: int = 1,
) -> Record:
    """The part of ``run.json`` that describes the model, the data and the settings."""
    frozen = (p for p in lm.model.parameters() if not p.requires_grad and p.ndim == 2)
    samples = [matrix[0].bfloat16().contiguous() for matrix in frozen]  # Alike in any precision.
    shapes = [list(parameter.shape) for parameter in lm.trainable_parameters()]
    marks = digest([shapes, weights.checksums(samples) if samples else []])
    record = {"kind": kind, "model": lm.describe(), "weights": marks, "data": data}
    return record | {"ranks": ranks, "notes": dict(notes or {}), "settings": asdict(settings)}


def _identity(record: Record) -> Record:
    model = record["model"]
    return (
        {"command": record["kind"], "ranks": record["ranks"]}
        | {"model": model["base"], "lora_rank": model["lora_rank"], "weights": record["weights"]}
        | {"quantize": model.get("quantize", "none")}
        | model["context"]
        | record["data"]
        | {name: value for name, value in record["settings"].items() if name not in _FREE}
    )


def differences(was: Record, now: Record) -> str:
    """How two runs' records differ, in words. Empty if they are the same run."""
    before, after = (_identity(json.loads(json.dumps(record))) for record in (was, now))
    # A setting that an earlier release lacked has the default that keeps that release's behaviour.
    later = {name: getattr(ActPRMSettings, name) for name in LATER_SETTINGS}
    before = ({"reward": None} if was["kind"] == "rl" else later) | before
    before.setdefault("match", "updates")
    names = [name for name in after if name in before and before[name] != after[name]]
    names = ["command"] if "command" in names else names
    said = {"digest": "the data differ", "weights": "the model's weights differ"}
    return "; ".join(said.get(n, f"{n} was {before[n]!r} and is {after[n]!r}") for n in names)


def check_same(out: Path, was: Record, now: Record) -> None:
    if difference := differences(was, now):
        raise ActPRMError(f"cannot resume {out}: {difference}; give the same, or a new --out")


def stored_settings(out: Path) -> Record:
    """Those of the run in ``out``, if there is one."""
    return Run(out).record["settings"] if (out / RUN_RECORD).is_file() else {}


def keep_forms(lm: LanguageModel, out: PathLike) -> LanguageModel:
    """Give ``lm`` the forms, and the adapted layers, of the run in ``out``, if there is one."""
    if (path := Path(out, RUN_RECORD)).is_file():
        lm.restore_rules(read_run_record(path)["model"])
    return lm


def _reopen(out: Path, record: Record) -> tuple[Run, checkpoints.State | None]:
    run = Run(out)
    if "ranks" not in run.record:
        raise ActPRMError(f"{out} was made without checkpoints; begin a new run with --from {out}")
    before, after = (each["settings"]["updates"] for each in (run.record, record))
    planned = run.record.get("first_planned_updates", before)
    fits = None not in (before, after) and after >= max(planned, run.record.get("updates", 0))
    allowed = {"updates": after} if fits else {}
    check_same(out, run.record | {"settings": run.record["settings"] | allowed}, record)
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
    out: Path, settings: LogSettings | RLSettings, record: Record, *, resume: bool
) -> Iterator[tuple[Run, checkpoints.State | None]]:
    """A new run, or the one in ``out`` with the checkpoint to go on from, locked meanwhile."""
    if not (resume and (out / RUN_RECORD).is_file()):
        check_new_run(out)  # Before the lock, which would litter a stranger's folder.
    with _locked(out):
        if resume and (out / RUN_RECORD).is_file():
            run, state = _reopen(out, record)
        else:
            fields = {key: value for key, value in record.items() if key != "settings"}
            run, state = Run.create(out, settings, id=uuid.uuid4().hex, **fields), None
        with closing(run):
            yield run, state
