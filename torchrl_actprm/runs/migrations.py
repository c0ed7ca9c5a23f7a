"""What earlier releases stored, in today's formats. No other module knows the old ones.

Records and checkpoints of format 1 come from before recipes: a run had one flat table of settings,
and at most two phases. The names in this file are names on disk.
"""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.data.tasks import opening_of
from torchrl_actprm.data.values import Record
from torchrl_actprm.settings.common import Limit
from torchrl_actprm.settings.recipe import STAGES, Recipe

_FIRST_PHASE_PATIENCE = 2


def _stage(kind: str, old: Record, **changes: Any) -> Any:
    return STAGES[kind].from_some({"schedule": "linear"} | old | changes)  # Some had no choice.


def _labels_first(record: Record) -> bool:
    old = record["settings"]
    named = old.get("teacher") or old.get("teacher_steps") or old.get("keep", 1) < 1
    return bool(named or record.get("data", {}).get("proposer"))


def _actprm_recipe(old: Record, labels_first: bool) -> Recipe:
    if old["weighting"] == "auto":
        old["weighting"] = "em" if old["mode"] == "bandit" else "centered"
    if old["num_envs"] is None:
        del old["num_envs"]
    is_curriculum, is_control = old["proposal"] == "curriculum", old["weighting"] == "uniform"
    if not (is_curriculum or labels_first):
        return Recipe([_stage("actprm", old)])
    limits = {name: old.pop(name) for name in Limit.model_fields if name in old}
    old["proposal"] = "state" if old["proposal"] == "state" else "hindsight"
    first: Record = {}
    if is_curriculum and old.get("handover") is not None:
        patience = min(_FIRST_PHASE_PATIENCE, old["patience"] or _FIRST_PHASE_PATIENCE)
        first = {"target_metric": "thought_dependence", "target": old["handover"]}
        first |= {"patience": patience, "passes": 5, "min_updates": 15, "share": 0.5}
        first |= {"schedule": "constant"} if old["schedule"] == "plateau" else {}
    elif is_curriculum:
        first = {"updates": max(1, old["hindsight_updates"] or (limits["updates"] + 1) // 2)}
    stages = [_stage("actprm", old, **first)]
    if labels_first:
        is_scored = old["num_thoughts"] > 1 or old["keep"] < 1
        weighting = "top-k" if is_scored and not is_control else "uniform"
        stages = [_stage("relabel", old, weighting=weighting), _stage("sft", old, **first)]
        stages[1] = stages[1].replace(think=True)
    if is_curriculum and (labels_first or old.get("handover") is not None):
        own = {"mode": "self-training", "weighting": "uniform" if is_control else "em"}
        stages.append(_stage("actprm", old, keep_optimizer=True, **own))
    elif is_curriculum:
        stages.append(_stage("actprm", old, keep_optimizer=True, proposal="state"))
    return Recipe(stages, **limits)


def upgrade_record(record: Record) -> Record:
    """A ``run.json`` of format 1."""
    old, kind = dict(record["settings"]), record.get("kind", "actprm")
    try:
        if kind in ("sft", "rl"):
            recipe = Recipe([_stage(kind, old)])
        else:
            recipe = _actprm_recipe(old, _labels_first(record))
    except (KeyError, TypeError) as error:
        raise ActPRMError(f"it is damaged: its settings have no proper {error}") from error
    flags = record.get("notes", {}).get("flags", {})
    for name in flags.keys() & old.keys():
        del flags[name]  # The recipe holds it now.
    if "data" in record and kind != "rl":
        record["data"]["split_version"] = 1
        flags.update({"success_above": 0.0} if flags else {})  # Partial credit counted as a win.
    new: Record = record | {"settings": recipe.to_table()}
    if kind == "compare":
        return new
    last, handover = len(recipe.stages) - 1, new.pop("handover", None)
    if handover is None and old.get("proposal") == "curriculum":
        switch = recipe.stages[-2].options()["updates"]
        handover = switch if switch is not None and new.get("updates", 0) > switch else None

    def stage_at(update: int) -> int:
        in_first = old.get("proposal") == "curriculum" and (handover is None or update <= handover)
        return last - 1 if in_first else last

    if "best" in new:
        new["best"]["stage"] = stage_at(new["best"]["update"])
    if "labelling" in new and old["weighting"] == "uniform" and old["num_thoughts"] > 1:
        new["labelling"]["folder"] = "labels-uniform"  # A control must not use scored labels.
    new["stages"] = [{"stage": "relabel", **new["labelling"]}] if "labelling" in new else []
    if handover is not None:
        new["stages"].append({"stage": recipe.stages[-2].kind, "updates": handover})
    return new | {"kind": recipe.kind, "stage": stage_at(new.get("updates", 0))}


def upgrade_checkpoint(checkpoint: Record, record: Record) -> Record:
    """A checkpoint of format 1, given its run's upgraded record."""
    stages, standing = record["settings"]["stages"], checkpoint["standing"]
    standing.pop("spent", None)
    standing["highest"] = []  # It does not say which criteria it holds.
    handover, last = standing.pop("handover", None), len(stages) - 1
    has_two = stages[-1].get("keep_optimizer", False)
    if has_two and stages[-1]["mode"] != "self-training":  # Only its proposal changed.
        handover = stages[0]["updates"] if standing["update"] > stages[0]["updates"] else None
    standing["stage"] = last - 1 if has_two and handover is None else last
    standing["stage_update"] = handover or 0
    if labelling := record.get("labelling"):
        standing["labels"] = labelling.get("folder", "labels")
        standing |= {"labelled_steps": labelling["steps"], "label_tokens": labelling["tokens"]}
    checkpoint["optimizer"] = {"optimizer": checkpoint["optimizer"]["adam"]}
    for parts in (rank["parts"] for rank in checkpoint["ranks"]):
        own, rehearsed = parts.pop("own_source", None), parts.pop("rehearsal_source", None)
        if own is not None and handover is not None:
            parts["source"] = own
            if rehearsed is not None:
                parts["rehearsal"] = _without_scores(rehearsed)
        elif labelling:
            parts["source"] = _without_scores(parts["source"])
    return checkpoint


def _without_scores(snapshots: Record) -> Record:
    """The labelled steps that were replayed held their candidates, which they no longer do."""
    for snapshot in snapshots.values():
        for message in (snapshot["observation"] or {"messages": ()})["messages"]:
            if message["role"] == "assistant":
                message["extra"] = "{}"
    return snapshots


def split_of_version_1(
    episodes: Sequence[Episode], held_out: float, seed: int
) -> tuple[list[Episode], list[Episode]]:
    """The split that a run of format 1 began with, and so keeps."""
    names = [
        opening_of(episode, clock=True) if episode.task_id is None else str(episode.task_id)
        for episode in episodes
    ]
    tasks = sorted(set(names), key=lambda name: derive_seed(seed, name))
    count = min(max(1, round(held_out * len(tasks))), len(tasks) - 1) if held_out else 0
    held, pairs = set(tasks[:count]), list(zip(episodes, names, strict=True))
    return [e for e, name in pairs if name not in held], [e for e, name in pairs if name in held]


def upgrade_progress(output: ResumableFile, models: Iterable[PathLike | None]) -> None:
    """A progress file of format 1, which named its ``models`` by a digest of their files."""
    progress = output.progress
    if (was := progress.get("weights")) is not None:
        total = hashlib.sha256()
        for folder in dict.fromkeys(Path(model).resolve() for model in models if model):
            for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*model*.bin")]):
                with path.open("rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest())
        if total.hexdigest() != was:
            raise ActPRMError(f"{output.partial} was begun with other weights; start again")
    if progress.get("format_version") == 1 and "settings" in (job := progress["job"]):
        method, proposal, count, top_k, only_missing, view, inline, context, *rest = job["settings"]
        kept = ("teacher", "teacher_model", "temperature", "reward", "scorer", "calls_only", "seed")
        progress["job"] = {key: method[key] for key in kept if key in method} | {
            "logs": job["logs"],
            "hindsight": proposal == "hindsight",
            "num_thoughts": count,
            "context": context,
            "output": [top_k, only_missing, not rest, view, inline],
        }
