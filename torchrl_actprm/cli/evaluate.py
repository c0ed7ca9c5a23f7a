"""``eval``: how often a policy wins in a live env."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from torchrl_actprm._choices import Decoding
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import check_unlocked, check_writable
from torchrl_actprm.cli import options, policies, reading
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.cli.offline import evaluate_offline
from torchrl_actprm.data import write_logs
from torchrl_actprm.runs.record import has_record
from torchrl_actprm.settings.common import EVAL_EPISODES, EVAL_TEMPERATURE
from torchrl_actprm.worlds.base import Split


@flags("served", policies.EndpointFlags, "A served model")
@flags("reads", reading.LogFlags, "Reading logs")
@flags("loading", options.ModelFlags, "Model")
def evaluate(
    env: Annotated[str | None, typer.Argument(help=options.ENV_HELP)] = None,
    *,
    logs: Annotated[
        str | None, typer.Option(help="With no env: compare generated actions with these logs'.")
    ] = None,
    all_episodes: reading.AllEpisodes = False,
    from_run: options.FromRun = None,
    model: options.Model = None,
    expert: Annotated[bool, typer.Option("--expert", help="Play the env's expert.")] = False,
    random: Annotated[
        bool, typer.Option("--random", help="Play random admissible actions.")
    ] = False,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, help="How many to play. [default: each listed task once, or 100]"),
    ] = None,
    max_turns: options.MaxTurns = None,
    decoding: Annotated[
        Decoding | None,
        typer.Option(
            help="Generate actions, or choose among the env's. [default: the run's, or auto]"
        ),
    ] = None,
    think: options.Think = None,
    temperature: options.Temperature = EVAL_TEMPERATURE,
    trials: Annotated[int, typer.Option(min=1, help="Tries of each task, for pass^k.")] = 1,
    transcripts: Annotated[
        Path | None, typer.Option(help="Keep every episode in this JSONL file, as a log.")
    ] = None,
    overwrite: options.Overwrite = False,
    actions: options.RunActions = None,
    split: Annotated[
        Split | None,
        typer.Option(
            help="Whose tasks to play. [default: test; without --from, all of a folder of games "
            "that has no splits]"
        ),
    ] = None,
    num_envs: Annotated[
        int | None, typer.Option(min=1, help="Episodes at once. [default: 32, or 4 with --logs]")
    ] = None,
    seed: options.Seed = 0,
    as_json: options.AsJson = False,
    loading: Given,
    reads: Given,
    served: Given,
) -> None:
    """Measure how often a policy wins, or acts as some logs do."""
    if [from_run is not None, model is not None, bool(served), expert, random].count(True) != 1:
        raise ActPRMError(
            "give exactly one of --from RUN, --model, --endpoint, --expert and --random"
        )
    policies.check_endpoint(served, {"think": think, "decoding": decoding} | loading)
    if (env is None) == (logs is None):
        raise ActPRMError("give an env or --logs, and not both")
    if logs is None and (reads or all_episodes):
        raise ActPRMError("the flags that say how to read logs need --logs")
    if logs is not None and (expert or random or actions or decoding or split not in (None, "all")):
        raise ActPRMError("--expert, --random, --actions, --decoding and named splits need an env")
    if logs is not None and (trials > 1 or transcripts is not None):
        raise ActPRMError("--trials and --transcripts need an env")
    if transcripts is not None:
        check_writable(transcripts, overwrite=overwrite)
        check_unlocked(transcripts)

    from torchrl_actprm import trainers
    from torchrl_actprm.envs.registry import is_unsplit
    from torchrl_actprm.evaluation.validation import unseen_tasks_env
    from torchrl_actprm.modules import ExpertPolicy, UniformPolicy

    if model is not None and Path(model).is_dir() and has_record(Path(model).parent):
        from_run, model = Path(model), None  # Its run knows which tasks it was trained on.
    run = options.open_run(model, from_run)
    acting: Given = {"think": True} | options.way_of_acting(run, think=think, decoding=decoding)
    acting |= {"temperature": temperature, "seed": seed}
    if env is None:
        return evaluate_offline(
            reading.read_episodes(str(logs), reads, all_episodes=all_episodes, limit=None),
            model,
            run,
            served,
            every_task=split == "all",
            episodes=episodes or EVAL_EPISODES,
            acting={name: value for name, value in acting.items() if name != "decoding"},
            replaying={"num_envs": num_envs or 4, "max_turns": max_turns},
            loading=loading,
            as_json=as_json,
        )
    split = split or ("all" if run is None and is_unsplit(env) else "test")
    setup: Given = {"split": split, "max_turns": max_turns, "seed": seed}
    world = unseen_tasks_env(
        env,
        run.trained_on if run is not None and split in ("validation", "test") else None,
        episodes=episodes,
        rows=max(1, (num_envs or 32) // trials),
        rollouts=trials,
        progress=True,
        **setup | options.action_form(env, actions, run),
    )
    if expert or random:
        policy: Any = ExpertPolicy(world) if expert else UniformPolicy(seed=seed)
        how: Given = {"decoding": "expert" if expert else "random"}
    else:
        policy = policies.make_policy(options.source_of(model, run), served, loading, **acting)
        how = {"temperature": temperature} | (served or {"think": acting["think"]})
    result = trainers.evaluate(world, policy, progress=True)
    if transcripts is not None:
        write_logs(result.logs, transcripts, overwrite=overwrite)
    setup["actions"] = "tools" if any(each.tools for each in result.transcripts) else "commands"
    figures = {k: v for k, v in vars(result).items() if k not in ("transcripts", "logs")}
    record = figures | how | {"env": env} | setup
    lines = [f"{env}, {setup['split']} tasks: {result}; decoding: {record['decoding']}"]
    if len(result.pass_k) > 1:
        passes = (f"pass^{k} {rate:.0%}" for k, rate in enumerate(result.pass_k, 1))
        lines.append(f"  {', '.join(passes)}")
    lines += [f"  {rate:4.0%}  {goal}" for goal, rate in result.goals.items()]
    print(json.dumps(record) if as_json else "\n".join(lines))
