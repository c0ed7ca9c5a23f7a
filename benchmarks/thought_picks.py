"""How often each reward picks a true thought from a teacher's proposals, with no training.

    python benchmarks/thought_picks.py lookup lookup
    python benchmarks/thought_picks.py babyai:GoToLocal babyai-goto

Use it to try worked examples, a teacher or a reward of your own, in a world that judges thoughts.
"""

import argparse
import random
from statistics import fmean

from torchrl_actprm.data import Context, Conversation, Thought, read_examples
from torchrl_actprm.data.scores import ScoredStep, action_kind, best_explained
from torchrl_actprm.envs import make_env
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import ActionLikelihood, JointLikelihood, ModelTeacher
from torchrl_actprm.trainers import Recipe, collect_logs

ROWS = 8


def main() -> None:
    preset = Recipe.from_preset("taught").stages[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("examples")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--thought-tokens", type=int, default=28)
    arguments = parser.parse_args()

    env = make_env(arguments.env, num_envs=ROWS, max_episodes=arguments.steps, split="validation")
    logged = [
        (Conversation(log.messages[:index], tools=log.tools), log.messages[index])
        for log in collect_logs(env)
        for index in log.step_indices
    ]
    steps = random.Random(0).sample(logged, arguments.steps)
    context = Context(history=0, thought_tokens=arguments.thought_tokens, action_tokens=8)
    lm = LanguageModel.from_pretrained(arguments.teacher, context=context, frozen=True)
    examples, count = read_examples(arguments.examples), preset.best.num_thoughts
    teacher = ModelTeacher(
        lm, num_thoughts=count, examples=examples, temperature=preset.proposal.temperature
    )
    rewards = {
        "exact": ActionLikelihood(lm, per_token=False),
        "joint": JointLikelihood(lm, examples=examples),
    }

    verdicts, picks = [], {name: [] for name in rewards}
    for start in range(0, len(steps), ROWS):
        states, actions = zip(*steps[start : start + ROWS], strict=True)
        groups = teacher.propose(states, actions, range(start, start + len(states)))
        for state, action, texts in zip(states, actions, groups, strict=True):
            verdicts.append([bool(env.judge_thought(state, text)) for text in texts])
            thoughts = [Thought(text=text) for text in texts]
            for name, reward in rewards.items():
                scores = reward.log_rewards([state] * count, thoughts, [action] * count)
                best = max(range(count), key=scores.__getitem__)
                picks[name].append(
                    (ScoredStep(action_kind(action), scores[best], 0), verdicts[-1][best])
                )

    print(f"True proposals: {fmean(map(fmean, verdicts)):.0%}")
    print(f"Steps with a true proposal: {fmean(map(any, verdicts)):.0%}")
    for name, picked in picks.items():
        scored, true = zip(*picked, strict=True)
        kept = [true[index] for index in best_explained(scored, preset.best.keep)]
        print(
            f"True picks by {name}: {fmean(true):.0%} of all steps, {fmean(kept):.0%} of those kept"
        )


if __name__ == "__main__":
    main()
