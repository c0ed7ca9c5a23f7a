"""Compare Act-PRM with cloning the actions alone, and write a report.

The default of 4 updates only shows the steps. The study in docs/results.md takes hours.

Usage: python examples/05_did_thinking_help.py [MODEL] [UPDATES]
"""

import sys
from functools import partial

from torchrl_actprm.comparison import CompareSettings, compare
from torchrl_actprm.data import Context
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.report import write_report
from torchrl_actprm.trainers import ActPRMSettings, collect_logs

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
updates = int(sys.argv[2]) if len(sys.argv) > 2 else 4
env, out = "babyai:GoToLocal", f"runs/example-{updates}"

settings = ActPRMSettings.from_preset(
    "babyai", updates=updates, env=env, env_episodes=updates, env_max_turns=4, eval_steps=4
)
context = Context(history=0, thought_tokens=28, action_tokens=8)
results = compare(
    model,
    collect_logs(make_env(env, max_episodes=10)),
    out,
    settings=settings,
    plan=CompareSettings(arms=("action-only", "actprm"), seeds=1, test_episodes=2 * updates),
    load=partial(LanguageModel.from_pretrained, context=context),
    resume=True,
    progress=True,
)

gap = results["arms"]["actprm"]["success"]["difference"]
print("Thoughts add {:+.0%} (95% interval {:+.0%} to {:+.0%})".format(gap["value"], *gap["ci95"]))
print(write_report(out))
