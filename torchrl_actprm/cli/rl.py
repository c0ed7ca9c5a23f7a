"""``rl``: online RL in a live env."""

from functools import partial

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._progress import note
from torchrl_actprm.cli import options
from torchrl_actprm.cli.config import configurable
from torchrl_actprm.cli.learn import print_summary
from torchrl_actprm.settings import RLSettings, check_extras
from torchrl_actprm.settings.rl import CPU_SIZES, load_reward


@configurable
@options.flags("loading", options.ModelFlags)
@options.flags("changes", RLSettings)
def rl(
    env: options.Env,
    *,
    out: options.OutRun,
    model: options.StartModel = None,
    from_run: options.FromRun = None,
    actions: options.RunActions = None,
    lora_rank: options.LoraRank = None,
    tree_tokens: options.TreeTokens = None,
    resume: options.Resume = False,
    notes: options.Given,
    changes: options.Given,
    loading: options.Given,
) -> None:
    """Improve an agent by playing a live env."""
    check_extras(RLSettings(**changes))  # Mistakes are answered before torch is imported.
    if "reward" in changes:
        load_reward(changes["reward"])
    if options.under_torchrun():
        raise ActPRMError("rl has one learner; start it without torchrun, and with --workers")

    from torchrl_actprm.envs import make_env
    from torchrl_actprm.lm.folders import pick_device
    from torchrl_actprm.modules import Critic
    from torchrl_actprm.trainers import train_rl

    start = options.open_run(model, from_run)
    device = pick_device(loading.get("device", "auto")).type
    settings = RLSettings.for_device(device, **options.way_of_acting(start) | changes)
    if device == "cpu" and (sized := {k: v for k, v in CPU_SIZES.items() if k not in changes}):
        flags = (f"--{name.replace('_', '-')} {size}" for name, size in sized.items())
        note(f"Sized for a CPU: {' '.join(flags)}")
    make = partial(make_env, env, **options.action_form(env, actions, start))
    make(split="validation").close()
    lm = options.load_trainee(model, start, loading, settings.seed, lora_rank, tree_tokens)
    critic = None
    if start is not None and settings.estimator != "group" and start.has_critic_for(env):
        (critic := Critic(lm)).load(start.model)
    run = train_rl(
        lm, make, out, settings=settings, critic=critic, resume=resume, notes=notes, progress=True
    )
    print_summary(run)
