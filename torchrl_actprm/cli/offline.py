"""``eval --logs``: a model and its base against held-out steps."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options, policies
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.data import Episode

if TYPE_CHECKING:
    from torchrl_actprm.trainers import Run


def evaluate_offline(
    logs: list[Episode],
    model: str | None,
    run: "Run | None",
    served: Given,
    *,
    every_task: bool,
    episodes: int,
    acting: Given,
    replaying: Given,
    loading: Given,
    as_json: bool,
) -> None:
    from torchrl_actprm.runs.resume import keep_forms
    from torchrl_actprm.trainers import evaluate_logs

    if run is None:
        note("Without --from, no task is left out as one that the model was trained on.")
    elif not every_task:
        if not (unseen := run.unseen(logs)):
            raise ActPRMError("the run was trained on every task here; give others, or --split all")
        note(f"Leaving out {len(logs) - len(unseen)} episodes whose tasks the run was trained on.")
        logs = unseen
    logs, models = logs[:episodes], {"model": options.source_of(model, run)}
    if run is not None:
        models["base"] = run.record["model"]["base"]
        quantize = {"quantize": run.record["model"].get("quantize", "none")}
        loading = run.record["model"]["context"] | quantize | loading
        replaying = {"calls_only": run.recipe().options().get("calls_only", False)} | replaying
    results = {}
    for name, source in models.items():  # One at a time, as two may not fit.
        agent = policies.make_policy(source, served, loading, decoding="free", **acting)
        if run is not None:
            keep_forms(agent.lm, run.folder)
        results[name] = evaluate_logs(logs, agent, progress=True, **replaying)
        del agent
    if as_json:
        rates = {name: {k: asdict(r) for k, r in each.items()} for name, each in results.items()}
        print(json.dumps({"episodes": len(logs)} | rates | acting | replaying))
        return
    print(f"{len(logs)} episodes; rates with their 95% intervals")
    for key, first in results["model"].items():
        cells = (
            "{} {:4.0%} ({:.0%} to {:.0%})".format(name, each[key].rate, *each[key].ci95)
            for name, each in results.items()
        )
        print(f"{key.replace('_', ' '):15} of {first.steps:4} steps: {', '.join(cells)}")
