"""A proposer and a thought reward of your own, in a recipe that labels and then clones.

    python examples/06_your_own_thoughts.py [MODEL] [UPDATES]

Neither needs a model here. The proposer quotes three random facts, and the reward likes a thought
whose sentences lead from the question to the action.
"""

import random
import re
import sys
from collections.abc import Sequence
from itertools import pairwise

from torchrl_actprm.data import Context, Conversation, Message, Thought
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Proposer, ThoughtReward
from torchrl_actprm.trainers import Recipe, RelabelSettings, SFTSettings, collect_logs, run_recipe

MODEL = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
UPDATES = int(sys.argv[2]) if len(sys.argv) > 2 else 20
FILLERS = {"The", "the", "is", "for", "lives", "in", "uses", "use", "depot", "Which", "ships"}


def sentences(text: str) -> list[str]:
    return re.findall(r"\w[^.?]*[.?]", text)


class Quoter(Proposer):
    """Quotes one sentence from each line of facts."""

    def propose(
        self,
        states: Sequence[Conversation],
        actions: Sequence[Message | None],
        seeds: Sequence[int],
    ) -> list[list[str]]:
        groups = []
        for state, seed in zip(states, seeds, strict=True):
            rng, lines = random.Random(seed), str(state.messages[-1].content).splitlines()[:-1]
            quotes = ([rng.choice(sentences(x)) for x in lines] for _ in range(self.num_thoughts))
            groups.append([" ".join(quote) for quote in quotes])
        return groups


class Linked(ThoughtReward):
    """Loses a nat wherever a sentence shares no name with the next."""

    def log_rewards(
        self,
        states: Sequence[Conversation],
        thoughts: Sequence[Thought],
        actions: Sequence[Message],
    ) -> list[float]:
        rewards = []
        for state, thought, action in zip(states, thoughts, actions, strict=True):
            question = sentences(str(state.messages[-1].content))[-1]
            chain = [question, *sentences(thought.text), str(action.content)]
            names = [set(re.findall(r"\w+", text)) - FILLERS for text in chain]
            rewards.append(-sum(not (a & b) for a, b in pairwise(names)))
        return rewards


logs = collect_logs(make_env("lookup", num_envs=8, max_episodes=5 * UPDATES + 15))
lm = LanguageModel.from_pretrained(MODEL, context=Context(thought_tokens=96, action_tokens=16))
recipe = Recipe(
    [RelabelSettings(keep=0.4), SFTSettings(steps_per_update=8, learning_rate=5e-4)],
    updates=UPDATES,
    env="lookup",
    env_episodes=8,
)
run = run_recipe(
    lm,
    logs,
    "runs/own-thoughts",
    recipe=recipe,
    proposer=Quoter(num_thoughts=256),
    reward=Linked(),
    progress=True,
)
print(f"{run.record['labelling']['kept_true']:.0%} of the kept thoughts are true.")
print(f"The agent wins {run.record['best']['success_rate']:.0%} of the validation tasks.")
