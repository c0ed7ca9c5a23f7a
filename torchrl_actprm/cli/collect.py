"""``collect``: record an expert, or any model, in a live env."""

from statistics import fmean
from typing import Annotated

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import check_unlocked, check_writable
from torchrl_actprm.cli import options, policies
from torchrl_actprm.cli.flags import Given, flags
from torchrl_actprm.data import write_logs
from torchrl_actprm.settings.common import EVAL_EPISODES, EVAL_TEMPERATURE
from torchrl_actprm.worlds.base import Split


@flags("served", policies.EndpointFlags, "A served model")
@flags("loading", options.ModelFlags, "Model")
def collect(
    env: options.Env,
    *,
    out: options.OutFile,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, help="Tasks to try. [default: 100, or fewer if the split has fewer]"),
    ] = None,
    from_run: options.FromRun = None,
    model: options.Model = None,
    think: options.Think = None,
    temperature: options.Temperature = EVAL_TEMPERATURE,
    actions: options.RunActions = None,
    split: Annotated[Split, typer.Option(help="Whose tasks to play.")] = "train",
    max_turns: options.MaxTurns = None,
    all_episodes: Annotated[
        bool, typer.Option("--all-episodes", help="Keep those that were not won, too.")
    ] = False,
    cache: Annotated[
        bool, typer.Option("--cache/--no-cache", help="Reuse and keep the replies of --endpoint.")
    ] = True,
    num_envs: options.NumEnvs = 16,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    loading: Given,
    served: Given,
) -> None:
    """Record logs: of the env's expert, or of --from, --model or --endpoint."""
    policies.check_endpoint(served, {"from": from_run, "model": model, "think": think} | loading)
    if not (local := (from_run, model) != (None, None)) and (loading or think is not None):
        raise ActPRMError("the flags of a model need --from or --model")
    check_writable(out, overwrite=overwrite)
    check_unlocked(out)

    from torchrl_actprm.envs import make_env
    from torchrl_actprm.evaluation.live import PART
    from torchrl_actprm.trainers import collect_logs

    run = options.open_run(model, from_run)
    setup = {"split": split, "max_turns": max_turns, "max_episodes": None, "seed": seed}
    world = make_env(env, num_envs=num_envs, **setup, **options.action_form(env, actions, run))
    if episodes is None:
        episodes = EVAL_EPISODES if world.tasks is None else min(EVAL_EPISODES, len(world.tasks))
    world.max_episodes = episodes
    policy = None
    if served or local:
        acting = options.way_of_acting(run, think=think) | {
            "temperature": temperature,
            "seed": seed,
        }
        source = options.source_of(model, run)
        policy = policies.make_policy(source, served, loading, cache=cache, **acting)
    if not (logs := collect_logs(world, policy=policy, all_episodes=all_episodes, progress=True)):
        player = "expert" if policy is None else "model"
        verb = "won" if world.states_success and not all_episodes else "finished"
        raise ActPRMError(f"the {player} {verb} none of {episodes} tasks, so {out} was not written")
    write_logs(logs, out, overwrite=overwrite)
    kept = {str(log.id).partition(PART)[0]: log for log in logs}.values()
    parts = f", as {len(logs)} conversations," if len(logs) > len(kept) else ""
    skipped = f"; skipped {episodes - len(kept)}" if len(kept) < episodes else ""
    outcome = f"{sum(log.success is True for log in kept)} succeeded"
    if not world.states_success:
        mean = fmean(log.reward or 0.0 for log in kept)
        outcome = f"their mean return is {mean:.3g}, and the env does not say which were won"
    print(f"Wrote {len(kept)} episodes{parts} to {out}; {outcome}{skipped}.")
