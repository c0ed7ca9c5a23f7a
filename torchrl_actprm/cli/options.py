"""Flags that several commands share, and the models and runs that they name."""

import os
from dataclasses import dataclass, fields, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from torchrl_actprm._choices import Quantize
from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._files import PathLike
from torchrl_actprm._progress import note
from torchrl_actprm.cli.flags import Given
from torchrl_actprm.data import Context
from torchrl_actprm.settings.presets import PRESETS
from torchrl_actprm.settings.recipe import Recipe
from torchrl_actprm.worlds.moves import ActionForm

if TYPE_CHECKING:
    from torchrl_actprm.lm import LanguageModel
    from torchrl_actprm.trainers import Run

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
ENV_HELP = (
    "program:PATH, for your own agent program; or "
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
OutRun = Annotated[Path, typer.Option(help="The folder to create. [default: runs/COMMAND]")]
StartModel = Annotated[
    str | None, typer.Option(help=f"A hub name or a folder. [default: {SMALL_MODEL}]")
]
Preset = Annotated[
    str | None,
    typer.Option(
        metavar=f"[{'|'.join(PRESETS)}]",
        help="The recipe. Auto, train's default, needs no teacher. Taught learns from one. Bandit "
        "and nobandit are the paper's. Other flags go on top.",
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
    sampler: Annotated[
        str, "What draws the samples: local, llama.cpp, or the URL of a vLLM server."
    ] = "local"
    quoting: Annotated[
        bool | None, "Let thoughts be only quotes of the context. By default, if trained so."
    ] = None
    max_tokens: Annotated[int | None, "The context length. By default, the model's."] = None
    history: Annotated[int | None, "Show at most this many past turns."] = None
    observations: Annotated[int | None, "Hide all but this many of the latest observations."] = None
    keep_thoughts: Annotated[bool, "Leave past thoughts in the context."] = Context.keep_thoughts
    thought_tokens: Annotated[int, "The longest thought."] = Context.thought_tokens
    action_tokens: Annotated[int, "The longest generated action."] = Context.action_tokens


@dataclass(frozen=True)
class TraineeFlags(ModelFlags):
    """The same, for a model that is trained."""

    lora_rank: Annotated[int | None, "0 trains all weights. By default 16, or the run's."] = None
    tree_tokens: Annotated[
        int | None, "Tokens trained at once. Lower saves memory. By default 512 on a CPU."
    ] = None


def free_folder(name: str) -> Path:
    """The first of ``runs/NAME``, ``runs/NAME-2`` and so on that does not exist."""
    folders = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(folder for folder in folders if not folder.exists())


def open_run(model: str | None, from_run: Path | None) -> "Run | None":
    from torchrl_actprm.trainers import Run

    if model is not None and from_run is not None:
        raise ActPRMError("give --model or --from, not both")
    return None if from_run is None else Run(from_run)


def note_settings_not_kept(run: "Run | None", recipe: Recipe, given: Given) -> None:
    """``--from`` takes a run's model, and not the way in which its thoughts were proposed."""
    was, now = {} if run is None else run.recipe().options(), recipe.options()
    names = (name for name in ("examples", "num_thoughts") if name in was.keys() & now.keys())
    lost = [name for name in names if name not in given and was[name] != now[name]]
    if flags := " ".join(f"--{name.replace('_', '-')} {was[name]}" for name in lost):
        note(f"--from takes only the model. To propose thoughts as that run did, add: {flags}")


def action_form(env: str, given: ActionForm | None, run: "Run | None") -> Given:
    """The env's option for the form of its actions, if one was given or the run had tools."""
    from torchrl_actprm.envs.registry import action_options

    if given is not None:
        return {"actions": given}
    return action_options(env, tools=run is not None and run.record["data"]["tools"])


def way_of_acting(run: "Run | None", **given: Any) -> Given:
    """How a run's agent was trained to act, under those of the ``given`` flags that are set."""
    saved = {} if run is None else run.settings().options()
    saved |= {name: value for name, value in given.items() if value is not None}
    return {name: saved[name] for name in ("think", "decoding") if saved.get(name) is not None}


def source_of(model: str | None, run: "Run | None") -> str:
    return str(run.model) if run is not None else SMALL_MODEL if model is None else model


def load_model(source: PathLike, given: Given, **options: Any) -> "LanguageModel":
    """A hub name or a folder, under the given ``ModelFlags``, on this rank's device."""
    import torch

    from torchrl_actprm.lm import LanguageModel, folders
    from torchrl_actprm.lm.sampling.names import make_sampler

    context = {f.name: given[f.name] for f in fields(Context) if f.name in given}
    options |= {name: value for name, value in given.items() if name not in context}
    sampler = make_sampler(options.pop("sampler", ModelFlags.sampler))
    on_gpu = options.get("device", "auto") in ("auto", "cuda") and torch.cuda.is_available()
    if under_torchrun() and on_gpu:
        options["device"] = f"cuda:{os.environ['LOCAL_RANK']}"
    saved = replace(folders.read_settings(str(source)).context, **context)
    folders.hide_progress()
    lm = LanguageModel.from_pretrained(source, context=saved, **options)
    lm.use_sampler(sampler)
    return lm


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def load_learner(run: "Run | None", given: Given, source: PathLike) -> "LanguageModel":
    """A model under the given ``TraineeFlags``. Its rank is the run's, unless one is given."""
    loading = dict(given)
    check_range("lora_rank", lora_rank := loading.pop("lora_rank", None), 0)
    inherited = 16 if run is None else run.record["model"]["lora_rank"]
    lm = load_model(source, loading, lora=inherited if lora_rank is None else lora_rank)
    if lora_rank not in (None, loaded := lm.describe()["lora_rank"]):
        raise ActPRMError(f"the model is an adapter of rank {loaded}; leave out --lora-rank")
    return lm


def load_trainee(
    model: str | None, run: "Run | None", given: Given, *, seed: int, out: Path
) -> "LanguageModel":
    """The model of a training command: seeded, and on the base that its run began with."""
    import torch

    from torchrl_actprm.lm.bases import KEPT_BASE
    from torchrl_actprm.lm.integrity import is_adapter

    source, kept = source_of(model, run), out / "final" / KEPT_BASE
    if kept.is_dir() and not is_adapter(source):  # Its parent may have been trained further since.
        source = str(kept)
    torch.manual_seed(seed)
    lm = load_learner(run, given, source)
    note(f"Training {lm.model.name_or_path} on {lm.model.device}.")
    return lm
