"""``demo``: the whole job on BabyAI or on ``lookup``, sized for a small CPU."""

from itertools import count, pairwise
from pathlib import Path
from typing import Annotated, Literal

import typer

from torchrl_actprm._choices import Decoding
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import check_unused
from torchrl_actprm._progress import note
from torchrl_actprm.cli import demo_lookup, options
from torchrl_actprm.cli.compare import report
from torchrl_actprm.cli.evaluate import describe
from torchrl_actprm.cli.learn import print_summary
from torchrl_actprm.data import Episode, write_logs
from torchrl_actprm.settings import EVAL_TEMPERATURE, ActPRMSettings

UPDATES, EPISODES = 40, 16
_ENV = "babyai:GoToObj"
_MAX_TURNS = 14
_LOGGED_EPISODES = 100
_CONTEXT = {"history": 0, "thought_tokens": 32, "action_tokens": 8}


def _print_steps(episode: Episode, most: int = 4) -> None:
    print(f"  {episode.messages[1].content}")
    steps = [(seen, act) for seen, act in pairwise(episode.messages) if act.role == "assistant"]
    for seen, action in steps[-most:]:
        print(f"    sees    {' '.join((seen.content or '').splitlines())}")
        print(f"    thinks  {action.thought}")
        print(f"    does    {action.content}")


def _free_folder() -> Path:
    names = (Path("runs", "demo" if n == 1 else f"demo-{n}") for n in count(1))
    return next(name for name in names if not name.exists())


def demo(
    world: Annotated[
        Literal["babyai", "lookup"],
        typer.Argument(help="On lookup, a thinking agent is set against cloning."),
    ] = "babyai",
    *,
    out: Annotated[Path | None, typer.Option(help="The run folder. [default: runs/demo]")] = None,
    model: Annotated[str, typer.Option(help="A hub name or a folder.")] = options.SMALL_MODEL,
    teacher: Annotated[
        str | None, typer.Option(help=f"On lookup: a local model. [default: {demo_lookup.TEACHER}]")
    ] = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16"], typer.Option(help="Auto is bf16 on CUDA.")
    ] = "auto",
    updates: Annotated[
        int | None,
        typer.Option(min=1, help=f"Optimizer steps. [default: 40, or {demo_lookup.UPDATES}]"),
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, help=f"Test episodes. [default: 16, or {demo_lookup.EPISODES}]"),
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Teach a small model to think and act, from a bot's actions alone."""
    out = _free_folder() if out is None else out
    check_unused(out)
    if world == "lookup":
        demo_lookup.demo_lookup(
            out,
            model=model,
            teacher=demo_lookup.TEACHER if teacher is None else teacher,
            precision=precision,
            updates=demo_lookup.UPDATES if updates is None else updates,
            episodes=demo_lookup.EPISODES if episodes is None else episodes,
            seed=seed,
        )
    elif teacher is not None:
        raise ActPRMError("only `demo lookup` has a teacher")
    else:
        sizes = (
            UPDATES if updates is None else updates,
            EPISODES if episodes is None else episodes,
        )
        _demo_babyai(out, model, precision, *sizes, seed)


def _demo_babyai(
    out: Path, model: str, precision: str, updates: int, episodes: int, seed: int
) -> None:
    import torch

    from torchrl_actprm import trainers
    from torchrl_actprm.envs import make_env
    from torchrl_actprm.modules import Agent
    from torchrl_actprm.modules.factories import make_sampler, make_scorer
    from torchrl_actprm.runs.samples import episode_samples

    def play(decoding: Decoding) -> trainers.Evaluation:
        env = make_env(
            _ENV, num_envs=episodes, split="test", max_turns=_MAX_TURNS, max_episodes=episodes
        )
        return trainers.evaluate(
            env, Agent(lm, decoding=decoding, temperature=EVAL_TEMPERATURE), progress=True
        )

    settings = ActPRMSettings(
        examples="babyai",
        reward="exact",
        temperature=0.7,
        updates=updates,
        steps_per_update=8,
        num_envs=8,
        learning_rate=1e-3,
        eval_every=updates,
        eval_steps=8,
        seed=seed,
    )
    note(f"1/4 Recording the bot's actions in {_ENV}.")
    bot_env = make_env(_ENV, num_envs=16, max_episodes=_LOGGED_EPISODES, seed=seed)
    logs = trainers.collect_logs(bot_env, progress=True)
    note(f"2/4 Playing unseen episodes with the untrained {model}.")
    torch.manual_seed(seed)
    lm = options.load_model(model, _CONTEXT | {"precision": precision})
    before = play("admissible")
    note(f"3/4 Inferring the bot's thoughts, and training on them, in {out}.")
    run = trainers.train_actprm(lm, logs, out, settings=settings, progress=True)
    write_logs(logs, out / "logs.jsonl")
    print_summary(run)

    note("4/4 Relabelling a few logs, and playing the unseen episodes again.")
    lm = options.load_model(run.best, {"precision": precision})
    sampler = make_sampler(lm, settings, proposal="hindsight", num_thoughts=settings.num_thoughts)
    labelled = trainers.relabel(logs[:2], sampler, make_scorer(lm, settings), progress=True)
    write_logs(labelled, out / "relabelled.jsonl")
    print("\nThe bot's actions, with thoughts inferred in hindsight:")
    for episode in labelled:
        _print_steps(episode)
    after, free = play("admissible"), play("free")
    print("\nThe trained agent in unseen episodes, thinking from the state alone:")
    for episode in after.transcripts[:2]:
        _print_steps(episode)
    print(f"\nTest episodes of at most {_MAX_TURNS} turns:")
    print(f"  before, choosing among the six actions: {describe(before)}")
    print(f"  after, choosing among the six actions:  {describe(after)}")
    print(f"  after, generating freely:               {describe(free)}")
    print(f"For a closer figure: actprm eval {_ENV} --from {out} --max-turns {_MAX_TURNS}")
    shown = {"env": _ENV, "episodes": episode_samples(after.transcripts), "result": describe(after)}
    run.keep_samples("test", shown, run.record["best"]["update"])
    report(out)
