"""``relabel``: logs in, and the same logs with thoughts out."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import islice
from typing import Annotated

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._progress import note, progress_bar
from torchrl_actprm.cli import options, reading
from torchrl_actprm.data import Episode
from torchrl_actprm.data.logs import warn_of
from torchrl_actprm.data.reply import View
from torchrl_actprm.data.resumable import ResumableFile
from torchrl_actprm.data.traces import lines_of
from torchrl_actprm.settings import ActPRMSettings, check_ray

_OF_THE_RUN = ("save_every", "patience", "logger", "workers", "ray")


@options.flags("how", reading.LogFlags)
@options.flags("loading", options.ModelFlags)
def relabel(
    logs: reading.Logs,
    *,
    out: options.OutFile,
    from_run: options.FromRun = None,
    model: options.Model = None,
    proposal: Annotated[
        View, typer.Option(help="Whether proposals see the logged action.")
    ] = "hindsight",
    num_thoughts: Annotated[
        int | None, typer.Option(help="Candidates a step. [default: the run's, or 4]")
    ] = None,
    examples: Annotated[
        str | None, typer.Option(help="As in train. [default: the run's, or generic]")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Also keep this many thoughts, with likelihoods.")
    ] = None,
    only_missing: Annotated[
        bool, typer.Option("--only-missing", help="Fill only the turns that have no thought.")
    ] = False,
    view: reading.ViewFlag = "state",
    inline: reading.Inline = False,
    all_episodes: reading.KeepFailed = True,
    max_episodes: options.MaxEpisodes = None,
    num_envs: options.NumEnvs = 4,
    workers: Annotated[int, typer.Option(min=0, help="Ray workers that share the episodes.")] = 0,
    ray: Annotated[str | None, typer.Option(help="Where: local, or a cluster's address.")] = None,
    seed: options.Seed = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on after an interruption.")] = False,
    overwrite: options.Overwrite = False,
    loading: options.Given,
    how: options.Given,
) -> None:
    """Write the logs again, with the best thought before each action."""
    reading.check_output(logs, out, overwrite=overwrite)
    if from_run is None and model is None:
        raise ActPRMError("give --from RUN, or --model for an untrained one")
    if inline and top_k is not None:
        raise ActPRMError("--inline has no place for the --top-k thoughts; convert the file later")
    check_ray(workers, ray)
    output = ResumableFile(out, resume=resume, overwrite=overwrite)
    reader = reading.open_logs(logs, how)

    def episodes() -> Iterator[Episode]:
        return islice(reading.wanted(reader, all_episodes=all_episodes), max_episodes)

    digest, count, has_steps = hashlib.sha256(), 0, False
    for episode in episodes():
        digest.update(ascii(lines_of(episode, view="state", inline=False)).encode())
        count, has_steps = count + 1, has_steps or bool(episode.step_indices)
    warn_of(reader)
    if not count:
        raise reading.no_success(logs)
    if not has_steps:
        raise ActPRMError(f"{logs} has no action to find a thought for")

    from torchrl_actprm.trainers.checks import check_actions
    from torchrl_actprm.trainers.parts import make_sampler, make_scorer
    from torchrl_actprm.trainers.relabel import Relabeller

    run = options.open_run(model, from_run)
    saved = None if run is None else run.settings()
    settings = replace(saved if isinstance(saved, ActPRMSettings) else ActPRMSettings(), seed=seed)
    settings = settings if examples is None else replace(settings, examples=examples)
    lm = options.load_model(options.source_of(model, run), loading)
    thoughts = settings.num_thoughts if num_thoughts is None else num_thoughts
    job = Relabeller(
        sampler=make_sampler(lm, settings, proposal=proposal, num_thoughts=thoughts),
        scorer=make_scorer(lm, settings),
        num_envs=num_envs,
        calls_only=settings.calls_only,
        only_missing=only_missing,
        top_k=top_k,
        workers=workers,
        ray=ray,
    )
    check_actions(lm, episodes(), calls_only=settings.calls_only)
    flags = [proposal, thoughts, top_k, only_missing, view, inline, asdict(lm.chat.context)]
    weights = model if run is None else [str(run.best.resolve()), run.record.get("best")]
    # How a run was carried out does not bear on its thoughts.
    method = {key: value for key, value in asdict(settings).items() if key not in _OF_THE_RUN}
    output.begin({"logs": digest.hexdigest(), "weights": weights, "settings": [method, *flags]})
    if output.done:
        note(f"Going on after {output.done} of {count} episodes.")
    steps = sum(len(job.steps(episode)) for episode in islice(episodes(), output.done, None))
    with progress_bar("Relabelling", steps, show=True) as advance:
        for episode in job.stream(episodes(), advance, skip=output.done):
            output.add(lines_of(episode, view=view, inline=inline))
    output.finish()
    print(f"Wrote {output.done} episodes to {out}.")
