"""Online RL with GAE, from the parts: collect, estimate, loss, step.

Usage: python examples/02_online_rl_with_gae.py [MODEL] [UPDATES]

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
from torchrl_actprm.objectives import PolicyLoss, TurnGAE

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
updates = int(sys.argv[2]) if len(sys.argv) > 2 else 5
torch.manual_seed(0)

lm = LanguageModel.from_pretrained(model, context=Context(history=0, thought_tokens=32))
critic = Critic(lm)

# A TorchRL Collector. Each batch is [4 envs, 8 turns], so most episodes are cut, and some reach the
# turn limit. In both cases the critic values the real next state, and GAE bootstraps from it.
collector = make_collector(
    make_env("babyai:GoToObj", num_envs=4, max_turns=14),
    Agent(lm),
    frames_per_batch=32,
    total_frames=32 * updates,
)
advantage = TurnGAE(critic, gamma=0.9, lmbda=0.9, normalize=True)
loss_module = PolicyLoss(lm, critic=critic)
optimizer = torch.optim.Adam(
    [{"params": lm.trainable_parameters()}, {"params": critic.head.parameters(), "lr": 1e-2}],
    lr=1e-4,
)

for update, batch in enumerate(collector, 1):
    for minibatch in advantage(batch).split(2):  # Whole rows, whose turns share their prefixes.
        losses = loss_module(minibatch)
        (losses["loss_objective"] + losses["loss_critic"]).backward()
        optimizer.step()
        optimizer.zero_grad()

    episodes = episode_statistics(batch)
    print(
        f"update {update}: won {episodes['success'].sum()} of {len(episodes)} episodes, "
        f"{batch['next', 'truncated'].sum()} truncations, entropy {losses['entropy']:.2f}"
    )

collector.shutdown()
