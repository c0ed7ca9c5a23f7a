"""The flags that say how to read logs, and the checks on where their results go."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import check_writable
from torchrl_actprm._progress import note
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.data import Columns, Episode, LogReader
from torchrl_actprm.data.checkers import read_outcomes
from torchrl_actprm.data.files import read_records
from torchrl_actprm.data.logs import warn_of
from torchrl_actprm.data.parsing.tools import read_tools
from torchrl_actprm.data.reply import View
from torchrl_actprm.data.resumable import side_files
from torchrl_actprm.data.values import Record, type_of
from torchrl_actprm.settings.recipe import Recipe

Logs = Annotated[
    str, typer.Argument(help="A file, a folder, or a hub data set's owner/name[:split].")
]
AllEpisodes = Annotated[
    bool, typer.Option("--all-episodes", help="Use the episodes that failed, too.")
]
KeepFailed = Annotated[
    bool, typer.Option("--all-episodes/--successful-only", help="Whether to keep failed episodes.")
]
ViewFlag = Annotated[
    View, typer.Option(help="An episode a line, or a step a line whose prompt shows the action.")
]
Inline = Annotated[
    bool,
    typer.Option(
        "--inline", help="Write thoughts, calls and tools as text, for any chat template."
    ),
]
NO_SYSTEM_PROMPT = "The logs have no system prompt. If the agent had one, pass it with --system."


@dataclass(frozen=True)
class LogFlags:
    skip_bad: Annotated[bool, "Count what cannot be read, and go on."] = False
    format: Annotated[
        str | None, "The log's format, such as openai or openai+tags, which turns guessing off."
    ] = None
    tools: Annotated[str | None, "A JSON file of tool schemas, for logs that have none."] = None
    system: Annotated[str | None, "A file with a system prompt, for logs that have none."] = None
    outcomes: Annotated[str | None, "A checker's file of ids and outcomes, to join by id."] = None
    success_above: Annotated[
        float | None, "A reward above this is a success. By default, only one of 1 or more is."
    ] = None
    episode_column: Annotated[str | None, "The column or dotted field of the episode's id."] = None
    step_column: Annotated[str | None, "The one that orders its rows."] = None
    observation_column: Annotated[str | None, "The one with what the agent saw."] = None
    action_column: Annotated[str | None, "The one with what it did."] = None
    thought_column: Annotated[str | None, "The one with its thoughts."] = None
    task_column: Annotated[str | None, "The one that names its task."] = None
    reward_column: Annotated[str | None, "The one with its rewards or success."] = None
    system_column: Annotated[str | None, "The one with its system prompt."] = None
    messages_column: Annotated[str | None, "Those with its messages, separated by commas."] = None
    role_column: Annotated[str | None, "In a message, the one with the speaker."] = None
    text_column: Annotated[str | None, "The one with what was said."] = None
    calls_column: Annotated[str | None, "The one with its tool calls."] = None
    agents: Annotated[str | None, "The speakers to learn from, separated by commas."] = None
    action_tag: Annotated[str | None, "The tag around an action. The rest is its thought."] = None
    one_episode: Annotated[bool, "All the rows of a file are one episode."] = False
    day_first: Annotated[bool | None, "3/4/2026 is in April."] = None
    observation_follows: Annotated[
        bool | None, "A row's observation is the result of that row's action."
    ] = None


def _schemas(record: Any) -> list[Record]:
    """A tool, or an object that lists tools, as a request or an MCP server's answer does."""
    listed = record["tools"] if isinstance(record, dict) and "tools" in record else record
    tools = read_tools(record if type_of(record) == "namespace" else listed)
    if not tools or not all(type_of(tool) for tool in tools):
        raise ActPRMError("a tool's schema needs a 'name'")
    return tools


def system_prompt(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig").strip()
    except UnicodeError as error:
        raise ActPRMError(f"{path} is not UTF-8 text ({error}); save it as UTF-8") from error
    except OSError as error:
        raise ActPRMError(f"--system names a text file, but {path}: {error.strerror}") from error
    if not text or "\0" in text:
        raise ActPRMError(f"{path} holds no system prompt in UTF-8")
    return text


def tool_schemas(path: Path) -> list[Record]:
    return list(chain.from_iterable(read_records(path, _schemas)))


def open_logs(logs: str, given: Given) -> LogReader:
    """A reader for the ``LogFlags`` that were given."""
    files: Given = {"tools": tool_schemas, "system": system_prompt, "outcomes": read_outcomes}
    options, columns = {}, {}
    for flag, value in given.items():
        if flag in ("skip_bad", "format", "success_above", *files):
            options[flag] = files[flag](value) if flag in files else value
        else:
            columns[flag.removesuffix("_column")] = value
    return LogReader(logs, columns=Columns(**columns), **options)


def check_output(logs: str, out: Path, *, overwrite: bool) -> None:
    source = Path(logs)
    for written in (out, *side_files(out)):
        if source.exists() and written.exists() and written.samefile(source):
            raise ActPRMError(f"{written} is the input; name another output")
    if out.suffix.lower() in (".gz", ".parquet", ".csv", ".tsv"):
        raise ActPRMError(f"the output is plain JSONL, so do not call it {out.name}")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
        raise ActPRMError(f"{out} is inside the input folder; name a file outside it")
    check_writable(out, overwrite=overwrite)


def no_success(logs: str) -> ActPRMError:
    return ActPRMError(
        f"no episode in {logs} is a success; pass --all-episodes, or --success-above 0 if a "
        "reward below 1 is a win"
    )


def wanted(reader: LogReader, *, all_episodes: bool) -> Iterator[Episode]:
    return (episode for episode in reader if all_episodes or reader.succeeded(episode) is not False)


def read_episodes(
    logs: str, given: Given, *, all_episodes: bool, limit: int | None
) -> list[Episode]:
    """The first ``limit`` that qualify. The rest of the log is not read."""
    reader = open_logs(logs, given)
    kept = list(islice(wanted(reader, all_episodes=all_episodes), limit))
    failed = reader.formats.total() - len(kept)
    warn_of(reader)
    if not kept:
        raise no_success(logs)
    why = f"; {failed} failed, and --all-episodes would keep them" if failed else ""
    note(f"Using {len(kept)} episodes{why}.")
    if not any(episode.has_system_prompt for episode in kept):
        note(NO_SYSTEM_PROMPT)
    return kept


def fitting(
    episodes: list[Episode], given: Given, source: str, loading: Given, recipe: Recipe
) -> list[Episode]:
    """With ``--skip-bad``, the steps that cannot fit the model's context become context only."""
    if not given.get("skip_bad"):
        return episodes
    from torchrl_actprm.lm import Chat, folders
    from torchrl_actprm.runs.preflight import fit_check, skipping_unfit_steps

    saved = folders.load_chat(source)
    changes = {f.name: loading[f.name] for f in fields(saved.context) if f.name in loading}
    context = replace(saved.context, **changes)
    limit = context.max_tokens or saved.max_tokens
    chat = Chat(saved.tokenizer, context, max_tokens=limit, forms_version=saved.forms_version)
    fit, calls_only = fit_check(chat, recipe.stages), recipe.options()["calls_only"]
    return list(skipping_unfit_steps(fit, lambda: episodes, calls_only=calls_only)())
