"""Episodes a second with parallel rollouts, against one at a time. The expert plays.

python benchmarks/parallel_rollouts.py waiting
python benchmarks/parallel_rollouts.py alfworld --data FOLDER
python benchmarks/parallel_rollouts.py memory --data FOLDER
"""

import argparse
import itertools
import random
import resource
import time
from functools import partial

from torchrl_actprm.data import Conversation, Message
from torchrl_actprm.worlds import Outcome, World
from torchrl_actprm.worlds.alfworld import ALFWorld


class Waiting(World):
    """Ten steps, each of which waits between 50 and 400 ms."""

    def reset(self, task):
        self.draw, self.turn = random.Random(task), 0
        return Conversation((Message("user", "Wait."),))

    def step(self, action):
        time.sleep(self.draw.uniform(0.05, 0.4))
        self.turn += 1
        return Outcome(observation="Waited.", terminated=self.turn == 10, success=True)

    def expert(self):
        return Message("assistant", "wait")


def compare(make_world, rollouts, episodes, split):
    """Both play the same episodes, and the time includes starting their worlds."""
    from torchrl_actprm.envs import WorldEnv
    from torchrl_actprm.trainers import collect_logs

    rates, logs = [], []
    for count in (1, rollouts):
        start = time.perf_counter()
        env = WorldEnv(make_world, num_envs=count, max_episodes=episodes, split=split)
        logs.append(collect_logs(env))
        rates.append(len(logs[-1]) / (time.perf_counter() - start))
        print(f"{count:2} at a time: {len(logs[-1])} episodes, {rates[-1]:.3f} a second")
    if logs[0] != logs[1]:
        raise SystemExit("The episodes differ.")
    print(f"{rates[1] / rates[0]:.2f} times as many, and the same episodes")


def memory(world):
    tasks = itertools.cycle(world.tasks("all"))
    for resets in range(1, 101):
        world.reset(next(tasks))
        if resets % 25 == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"after {resets:3} resets: {peak:.0f} MB at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=["waiting", "alfworld", "memory"])
    parser.add_argument("--data", help="ALFWorld's data folder")
    arguments = parser.parse_args()
    alfworld = partial(ALFWorld, arguments.data)
    if arguments.workload == "waiting":
        compare(Waiting, 16, 48, "train")
    elif arguments.workload == "alfworld":
        compare(alfworld, 2, min(24, len(alfworld().tasks("all"))), "all")
    else:
        memory(alfworld())
