"""One Act-PRM iteration on the prefix tree and on the plain path: the same numbers, and their cost.

Usage: python benchmarks/prefix_sharing.py [--model NAME] [--turns N] [--thoughts G]
"""

import argparse
import time

import torch
from tensordict.nn import TensorDictSequential

from torchrl_actprm.data import Context, Episode, Message
from torchrl_actprm.envs import LogReplayEnv, get_objects
from torchrl_actprm.lm import LanguageModel
from torchrl_actprm.modules import ActionScorer, ThoughtSampler
from torchrl_actprm.objectives import ActPRMLoss, BanditWeights


def episode(turns: int) -> Episode:
    rules = " ".join(f"Shelf {n} holds parts whose code ends in {n * 7 % 10}." for n in range(24))
    messages = [Message("system", f"You run a stockroom. {rules}")]
    for turn in range(turns):
        messages += [
            Message("user", f"A crate of part {1000 + 37 * turn} has come in. Where does it go?"),
            Message("assistant", f"Put it on shelf {turn}, and write its code in the book."),
        ]
    return Episode(tuple(messages))


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def iteration(options: argparse.Namespace, *, share: bool) -> dict:
    torch.manual_seed(0)
    lm = LanguageModel.from_pretrained(
        options.model, context=Context(thought_tokens=24), precision="fp32", share_prefixes=share
    )
    sampler = ThoughtSampler(lm, num_thoughts=options.thoughts, proposal="state")
    env = LogReplayEnv([episode(options.turns)])
    start = now()
    batch = env.rollout(options.turns, TensorDictSequential(sampler, ActionScorer(lm)))
    collected = now()
    ActPRMLoss(lm).backward(BanditWeights()(batch))
    trained = now()
    print(
        f"{'tree ' if share else 'plain'}  sample and score {collected - start:6.1f} s"
        f"  train {trained - collected:6.1f} s"
        f"  tokens computed {sum(count.computed for count in lm.tokens.values()):,}"
    )
    return {
        "thoughts": [t.sampled for c in get_objects(batch, "candidates") for t in c.thoughts],
        "log rewards": batch["candidate_log_reward"],
        "gradients": torch.cat([p.grad.flatten() for p in lm.trainable_parameters()]),
        "seconds": trained - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--thoughts", type=int, default=8)
    options = parser.parse_args()
    tree, plain = iteration(options, share=True), iteration(options, share=False)
    if tree["thoughts"] != plain["thoughts"]:
        raise SystemExit("the two paths sampled different thoughts")
    for name in ("log rewards", "gradients"):
        error = float((tree[name] - plain[name]).norm() / plain[name].norm())
        print(f"relative difference of the {name}: {error:.1e}")
        if not error < 1e-3:
            raise SystemExit(f"the two paths disagree on the {name}")
    print(f"the tree is {plain['seconds'] / tree['seconds']:.1f} times as fast")


if __name__ == "__main__":
    main()
