"""Asynchronous RL with V-trace: a worker goes on playing while the learner learns.

Usage: python examples/03_async_rl_with_vtrace.py [MODEL] [UPDATES]

MODEL should win now and then already, as runs/demo/actprm/seed-0/best does after
`actprm demo babyai`.
"""

import sys

import torch

from torchrl_actprm.collectors import episode_statistics, make_collector
from torchrl_actprm.data import Context
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, Critic
from torchrl_actprm.objectives import PolicyLoss, TurnVTrace


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", updates: str = "5") -> None:
    torch.manual_seed(0)
    lm = LanguageModel.from_pretrained(model, context=Context(history=0, thought_tokens=32))
    critic = Critic(lm)

    # A TorchRL MultiAsyncCollector. Its worker has its own copy of the model, is sent only the
    # adapter, and loads it between turns.
    collector = make_collector(
        make_env("babyai:GoToObj", num_envs=4, max_turns=14),
        Agent(lm),
        frames_per_batch=32,
        total_frames=32 * int(updates),
        workers=1,
        asynchronous=True,
    )
    advantage = TurnVTrace(critic, gamma=0.9, normalize=True)
    loss_module = PolicyLoss(lm, critic=critic)
    optimizer = torch.optim.Adam(
        [{"params": lm.trainable_parameters()}, {"params": critic.head.parameters(), "lr": 1e-2}],
        lr=1e-4,
    )

    try:
        for update, batch in enumerate(collector, 1):
            # V-trace corrects for the older weights that drew these replies. The loss then clips
            # against the learner's own log-probs, so that nothing is corrected twice.
            loss_module.backward(advantage(batch))
            optimizer.step()
            optimizer.zero_grad()

            episodes, rho = episode_statistics(batch), batch["rho"]
            print(
                f"update {update}: won {episodes['success'].sum()} of {len(episodes)} episodes, "
                f"lag {batch['policy_lag'].max()}, rho {rho.min():.2f} to {rho.max():.2f}"
            )
    finally:
        collector.shutdown(timeout=3)


if __name__ == "__main__":  # Each worker imports this file.
    main(*sys.argv[1:])
