"""Flags that several commands share, and flags made from a dataclass's fields."""

import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_type_hints

import typer

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._files import PathLike
from torchrl_actprm._progress import note
from torchrl_actprm.data import Context, read_examples
from torchrl_actprm.settings import PRESET_CONTEXTS, ActPRMSettings, Preset, check_extras
from torchrl_actprm.worlds.moves import ActionForm

if TYPE_CHECKING:
    from torchrl_actprm.lm import LanguageModel
    from torchrl_actprm.trainers import Run

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Given = dict[str, Any]

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ENV_HELP = (
    "babyai:LEVEL, textworld:CHALLENGE, textworld:FOLDER, alfworld:FOLDER, crafter, crafter:GOAL, "
    "lookup, memory, tau2:DOMAIN, gymnasium:ID, textarena:ID, reasoning-gym:NAME, openenv:URL "
    "or package.module:factory. Options follow as ,NAME=VALUE."
)
Env = Annotated[str, typer.Argument(help=ENV_HELP)]
OutFile = Annotated[Path, typer.Option(help="The JSONL file to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace that file if it exists.")]
Model = Annotated[str | None, typer.Option(help="A hub name or a model folder.")]
FromRun = Annotated[
    Path | None, typer.Option("--from", help="A run, for its best model, or RUN/final.")
]
MaxEpisodes = Annotated[int | None, typer.Option(min=1, help="Use only this many episodes.")]
MaxTurns = Annotated[int | None, typer.Option(min=1, help="End an episode after this many turns.")]
Episodes = Annotated[int, typer.Option(min=1, help="How many episodes to play.")]
NumEnvs = Annotated[int, typer.Option(min=1, help="Episodes played at once.")]
Seed = Annotated[int, typer.Option(min=0, help="Decides everything that is random.")]
Think = Annotated[
    bool | None, typer.Option(help="Think before each action. [default: as in the run, or yes]")
]
Temperature = Annotated[float, typer.Option(min=0, help="At 0, take the likeliest.")]
OutRun = Annotated[Path, typer.Option(help="The run folder to create.")]
StartModel = Annotated[
    str | None, typer.Option(help=f"A hub name or a folder. [default: {SMALL_MODEL}]")
]
PresetFlag = Annotated[
    Preset | None,
    typer.Option(
        help="Taught learns from a teacher and then by itself. Bandit and nobandit are the "
        "paper's. Other flags go on top."
    ),
]
Teacher = Annotated[
    str | None,
    typer.Option(help="Proposes the thoughts: a hub name, a folder, or an OpenAI-compatible URL."),
]
TeacherModel = Annotated[str | None, typer.Option(help="The teacher's name at that URL.")]
TeacherRequests = Annotated[
    int | None, typer.Option(min=1, help="Requests to that URL in flight at once. [default: 8]")
]
LoraRank = Annotated[
    int | None, typer.Option(min=0, help="0 trains all weights. [default: 16, or the run's]")
]
TreeTokens = Annotated[
    int | None,
    typer.Option(
        min=1,
        help="Tokens trained at once. Lower saves memory. [default: 512 on a CPU, up to 2048]",
    ),
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Go on with the run in --out, if there is one.")
]
RunActions = Annotated[
    ActionForm | None,
    typer.Option(
        help="The actions' form in BabyAI, Crafter and lookup. [default: the run's, or commands]"
    ),
]


@dataclass(frozen=True)
class ModelFlags:
    """How to load a model. A context flag that isn't given keeps the model's saved value."""

    device: Annotated[str, "auto, cpu, cuda or cuda:N."] = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16"], "Auto is bf16 where it is fast."] = "auto"
    quantize: Annotated[
        Quantize | None, "Store the frozen weights, a teacher's too, in fewer bits."
    ] = None
    cuda_graphs: Annotated[bool, "Replay decoding steps as CUDA graphs."] = False
    max_tokens: Annotated[int | None, "The context length. By default, the model's."] = None
    history: Annotated[int | None, "Show at most this many past turns."] = None
    observations: Annotated[int | None, "Hide all but this many of the latest observations."] = None
    keep_thoughts: Annotated[bool, "Leave past thoughts in the context."] = Context.keep_thoughts
    thought_tokens: Annotated[int, "The longest thought."] = Context.thought_tokens
    action_tokens: Annotated[int, "The longest generated action."] = Context.action_tokens


def flags(parameter: str, source: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add a flag for each field of ``source``. The command gets those set as ``parameter``."""
    hints = get_type_hints(source, include_extras=True)
    added = []
    for field in fields(source):
        kind, text = get_args(hints[field.name])
        default = "" if field.default is None else f" [default: {field.default}]"
        annotation = Annotated[kind | None, typer.Option(help=text + default, show_default=False)]  # type: ignore[valid-type]
        added.append(
            inspect.Parameter(
                field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
            )
        )

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in hints}
            command(**arguments, **{parameter: {k: v for k, v in values.items() if v is not None}})

        kept = [p for p in inspect.signature(command).parameters.values() if p.name != parameter]
        wrapper.__signature__ = inspect.Signature(kept + added)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in kept + added}
        return wrapper

    return decorate


def open_run(model: str | None, from_run: Path | None) -> "Run | None":
    from torchrl_actprm.trainers import Run

    if model is not None and from_run is not None:
        raise ActPRMError("give --model or --from, not both")
    return None if from_run is None else Run(from_run)


def note_settings_not_kept(run: "Run | None", settings: ActPRMSettings, given: Given) -> None:
    """``--from`` takes a run's model, and not the way in which its thoughts were proposed."""
    if run is not None and isinstance(earlier := run.settings(), ActPRMSettings):
        names = [name for name in ("examples", "num_thoughts") if name not in given]
        lost = [n for n in names if getattr(earlier, n) != getattr(settings, n)]
        if flags := " ".join(f"--{n.replace('_', '-')} {getattr(earlier, n)}" for n in lost):
            note(f"--from takes only the model. To propose thoughts as that run did, add: {flags}")


def action_form(env: str, given: ActionForm | None, run: "Run | None") -> Given:
    """The env's option for the form of its actions, if one was given or the run had tools."""
    from torchrl_actprm.envs.registry import action_options

    if given is not None:
        return {"actions": given}
    return action_options(env, tools=run is not None and run.record["data"]["tools"])


def way_of_acting(run: "Run | None") -> Given:
    """How a run's agent was trained to act, where the run says so."""
    saved = {} if run is None else run.record["settings"]
    return {name: saved[name] for name in ("think", "decoding") if name in saved}


def with_preset(
    preset: Preset | None, changes: Given, loading: Given
) -> tuple[ActPRMSettings, Given]:
    """Checked settings, and the ``ModelFlags``: the preset's, under those that were given."""
    settings = (
        ActPRMSettings.from_preset(preset, **changes) if preset else ActPRMSettings(**changes)
    )
    read_examples(settings.examples)
    check_extras(settings)
    return settings, PRESET_CONTEXTS.get(preset or "", {}) | loading


def source_of(model: str | None, run: "Run | None") -> str:
    return str(run.model) if run is not None else SMALL_MODEL if model is None else model


def load_model(source: PathLike, given: Given, **options: Any) -> "LanguageModel":
    """A hub name or a folder, under the given ``ModelFlags``."""
    from torchrl_actprm.lm import LanguageModel, folders

    context = {f.name: given[f.name] for f in fields(Context) if f.name in given}
    options |= {name: value for name, value in given.items() if name not in context}
    saved = replace(folders.read_settings(str(source)).context, **context)
    folders.hide_progress()
    return LanguageModel.from_pretrained(source, context=saved, **options)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def load_learner(
    run: "Run | None",
    given: Given,
    lora_rank: int | None,
    tree_tokens: int | None,
    source: PathLike,
) -> "LanguageModel":
    """A model that is trained as the run trained it, unless a rank is given."""
    inherited = 16 if run is None else run.record["model"]["lora_rank"]
    rank = inherited if lora_rank is None else lora_rank
    lm = load_model(source, given, lora=rank, tree_tokens=tree_tokens)
    if lora_rank not in (None, loaded := lm.describe()["lora_rank"]):
        raise ActPRMError(f"the model is an adapter of rank {loaded}; leave out --lora-rank")
    return lm


def load_trainee(
    model: str | None,
    run: "Run | None",
    given: Given,
    seed: int,
    lora_rank: int | None,
    tree_tokens: int | None,
) -> "LanguageModel":
    """The model of a training command: seeded, and on this rank's device."""
    import torch

    on_gpu = given.get("device", "auto") in ("auto", "cuda") and torch.cuda.is_available()
    if under_torchrun() and on_gpu:
        given = given | {"device": f"cuda:{os.environ['LOCAL_RANK']}"}
    torch.manual_seed(seed)
    lm = load_learner(run, given, lora_rank, tree_tokens, source_of(model, run))
    note(f"Training {lm.model.name_or_path} on {lm.model.device}.")
    return lm
