"""What right bootstrapping is worth: RL with GAE, and again with every truncation as a termination.

Both runs start from one model, and play the same tasks with the same seeds.
"""

import argparse
import json
from statistics import fmean
from typing import Any

import torch

from torchrl_actprm.collectors import make_collector
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, Critic
from torchrl_actprm.objectives import PolicyLoss, TurnGAE
from torchrl_actprm.trainers import evaluate


def _test(lm: LanguageModel, options: argparse.Namespace) -> dict[str, Any]:
    sizes = {"num_envs": 32, "max_episodes": options.episodes, "max_turns": options.max_turns}
    env = make_env(options.env, split=options.split, **sizes)
    result = evaluate(env, Agent(lm, think=False, temperature=0.7))
    return {"success_rate": result.success_rate, "ci95": result.ci95}


def _train(options: argparse.Namespace, *, bootstrap: bool) -> dict[str, Any]:
    torch.manual_seed(options.seed)
    lm = LanguageModel.from_pretrained(options.model)
    critic, frames = Critic(lm), options.num_envs * options.fragment
    collector = make_collector(
        make_env(
            options.env, num_envs=options.num_envs, max_turns=options.max_turns, seed=options.seed
        ),
        Agent(lm, think=False, temperature=0.7, seed=options.seed),
        frames_per_batch=frames,
        total_frames=frames * options.updates,
    )
    estimate, loss = TurnGAE(critic, gamma=0.9, normalize=True), PolicyLoss(lm, critic=critic)
    head = {"params": critic.head.parameters(), "lr": 1e-2}
    optimizer = torch.optim.Adam(
        [{"params": lm.trainable_parameters()}, head], options.learning_rate
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.updates)
    targets = []
    for batch in collector:
        if not bootstrap:  # The estimator refuses a termination that ends no episode.
            for flag in ("terminated", "episode_end"):
                batch["next", flag] = batch["next", "done"].clone()
        for minibatch in (batch := estimate(batch)).chunk(2):
            loss.backward(minibatch)
            torch.nn.utils.clip_grad_norm_(
                [*lm.trainable_parameters(), *critic.head.parameters()], 1
            )
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        targets.append(float(batch["value_target"].mean()))
    collector.shutdown()
    return _test(lm, options) | {"late_value_target": fmean(targets[len(targets) // 2 :])}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a model's folder, such as RUN/final, that acts without thinking")
    add("--env", default="babyai:GoToObjS6")
    add("--max-turns", type=int, default=6)
    add("--num-envs", type=int, default=16)
    add("--fragment", type=int, default=2, help="turns between a collector's cuts")
    add("--updates", type=int, default=30)
    add("--learning-rate", type=float, default=1e-4)
    add("--episodes", type=int, default=200, help="of the test")
    add("--split", choices=["validation", "test"], default="test")
    add("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    figures = {
        "start": _test(LanguageModel.from_pretrained(options.model), options),
        "bootstrapped": _train(options, bootstrap=True),
        "terminated": _train(options, bootstrap=False),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
