"""``chat``: talk to an agent in the terminal, and answer its tool calls by hand."""

import sys
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from torchrl_actprm._errors import ActPRMError, printable
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.data import Conversation
from torchrl_actprm.data.formats.canonical import episode_record
from torchrl_actprm.data.openai_messages import read_conversation
from torchrl_actprm.data.values import Record
from torchrl_actprm.settings.common import EVAL_TEMPERATURE

if TYPE_CHECKING:
    from torchrl_actprm.modules import Agent


def _opening(logs: str | None, system: Path | None, tools: Path | None) -> Record:
    """The system messages and the tools: from their own files, or else a log's first episode."""
    found: Record = {"messages": [], "tools": []}
    if logs is not None:
        first = episode_record(reading.read_episodes(logs, {}, all_episodes=True, limit=1)[0])
        found["messages"] = list(takewhile(lambda m: m["role"] == "system", first["messages"]))
        found["tools"] = first.get("tools", [])
    if system is not None:
        found["messages"] = [{"role": "system", "content": reading.system_prompt(str(system))}]
    return found if tools is None else found | {"tools": reading.tool_schemas(tools)}


def _typed(label: str) -> str:
    if sys.stdin.isatty():
        return input(f"{label}: ")
    print(f"{label}: {(line := input())}")  # No terminal echoes it.
    return line


def _show(label: str, text: str) -> None:
    print(f"{label}: {printable(text)}")


def _show_thought(thought: str, state: Conversation) -> None:
    """With each quote marked in the place that it comes from."""
    from torchrl_actprm.evidence.quotes import excerpts

    _show("Thought", thought)
    for each in excerpts(thought, state):
        shown = {name: printable(text.replace("\n", " ")) for name, text in each.items()}
        quote = typer.style(f"[[{shown['quote']}]]", reverse=True)
        typer.echo(f"  From the {shown['role']}: {shown['before']}{quote}{shown['after']}")


def _talk(agent: "Agent", messages: list[Record], tools: list[Record], thoughts: bool) -> None:
    while True:
        if not messages or messages[-1]["role"] != "tool":
            if not (said := _typed("You")).strip():
                continue
            messages.append({"role": "user", "content": said})
        reply = agent.reply(messages, tools=tools)
        if thoughts and reply.get("reasoning_content"):
            _show_thought(reply["reasoning_content"], read_conversation(messages, tools))
        messages.append(reply)
        if reply["content"] is not None:
            _show("Agent", reply["content"])
        for call in reply.get("tool_calls", ()):
            _show("Call", "{name}({arguments})".format_map(call["function"]))
            result = _typed("Result")
            messages.append({"role": "tool", "content": result, "tool_call_id": call["id"]})


@flags("loading", options.ModelFlags, "Model")
def chat(
    run: Annotated[
        Path | None, typer.Argument(help="A run, for its best model, or RUN/final.")
    ] = None,
    *,
    model: options.Model = None,
    logs: Annotated[
        str | None, typer.Option(help="Take the system prompt and the tools of this log.")
    ] = None,
    system: Annotated[Path | None, typer.Option(help="A file with the system prompt.")] = None,
    tools: Annotated[Path | None, typer.Option(help="A file with the tools' schemas.")] = None,
    thoughts: Annotated[
        bool, typer.Option("--show-thoughts/--hide-thoughts", help="Print each thought.")
    ] = True,
    think: options.Think = None,
    temperature: options.Temperature = EVAL_TEMPERATURE,
    seed: options.Seed = 0,
    loading: Given,
) -> None:
    """Talk to an agent, and type the results of its tool calls."""
    if (run is None) == (model is None):
        raise ActPRMError("give a run or --model, and not both")
    opening = _opening(logs, system, tools)

    import torch

    from torchrl_actprm.modules import Agent

    trained = options.open_run(model, run)
    if trained is not None and trained.record["data"]["tools"] and not opening["tools"]:
        note("The agent was trained to call tools. To list them, give --logs or --tools.")
    think = options.way_of_acting(trained).get("think", True) if think is None else think
    lm = options.load_model(options.source_of(model, trained), loading)
    torch.manual_seed(seed)
    note("Type a message. Ctrl-D ends the talk.")
    try:
        agent = Agent(lm, think=think, temperature=temperature)
        _talk(agent, opening["messages"], opening["tools"], thoughts)
    except EOFError:  # That is how a user ends it.
        print()
