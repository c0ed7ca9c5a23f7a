"""The commands that only read logs: ``inspect`` and ``convert``."""

import json
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from statistics import median_low
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchrl_actprm._errors import ActPRMError, printable
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.data import Conversation, Episode, read_examples, write_logs
from torchrl_actprm.data.conversation import as_text
from torchrl_actprm.data.logs import warn_of
from torchrl_actprm.data.tasks import task_of

if TYPE_CHECKING:
    from torchrl_actprm.lm import Chat

_EPISODES_MEASURED = 500
_SHOWN = 1500  # Characters of a sample.
_PROBLEMS_LISTED = 20
_SUMMARY = """Format: {format}
Episodes: {episodes}, {won}
Tasks: {tasks}
Assistant turns: {assistant_turns}, of which {steps} are steps to train on
Tool calls: {tool_calls}
Turns with thoughts: {turns_with_thoughts}, and {turns_with_narration} more with narration"""


def _counts(episode: Episode, won: bool | None) -> dict[str, int]:
    turns = [episode.messages[index] for index in episode.action_indices]
    return {
        "episodes": 1,
        "with_reward": int(episode.reward is not None),
        "with_outcome": int(won is not None),
        "with_system_prompt": int(episode.has_system_prompt),
        "successful": int(won is not False),
        "assistant_turns": len(turns),
        "steps": len(episode.step_indices),
        "tool_calls": sum(len(turn.tool_calls) for turn in turns),
        "turns_with_thoughts": sum(bool(turn.thought) for turn in turns),
        "turns_with_narration": sum(bool(t.logged_thought) and not t.thought for t in turns),
    }


def _sample(episode: Episode, chat: "Chat | None") -> dict[str, str]:
    """The episode's second step, as Act-PRM's scorer sees it."""
    index = episode.step_indices[:2][-1]
    *past, action = (message.shown(thoughts=False) for message in episode.messages[: index + 1])
    if chat is not None:
        prompt = chat.prompt(Conversation(tuple(past), tools=episode.tools))
        return {"prompt": chat.decode(prompt), "action": chat.decode(chat.action_tokens(action))}
    texts = [f"{message.role}: {as_text(message)}" for message in (*past, action)]
    return {"prompt": "\n".join(texts[:-1]), "action": texts[-1]}


def _report(record: dict[str, Any]) -> Iterator[str]:
    won = f"{record['successful']} successful"
    if record["successful"] is None:
        won = "success not recorded, so all count as successful"
    yield _SUMMARY.format(won=won, **record)
    if record["tokens"] is None:
        yield "Tokens: pass --model to measure them"
    else:
        yield (
            "Tokens an episode, of the first {episodes}: median {median}, at most {max}; "
            "{over_context} exceed the context of {context}"
        ).format(**record["tokens"])
    if record["unfit_steps"]:
        yield f"Steps that cannot fit the context: {record['unfit_steps']}"
        yield from (f"  {problem}" for problem in record["unfit"])
    if not record["with_system_prompt"]:
        yield reading.NO_SYSTEM_PROMPT
    yield from (f"Rewritten: {rewrite}" for rewrite in record["rewrites"])
    yield from (f"Note: {remark}" for remark in record["notes"])
    lost = f", of which {record['unfinished_files']} cost the rest of a file, of unknown length"
    yield f"Problems: {record['skipped']}{lost if record['unfinished_files'] else ''}"
    yield from (f"  {problem}" for problem in record["problems"])
    for name, text in (record["sample"] or {}).items():
        cut = f"{text[: _SHOWN // 3]}\n[...]\n{text[-2 * _SHOWN // 3 :]}"
        yield f"A sample {name}:\n{textwrap.indent(cut if len(text) > _SHOWN else text, '  | ')}"


@flags("how", reading.LogFlags, "Reading logs")
def inspect(
    logs: reading.Logs,
    *,
    model: Annotated[
        str | None, typer.Option(help="Measure tokens, and render the sample, for this model.")
    ] = None,
    from_run: options.FromRun = None,
    as_json: options.AsJson = False,
    how: Given,
) -> None:
    """Show what a log holds, and what is wrong with it."""
    chat = fit = None
    if model is not None or from_run is not None:
        from torchrl_actprm.lm.chat.fitting import FitCheck
        from torchrl_actprm.lm.folders import load_chat

        run = options.open_run(model, from_run)
        chat = load_chat(options.source_of(model, run))
        saved = None if run is None else run.settings()
        fit = FitCheck(chat, examples=read_examples(getattr(saved, "examples", "generic")))
    counts, lengths, sample = Counter[str](), list[int](), None
    tasks, unfit = set[int](), list[str]()
    for episode in (reader := reading.open_logs(logs, how | {"skip_bad": True})):
        counts.update(_counts(episode, reader.succeeded(episode)))
        tasks.add(hash(task_of(episode)))
        if chat is not None and len(lengths) < _EPISODES_MEASURED and episode.messages:
            lengths.append(chat.length(Conversation(episode.messages, tools=episode.tools)))
        number = counts["episodes"]
        steps = [] if fit is None else list(fit.unfit(episode, episode.step_indices, number))
        counts["unfit_steps"] += len(steps)
        unfit += [step.problem for step in steps][: _PROBLEMS_LISTED - len(unfit)]
        if sample is None and episode.step_indices and not steps:
            sample = _sample(episode, chat)
    tokens = None
    if chat is not None and lengths:
        tokens = {"episodes": len(lengths), "median": median_low(lengths), "max": max(lengths)}
        over = sum(length > chat.max_tokens for length in lengths)
        tokens |= {"context": chat.max_tokens, "over_context": over}
    record: dict[str, Any] = {"format": ", ".join(reader.formats), **counts, "tokens": tokens}
    record |= {} if counts["with_outcome"] else {"successful": None}
    record |= {"tasks": len(tasks), "unfinished_files": len(reader.unfinished)}
    record |= {"skipped": reader.skipped, "problems": reader.problems, "unfit": unfit}
    record |= {
        "notes": [f"{count} {text}" for text, count in reader.notes.items()],
        "rewrites": [f"{count} {text}" for text, count in reader.rewrites.items()],
        "sample": sample,
    }
    text = json.dumps(record) if as_json else printable("\n".join(_report(record)))
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    if (problems := reader.problems + unfit) and not how.get("skip_bad"):
        raise ActPRMError(f"{problems[0]}; mend it, or pass --skip-bad")


@flags("how", reading.LogFlags, "Reading logs")
def convert(
    logs: reading.Logs,
    *,
    out: options.OutFile,
    view: reading.ViewFlag = "state",
    inline: reading.Inline = False,
    all_episodes: reading.KeepFailed = True,
    overwrite: options.Overwrite = False,
    how: Given,
) -> None:
    """Write any log as canonical JSONL, or as plain chat for another trainer."""
    reading.check_output(logs, out, overwrite=overwrite)
    reader = reading.open_logs(logs, how)

    def kept() -> Iterator[Episode]:
        count = thoughts = 0
        for episode in reading.wanted(reader, all_episodes=all_episodes):
            count += 1
            thoughts += any(episode.messages[i].logged_thought for i in episode.step_indices)
            yield episode
        if not count:
            raise reading.no_success(logs)
        if view == "hindsight" and not thoughts:
            raise ActPRMError("the logs have no thought to write in hindsight; relabel them first")

    count = write_logs(kept(), out, view=view, inline=inline, overwrite=overwrite)
    warn_of(reader)
    records = reader.skipped - (files := len(reader.unfinished))
    skipped = f"; skipped {records}" if records else ""
    lost = f"; an unknown number is lost with the rest of {files} files" if files else ""
    print(f"Wrote {count} episodes to {out}{skipped}{lost}.")
