"""``relabel``: logs in, and the same logs with thoughts out."""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Annotated

import typer

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.cli import options, reading
from torchrl_actprm.cli.flags import Given, flags, settings_flags
from torchrl_actprm.data import Episode, LogReader, write_logs
from torchrl_actprm.data.logs import warn_of
from torchrl_actprm.settings.relabel import RelabelSettings

_HOW = settings_flags(RelabelSettings, without=("teacher_steps", "weighting"), defaults=False)


@flags("how", reading.LogFlags, "Reading logs")
@flags("loading", options.ModelFlags, "Model")
@flags("changes", _HOW)
def relabel(
    logs: reading.Logs,
    *,
    out: options.OutFile,
    from_run: options.FromRun = None,
    model: options.Model = None,
    scores: Annotated[
        bool, typer.Option(help="Write each step's thought_score and no_thought_score.")
    ] = True,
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
    seed: options.Seed = 0,
    resume: Annotated[bool, typer.Option("--resume", help="Go on after an interruption.")] = False,
    overwrite: options.Overwrite = False,
    changes: Given,
    loading: Given,
    how: Given,
) -> None:
    """Write the logs again, with the best thought before each action.

    Thoughts are proposed and scored as in the run of --from, or as suits the --teacher.
    """
    reading.check_output(logs, out, overwrite=overwrite)
    if from_run is None and model is None and "teacher" not in changes:
        raise ActPRMError("give --from RUN, or --model for an untrained one, or --teacher")
    if inline and top_k is not None:
        raise ActPRMError("--inline has no place for the --top-k thoughts; convert the file later")
    rule = RelabelSettings(**changes).thought_filter
    if rule.is_active and not scores:
        raise ActPRMError("a filter needs the scores; leave out --no-scores")
    # A filter ranks all the steps, so they go to a file of their own first.
    scored = out.with_name(f"{out.stem}.scored.jsonl") if rule.is_active else out
    reading.check_output(logs, scored, overwrite=overwrite)
    reader = reading.open_logs(logs, how)

    def episodes() -> Iterable[Episode]:
        return islice(reading.wanted(reader, all_episodes=all_episodes), max_episodes)

    count = sum(1 for _ in episodes())
    warn_of(reader)
    if not count:
        raise reading.no_success(logs)

    from torchrl_actprm._process_group import join_process_group
    from torchrl_actprm.relabeling.files import OutputForm, relabel_file, relabel_settings
    from torchrl_actprm.relabeling.job import RelabelJob
    from torchrl_actprm.runs import preflight

    run = options.open_run(model, from_run)
    settings = relabel_settings(None if run is None else run.recipe(), **changes)
    lm = options.load_model(options.source_of(model, run), loading)
    fit, calls_only = preflight.fit_check(lm.chat, [settings]), settings.steps.calls_only
    if how.get("skip_bad"):
        episodes = preflight.skipping_unfit_steps(fit, episodes, calls_only=calls_only)
    preflight.check_actions(lm, episodes(), calls_only=calls_only, fit=fit)
    form = OutputForm(top_k=top_k, only_missing=only_missing, scores=scores)
    form = form if rule.is_active else replace(form, view=view, inline=inline)

    def write(job: RelabelJob) -> None:
        deque(relabel_file(job, episodes, scored, form, resume=resume, overwrite=overwrite), 0)
        if rule.is_active:
            verdicts = rule.verdicts(LogReader(scored))
            kept = rule.apply(LogReader(scored), verdicts)
            write_logs(kept, out, view=view, inline=inline, overwrite=True)
            print(f"Kept {sum(verdicts)} of {len(verdicts)} thoughts. All of them are in {scored}.")
        print(f"Wrote {count} episodes to {out}.")

    with join_process_group(lm.model.device, distributed=options.under_torchrun()) as ranks:
        job = RelabelJob(lm=lm, settings=settings, seed=seed, progress=True, ranks=ranks)
        job.run(partial(write, job), partial(form.load, job, episodes))
