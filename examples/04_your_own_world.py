"""Your own world, as plain functions or as a gymnasium env.

Run this file, or from the repository's root use either factory in any command:

    actprm collect examples.04_your_own_world:shop --out shop.jsonl
    actprm eval examples.04_your_own_world:GuessTheNumber,highest=20 --expert
"""

import random

import gymnasium

from torchrl_actprm.worlds import ToolTask, ToolWorld

FRUIT = ["apple", "fig", "lime", "pear", "plum"]


def shopping_task(seed):
    draw = random.Random(seed)
    fruit, count = draw.choice(FRUIT), draw.randint(2, 9)
    basket = {}

    def add(item: str, quantity: int = 1) -> dict:
        """Put an item into the basket, and show the basket."""
        if item not in FRUIT:
            raise ValueError(f"we only sell {', '.join(FRUIT)}")
        basket[item] = basket.get(item, 0) + quantity
        return basket

    return ToolTask(
        f"Put {count} {fruit}s into my basket.",
        tools=[add],
        check=lambda reply: basket == {fruit: count},
        solution=[(add, {"item": fruit, "quantity": count}), "They are in your basket."],
    )


def shop():
    return ToolWorld(shopping_task)


class GuessTheNumber(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(80)

    def __init__(self, highest=8):
        self.numbers = [str(number) for number in range(1, highest + 1)]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.low, self.high = 1, len(self.numbers)
        self.secret, self.tries = self.np_random.integers(1, self.high + 1), self.high.bit_length()
        task = f"Guess my number, from 1 to {self.high}, in {self.tries} tries."
        return task, {"admissible": self.numbers}

    def step(self, action):
        self.tries -= 1
        if action not in self.numbers:
            return "Say only a number.", 0.0, self.tries == 0, False, {"invalid": True}
        if (guess := int(action)) == self.secret:
            return "Right!", 1.0, True, False, {"success": True}
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
        else:
            self.high = min(self.high, guess - 1)
        hint = "Higher." if guess < self.secret else "Lower."
        return hint, 0.0, self.tries == 0, False, {"success": False}

    def expert(self):
        return str((self.low + self.high) // 2)


if __name__ == "__main__":
    from torchrl_actprm.envs import WorldEnv
    from torchrl_actprm.modules import ExpertPolicy
    from torchrl_actprm.trainers import evaluate

    for factory in (shop, GuessTheNumber):
        env = WorldEnv(factory, num_envs=4, split="test", max_episodes=20)
        print(f"{factory.__name__}: the expert won {evaluate(env, ExpertPolicy(env)).successes}/20")
