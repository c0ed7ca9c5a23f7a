"""What it costs to play a program through the endpoint, beside the model's own time.

    python benchmarks/programs.py [--model FOLDER]

The policy and the env take turns, so both meet the same load. The env's time includes the endpoint,
the program and its client. Times are CPU times, summed over all threads and processes.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch

from torchrl_actprm.data import Context
from torchrl_actprm.envs import ProgramEnv
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import Agent

EXAMPLE = Path(__file__).parents[1] / "examples/08_your_own_program.py"
WARM_UP = 2


def turn_times(agent: Agent, rows: int, steps: int) -> tuple[float, float]:
    """The seconds that a turn takes in the policy and in the env, with the function form."""
    times = []
    with closing(ProgramEnv(f"{EXAMPLE.stem}:help_desk", num_envs=rows)) as env:
        state = env.reset()
        for _ in range(WARM_UP + steps):
            start = time.process_time()
            state = agent(state)
            acted = time.process_time()
            _, state = env.step_and_maybe_reset(state)
            times.append((acted - start, time.process_time() - acted))
    policy, world = (sum(column) / (rows * steps) for column in zip(*times[WARM_UP:], strict=True))
    return policy, world


def start_time(program: Path, episodes: int) -> float:
    """The seconds that the processes of one episode take, up to its first request and its end."""
    before = os.times()
    for _ in range(episodes):
        with closing(ProgramEnv(program)) as env:
            env.reset()
    after = os.times()
    return (sum(after[2:4]) - sum(before[2:4])) / episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6, help="Timed turns of each episode slot.")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sys.path.append(str(EXAMPLE.parent))
    lm = LanguageModel.from_pretrained(options.model, context=Context(action_tokens=4))
    for rows in (1, 32):
        policy, world = turn_times(Agent(lm, think=False), rows, options.steps)
        times = f"policy {policy * 1e3:.0f} ms a turn, env {world * 1e3:.1f} ms"
        print(f"{rows} at once: {times} ({world / policy:.1%})")
    print(f"Starting the example as a process: {start_time(EXAMPLE, 5):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "ask.sh")).write_text(
            '#!/bin/sh\nexec curl -s "$OPENAI_BASE_URL/responses" -d \'{"input": "Hi."}\' '
            '-H "Authorization: Bearer $OPENAI_API_KEY"\n'
        )
        script.chmod(0o700)
        print(f"Starting a script that runs curl: {start_time(script, 5):.2f} s")


if __name__ == "__main__":
    main()
