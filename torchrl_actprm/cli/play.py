"""The commands that play a live env: ``collect`` and ``eval``."""

import json
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.cli import options
from torchrl_actprm.data import successful, write_logs
from torchrl_actprm.data.files import check_writable
from torchrl_actprm.settings import EVAL_TEMPERATURE

if TYPE_CHECKING:
    from torchrl_actprm.trainers import Evaluation


def collect(
    env: options.Env,
    *,
    out: options.OutFile,
    episodes: options.Episodes = 100,
    actions: Annotated[
        options.ActionForm, typer.Option(help="The form that actions take.")
    ] = "commands",
    split: options.SplitFlag = "train",
    max_turns: options.MaxTurns = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Record an expert's action-only logs."""
    check_writable(out, overwrite=overwrite)

    from torchrl_actprm.envs import make_env
    from torchrl_actprm.trainers import collect_logs

    world = make_env(
        env,
        num_envs=min(episodes, 16),
        actions=actions,
        split=split,
        max_turns=max_turns,
        max_episodes=episodes,
        seed=seed,
    )
    logs = collect_logs(world, progress=True)
    write_logs(logs, out, overwrite=overwrite)
    print(f"Wrote {len(logs)} episodes to {out}; {len(successful(logs))} succeeded.")


def describe(result: "Evaluation") -> str:
    low, high = result.ci95
    return (
        f"won {result.successes} of {result.episodes} ({result.success_rate:.0%}, 95% interval "
        f"{low:.0%} to {high:.0%}), {result.invalid_action_rate:.0%} invalid actions"
    )


@options.flags("loading", options.ModelFlags)
def evaluate(
    env: options.Env,
    *,
    from_run: options.FromRun = None,
    model: options.Model = None,
    expert: Annotated[bool, typer.Option("--expert", help="Play the env's expert.")] = False,
    random: Annotated[
        bool, typer.Option("--random", help="Play random admissible actions.")
    ] = False,
    episodes: options.Episodes = 100,
    max_turns: options.MaxTurns = None,
    decoding: Annotated[
        Literal["auto", "free", "admissible"] | None,
        typer.Option(
            help="Generate actions, or choose among the env's. [default: the run's, or auto]"
        ),
    ] = None,
    think: Annotated[
        bool | None, typer.Option(help="Think before each action. [default: as in the run, or yes]")
    ] = None,
    temperature: Annotated[
        float, typer.Option(min=0, help="At 0, take the likeliest.")
    ] = EVAL_TEMPERATURE,
    actions: options.RunActions = None,
    split: options.SplitFlag = "test",
    num_envs: options.NumEnvs = 32,
    seed: options.Seed = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    loading: options.Given,
) -> None:
    """Measure how often a policy wins."""
    if [from_run is not None, model is not None, expert, random].count(True) != 1:
        raise ActPRMError("give exactly one of --from RUN, --model, --expert and --random")

    from torchrl_actprm import trainers
    from torchrl_actprm.envs import make_env
    from torchrl_actprm.modules import Agent, ExpertPolicy, UniformPolicy

    run = options.open_run(model, from_run)
    actions = options.action_form(actions, run)
    setup = {"actions": actions, "split": split, "max_turns": max_turns, "seed": seed}
    world = make_env(env, num_envs=min(num_envs, episodes), max_episodes=episodes, **setup)
    how: dict[str, Any]
    if expert or random:
        policy = ExpertPolicy(world) if expert else UniformPolicy(seed=seed)
        how = {"decoding": "expert" if expert else "random"}
    else:
        trained = options.way_of_acting(run)
        think = trained.get("think", True) if think is None else think
        decoding = trained.get("decoding", "auto") if decoding is None else decoding
        how = {"think": think, "temperature": temperature}
        lm = options.load_model(model, run, loading, seed=seed)
        policy = Agent(lm, decoding=decoding, seed=seed, **how)
    result = trainers.evaluate(world, policy, progress=True)
    record = (
        {k: v for k, v in vars(result).items() if k != "transcripts"} | how | {"env": env} | setup
    )
    line = f"{env}, {split} tasks: {describe(result)}; decoding: {record['decoding']}"
    print(json.dumps(record) if as_json else line)
