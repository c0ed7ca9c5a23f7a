"""How often the inferred quotes are the true evidence, and how long inferring them takes.

python benchmarks/evidence.py [TASK ...] [--logs N] [--seed N]

Chains are scored on the training logs, which are the ones that get labelled. A chain is exactly
right if it holds every supporting fact, and each of its quotes holds one. The task ``tau_bench``
has no supporting facts, so there a chain must hold those values of a call that occur earlier.
"""

import argparse
import random
import re
import time
from collections.abc import Iterator, Sequence

from tasks import DATA, TASKS, supporting_facts

from torchrl_actprm.data import Conversation, Episode, Message, read_logs
from torchrl_actprm.data.conversation import as_text
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.evidence import EvidenceModel, Quote, as_thought
from torchrl_actprm.worlds.babyai import text as babyai
from torchrl_actprm.worlds.lookup import LookupWorld

LOGS = {"support_bot": 60, "lookup_tools": 100, "babyai_local": 100}
JUDGES = {
    "lookup": LookupWorld.judge_thought,
    "lookup_tools": LookupWorld.judge_thought,
    "babyai_local": babyai.judge_thought,
}


def steps(episodes: Sequence[Episode]) -> Iterator[tuple[Conversation, Message, list[str] | None]]:
    for episode in episodes:
        for index in episode.step_indices:
            state = Conversation(episode.messages[:index], tools=episode.tools)
            yield state, episode.messages[index], supporting_facts(episode).get(index)


def holds(text: str, value: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(value)}(?!\w)", text) is not None


def is_exact(quotes: Sequence[Quote], facts: list[str]) -> bool:
    complete = all(any(holds(quote.text, fact) for quote in quotes) for fact in facts)
    return complete and all(any(holds(quote.text, fact) for fact in facts) for quote in quotes)


def table_row(name: str, episodes: Sequence[Episode], seed: int) -> str:
    started = time.process_time()
    model = EvidenceModel.fit(episodes, seed=seed)
    fitted = time.process_time()
    verdicts, lengths = [], []
    for state, action, facts in steps(episodes):
        quotes = model.chain(state, action).quotes
        lengths.append(len(quotes))
        if name in JUDGES:
            verdicts.append(JUDGES[name](state, as_thought(quotes)))
        elif facts is not None:
            verdicts.append(is_exact(quotes, facts))
    judged = [verdict for verdict in verdicts if verdict is not None]
    exact = f"{sum(judged) / len(judged):.0%} of {len(judged)}" if judged else "no facts"
    return (
        f"| {name} | {len(episodes)} | {exact} | {sum(lengths) / len(lengths):.1f} "
        f"| {model.gain.nats:.2f} ± {model.gain.standard_error:.2f} | {fitted - started:.0f} "
        f"| {1000 * (time.process_time() - fitted) / len(lengths):.0f} |"
    )


def argument_values(value: object) -> list[str]:
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return [leaf for child in children for leaf in argument_values(child)]
    return [str(value)] if str(value) else []


def real_logs(episodes: Sequence[Episode], seed: int) -> None:
    started = time.process_time()
    model = EvidenceModel.fit(episodes, seed=seed)
    print(f"\ntau-bench airline: fitted in {time.process_time() - started:.0f} s; {model.gain}")
    shares, sizes, shown = [], [], []
    for state, action, _ in steps(episodes):
        context = "\n".join(m.content or "" for m in state.messages if not m.tool_calls)
        values = set(argument_values([arguments_of(call) for call in action.tool_calls]))
        if earlier := [value for value in values if holds(context, value)]:
            thought = as_thought(model.chain(state, action).quotes)
            shares.append(sum(holds(thought, value) for value in earlier) / len(earlier))
            sizes.append(len(thought) / len(context))
            shown.append(f"  Thought: {thought}\n  Action:  {as_text(action)}")
    calls = len(shares)
    print(
        f"Of {calls} calls with values that occur earlier, the thought holds all of them in "
        f"{shares.count(1) / calls:.0%}, and some in {1 - shares.count(0) / calls:.0%}. It has "
        f"{sum(sizes) / calls:.1%} of the context's characters on average, and {max(sizes):.1%} "
        "at most. Five at random:"
    )
    print(*random.Random(seed).sample(shown, 5), sep="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS, "tau_bench"])
    parser.add_argument("--logs", type=int)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - {*TASKS, "tau_bench"}:
        parser.error(f"there is no task {min(unknown)}; use tau_bench, {', '.join(TASKS)}")
    print("| Task | Logs | Exactly right | Quotes | Gain, nats | Fit, CPU s | Label, ms a step |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for name in arguments.tasks:
        if name != "tau_bench":
            logs = LOGS.get(name, 400) if arguments.logs is None else arguments.logs
            episodes, _ = TASKS[name](logs, arguments.seed, tests=1)
            print(table_row(name, episodes, arguments.seed), flush=True)
    if "tau_bench" in arguments.tasks:
        real_logs(read_logs(DATA / "logs/tau_bench_airline.json"), arguments.seed)


if __name__ == "__main__":
    main()
