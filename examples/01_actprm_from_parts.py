"""Act-PRM from the parts, with no trainer: collect, weigh, loss, step.

Usage: python examples/01_actprm_from_parts.py [MODEL] [UPDATES]
"""

import sys

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector

from torchrl_actprm.data import Context, read_examples
from torchrl_actprm.envs import LogReplayEnv, get_objects, make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import ActionScorer, ThoughtSampler
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights
from torchrl_actprm.trainers import collect_logs

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
updates = int(sys.argv[2]) if len(sys.argv) > 2 else 5
torch.manual_seed(0)

# Action-only logs. For your own, use torchrl_actprm.data.read_logs.
logs = collect_logs(make_env("babyai:GoToObj", num_envs=8, max_episodes=32))
lm = LanguageModel.from_pretrained(model, context=Context(history=0, thought_tokens=32))

# The policy proposes four thoughts a step, and scores each by how likely it makes the logged
# action. The env takes the logged action, keeps the best thought, and moves on.
policy = TensorDictSequential(
    ThoughtSampler(lm, num_thoughts=4, examples=read_examples("babyai"), temperature=0.7),
    ActionScorer(lm),
)
collector = Collector(
    LogReplayEnv(logs, num_envs=4),
    policy,
    frames_per_batch=8,
    total_frames=8 * updates,
    set_truncated=True,
    use_buffers=False,
    auto_register_policy_transforms=False,
)
weigh = BanditWeights(rule="em")
loss_module = ActPRMLoss(lm)
optimizer = torch.optim.Adam(lm.trainable_parameters(), lr=1e-3)

for update, batch in enumerate(collector, 1):
    # For long episodes, loss_module.backward(batch) gives this gradient in bounded memory.
    loss = loss_module(weigh(batch))["loss_actprm"]
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

    best = get_objects(batch, "action")[0].message
    reward = batch["next", "reward"].mean().item()
    print(f"update {update}: loss {loss.item():.2f}, reward {reward:.3f}")
    print(f"  {best.thought!r} -> {best.content}")

collector.shutdown()
for phase, tokens in lm.tokens.items():
    print(f"{phase}: {tokens.computed} tokens computed, {tokens.unshared} if unshared")
