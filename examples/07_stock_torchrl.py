"""Online RL in which all but the env, the policy and the loss is stock TorchRL.

Usage: python examples/07_stock_torchrl.py [MODEL] [UPDATES]

MODEL should win now and then already, as runs/demo/actprm/seed-0/best does after
`actprm demo babyai`.
"""

import sys

import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.envs import Compose, RewardScaling, RewardSum, TransformedEnv
from torchrl.objectives.value import GAE
from torchrl.record import CSVLogger

from torchrl_actprm.data import Context
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent, Critic
from torchrl_actprm.objectives import PolicyLoss

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
updates = int(sys.argv[2]) if len(sys.argv) > 2 else 5
torch.manual_seed(0)

lm = LanguageModel.from_pretrained(model, context=Context(history=0, thought_tokens=32))
critic = Critic(lm)

# Each turn costs 0.01, so that quick wins are worth more.
env = TransformedEnv(
    make_env("babyai:GoToObj", num_envs=4, max_turns=6),
    Compose(RewardScaling(loc=-0.01, scale=1.0), RewardSum()),
)
collector = Collector(
    env,
    Agent(lm),
    frames_per_batch=24,
    total_frames=24 * updates,
    set_truncated=True,  # So that GAE bootstraps at a cut, even after the rows are flattened.
    use_buffers=False,
    auto_register_policy_transforms=False,
)
advantage = GAE(gamma=0.9, lmbda=0.9, value_network=critic, average_gae=True)
# Not a LazyMemmapStorage, which cannot hold conversations.
buffer = ReplayBuffer(
    storage=LazyTensorStorage(24), sampler=SamplerWithoutReplacement(), batch_size=12
)
loss_module = PolicyLoss(lm, critic=critic)
optimizer = torch.optim.Adam(
    [{"params": lm.trainable_parameters()}, {"params": critic.head.parameters(), "lr": 1e-2}],
    lr=1e-4,
)
logger = CSVLogger("stock", log_dir="runs")

for update, batch in enumerate(collector, 1):
    buffer.extend(advantage(batch).reshape(-1))
    for minibatch in buffer:
        loss_module.backward(minibatch)
        optimizer.step()
        optimizer.zero_grad()

    # "done" also marks the collector's cuts. Only "episode_end" counts whole episodes.
    returns = batch["next", "episode_reward"][batch["next", "episode_end"]]
    logger.log_scalar("return", returns.mean().item(), step=update)
    print(f"update {update}: {len(returns)} episodes, mean return {returns.mean():.2f}")

collector.shutdown()
