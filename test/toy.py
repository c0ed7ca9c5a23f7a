"""Small worlds, and oracles for online RL that use only the stock model and plain Python."""

import math
from functools import partial

import torch

import tiny
from torchrl_actprm.data import Conversation, Message
from torchrl_actprm.envs import WorldEnv, get_objects
from torchrl_actprm.modules import Critic
from torchrl_actprm.worlds import Outcome, World

ACTIONS = (Message("assistant", "left"), Message("assistant", "right"))


class Corridor(World):
    """Task k ends after ``k % 6 + 1`` turns. Its rewards differ by task, turn and action."""

    def reset(self, seed):
        self.task, self.turn = seed // 3, 0
        return Conversation((Message("user", f"task {self.task}"),), admissible=ACTIONS)

    def step(self, action):
        self.turn += 1
        right, over = action.content == "right", self.turn > self.task % 6
        reward = 0.25 * self.turn - 0.5 * (self.task % 3) + right
        seen = f"{self.task} at {self.turn}"
        return Outcome(observation=seen, reward=reward, terminated=over, success=over and right)


class Lever(World):
    """One turn, in which ``right`` wins."""

    def __init__(self, winner="right"):
        self.winner = winner

    def reset(self, seed):
        return Conversation((Message("user", "pull"),), admissible=ACTIONS)

    def step(self, action):
        won = action.content == self.winner
        return Outcome(observation="over", reward=float(won), terminated=True, success=won)


class Endless(World):
    """Pays 1 a turn for ever, and always looks the same."""

    def reset(self, seed):
        messages = (Message("user", "go on"), Message("user", "same"))
        return Conversation(messages, admissible=ACTIONS[:1])

    def step(self, action):
        return Outcome(observation="same", reward=1.0)


def env(world=Corridor, **options):
    defaults = {"num_envs": 2, "max_turns": 4, "parallel": "none"}
    return WorldEnv(world, **defaults | options)


def maker(world):
    return partial(env, world)


def critic(lm):
    """With a head that is not 0, which would hide mistakes."""
    result, generator = Critic(lm), torch.Generator().manual_seed(2)
    with torch.no_grad():
        result.head.weight.copy_(3 * torch.randn(result.head.weight.shape, generator=generator))
        result.head.bias.fill_(0.5)
    return result


def value(critic, state):
    prompt = torch.tensor([critic.lm.chat.prompt(state)])
    hidden = critic.lm.model(prompt, output_hidden_states=True).hidden_states[-1][0, -1]
    centred = hidden - hidden.mean()
    return critic.head(centred / centred.norm())[0]


def distributions(module, chat, state, reply):
    """For each draw of a reply: the log-probs that it was drawn from, its index, and the logits."""
    prompt = chat.prompt(state)
    lead = chat.no_thought if reply.thought is None else reply.thought.tokens

    def tokens(before, drawn, sampling):
        logits = tiny.oracle_logits(module, before, drawn)
        mask = torch.zeros(logits.shape[-1])
        mask[list(sampling.banned)] = -torch.inf
        log_probs = (logits / reply.temperature + mask).log_softmax(-1)
        return list(zip(log_probs, drawn, logits, strict=True))

    found = []
    if (thought := reply.thought) is not None:
        found += tokens(prompt + thought.opening, thought.sampled, chat.thought_sampling(1))
    if reply.chosen:
        options = [chat.action_tokens(action) for action in state.admissible]
        sums = torch.stack([tiny.oracle(module, prompt + lead, o).sum() for o in options])
        logits = sums / reply.temperature
        found.append((logits.log_softmax(-1), options.index(reply.action_tokens), logits))
    elif reply.action_log_probs:
        found += tokens(prompt + lead, reply.action_tokens, chat.action_sampling(1))
    return found


def draw_log_probs(lm, state, reply):
    return torch.stack([row[i] for row, i, _ in distributions(lm.model, lm.chat, state, reply)])


@torch.no_grad()
def fragments(batch, critic):
    """Each row of a collector's batch as plain steps. It reads no flag that a collector sets."""
    flat, lm = batch.reshape(-1), critic.lm
    columns = [get_objects(batch, k) for k in ("observation", "action", ("next", "observation"))]
    steps = [
        {
            "reward": flat["next", "reward"][i].item(),
            "ended": flat["next", "episode_end"][i].item(),
            "terminated": flat["next", "terminated"][i].item(),
            "value": value(critic, state).item(),
            "next_value": value(critic, after).item(),
            "rho": math.exp(draw_log_probs(lm, state, reply).sum().item() - reply.log_prob),
        }
        for i, (state, reply, after) in enumerate(zip(*columns, strict=True))
    ]
    length = batch.shape[-1]
    return [steps[start : start + length] for start in range(0, len(steps), length)]


def _stretches(row):
    """The runs of a row's steps that belong to one episode."""
    ends = [t + 1 for t, step in enumerate(row) if step["ended"] or t == len(row) - 1]
    return [row[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _residual(step, gamma, following):
    return step["reward"] + (0 if step["terminated"] else gamma * following) - step["value"]


def gae(rows, gamma, lmbda):
    """Equation 16 of Schulman et al. (2016): the advantage and the target of each step."""
    found = []
    for steps in (stretch for row in rows for stretch in _stretches(row)):
        deltas = [_residual(step, gamma, step["next_value"]) for step in steps]
        for t, step in enumerate(steps):
            advantage = sum((gamma * lmbda) ** k * delta for k, delta in enumerate(deltas[t:]))
            found.append((advantage, advantage + step["value"]))
    return torch.tensor(found)


def vtrace(rows, gamma, rho_bar, c_bar):
    """Equation 1 of Espeholt et al. (2018), and the policy gradient's factor in their 4.2."""
    found = []
    for steps in (stretch for row in rows for stretch in _stretches(row)):
        rhos, cs = ([min(bar, step["rho"]) for step in steps] for bar in (rho_bar, c_bar))
        deltas = [
            rho * _residual(step, gamma, step["next_value"])
            for rho, step in zip(rhos, steps, strict=True)
        ]
        targets = [
            step["value"]
            + sum(gamma ** (t - s) * math.prod(cs[s:t]) * deltas[t] for t in range(s, len(steps)))
            for s, step in enumerate(steps)
        ] + [steps[-1]["next_value"]]
        found += [
            (rhos[s] * _residual(step, gamma, targets[s + 1]), targets[s])
            for s, step in enumerate(steps)
        ]
    return torch.tensor(found)


def estimates(batch):
    return torch.stack([batch[key].reshape(-1) for key in ("advantage", "value_target")], -1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=2e-3)


def take(collector, count):
    try:
        return [batch for batch, _ in zip(collector, range(count), strict=False)]
    finally:
        collector.shutdown(timeout=1)
