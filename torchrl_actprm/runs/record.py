"""``run.json``, the record of a run or a comparison. Reading it needs no torch."""

import shutil
from pathlib import Path
from typing import Any

from torchrl_actprm import __version__
from torchrl_actprm._errors import ActPRMError, at
from torchrl_actprm._files import PathLike, check_unused, private_folder, write_versioned
from torchrl_actprm.data.files import check_fields, read_versioned
from torchrl_actprm.data.worked_examples import BUILT_IN
from torchrl_actprm.runs import migrations
from torchrl_actprm.settings.recipe import Recipe

RECORD_FORMAT = 2
RUN_FORMAT = 1  # That of the other JSON files in the folder.
RECORD, EXAMPLES, REPORT = "run.json", "examples.jsonl", "report.html"
_FIELDS: dict[str, type] = {"kind": str, "data": dict}
_FIELDS |= {"model.base": str, "model.lora_rank": int, "model.context": dict}


def has_record(folder: PathLike) -> bool:
    return Path(folder, RECORD).is_file()


def check_new_run(folder: PathLike) -> None:
    """Refuse a folder that holds more than a run leaves if it is killed before it has a record."""
    if has_record(folder):
        raise ActPRMError(f"{folder} exists already; name a new or empty folder, or --resume it")
    names = [path.name for path in Path(folder).glob("*")]
    begun = f".{RECORD}.lock" in names
    if not (begun and all(name.startswith((EXAMPLES, f".{RECORD}.")) for name in names)):
        check_unused(folder)


def read_record(folder: Path) -> dict[str, Any]:
    """In today's format, whichever release wrote it."""
    if not has_record(folder):
        raise ActPRMError(f"{folder} is not a run folder: it has no {RECORD}")
    record = read_versioned(folder / RECORD, RECORD_FORMAT, fields={"settings": dict})
    with at(str(folder / RECORD)):
        if "weights" in record:  # A trainer wrote it. In a user's own loop, it may hold less.
            check_fields(record, _FIELDS)
        return migrations.upgrade_record(record) if record.pop("format_version") == 1 else record


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_versioned(folder / RECORD, RECORD_FORMAT, record)


def create_record(folder: Path, recipe: Recipe, record: dict[str, Any]) -> None:
    """Make a private folder, with the record and a copy of the user's worked examples."""
    private_folder(folder)
    if (examples := recipe.options().get("examples", "generic")) not in BUILT_IN:
        shutil.copyfile(examples, folder / EXAMPLES)
    write_record(folder, {"package": __version__, **record, "settings": recipe.to_table()})


def stored_recipe(folder: Path, record: dict[str, Any]) -> Recipe:
    """The record's recipe. A user's worked examples are read from the folder's own copy."""
    with at(f"{folder / RECORD} is damaged"):
        recipe = Recipe.from_table(record["settings"])
    if recipe.options().get("examples", "generic") in BUILT_IN:
        return recipe
    return recipe.replace(examples=folder / EXAMPLES)
