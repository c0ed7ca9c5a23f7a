"""``examples``: drafts of worked examples from a user's own logs."""

from typing import Annotated

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import write_whole
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.data import Conversation, Message, read_examples, split_by_task
from torchrl_actprm.data.reply import Thought
from torchrl_actprm.data.tasks import task_names
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.data.values import Record, dumps
from torchrl_actprm.settings.relabel import RelabelSettings

_DRAFTS, _TEMPERATURE = 2, 0.5
_SPARED_TASKS = 2  # No example shows them, so that one can be held out and one tested.


def _action(action: Message) -> str | Record:
    if not action.tool_calls:
        return action.content or ""
    return {"name": action.tool_calls[0].name, "arguments": arguments_of(action.tool_calls[0])}


@flags("how", reading.LogFlags, "Reading logs")
@flags("loading", options.ModelFlags, "Model")
def examples(
    logs: reading.Logs,
    *,
    out: options.OutFile,
    teacher: Annotated[
        str | None, typer.Option(help="Drafts the thoughts: a hub name, a folder, or a URL.")
    ] = None,
    teacher_model: Annotated[str | None, typer.Option(help="Its name at that URL.")] = None,
    model: Annotated[
        str, typer.Option(help="The student. Without a teacher, it writes the drafts.")
    ] = options.SMALL_MODEL,
    count: Annotated[int, typer.Option(min=1, max=100, help="How many examples.")] = 6,
    like: Annotated[
        str, typer.Option(help="The examples whose style the drafts follow: a file or a name.")
    ] = "generic",
    calls_only: Annotated[bool, typer.Option("--calls-only", help="Pick tool calls only.")] = False,
    all_episodes: reading.AllEpisodes = False,
    max_episodes: options.MaxEpisodes = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    loading: Given,
    how: Given,
) -> None:
    """Pick varied steps from the logs and draft their thoughts, for you to edit."""
    reading.check_output(logs, out, overwrite=overwrite)
    named = {"teacher": teacher}
    if teacher_model is not None:
        named["teacher_model"] = teacher_model
    drafting = {"examples": like, "num_thoughts": _DRAFTS, "temperature": _TEMPERATURE}
    settings = RelabelSettings.from_some(drafting, **named)
    read_examples(like)
    episodes = reading.read_episodes(logs, how, all_episodes=all_episodes, limit=max_episodes)
    if (tasks := len(set(task_names(episodes)))) > _SPARED_TASKS:
        episodes = split_by_task(episodes, held_out=_SPARED_TASKS / tasks)[0]

    from torchrl_actprm.relabeling.parts import make_proposer
    from torchrl_actprm.relabeling.worked_examples import observation_of, varied_steps

    if not (steps := varied_steps(episodes, count, calls_only=calls_only, seed=seed)):
        raise ActPRMError(f"{logs} has no step with a single {'call' if calls_only else 'action'}")
    lm = options.load_model(model, loading)
    # The teacher sees only what the example will show, so that a draft can rest on nothing else.
    seen = [observation_of(lm.chat.visible(state)) for state, _ in steps]
    proposed = make_proposer(lm, settings, seed).propose(
        [Conversation((Message("user", text),)) for text in seen],
        [action for _, action in steps],
        [derive_seed(seed, number) for number in range(len(steps))],
    )
    texts = [[z.text if isinstance(z, Thought) else z for z in group] for group in proposed]
    drafts = [next((text for text in group if text.strip()), "") for group in texts]
    with write_whole(out) as file:
        for text, (_, action), draft in zip(seen, steps, drafts, strict=True):
            file.write(dumps({"observation": text, "thought": draft, "action": _action(action)}))
            file.write("\n")
    print(f"Wrote {len(steps)} model-written drafts to {out}.")
    if empty := drafts.count(""):
        print(f"The model gave no thought for {empty} of them; write those yourself.")
    print(
        "Edit each thought so that it copies the facts that decide the action, all in one form. "
        f"Then pass --examples {out}."
    )
