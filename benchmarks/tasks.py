"""The suite's tasks, as action-only logs.

Each function in ``TASKS`` takes a number of logs and a seed, and returns that many training
episodes, and test episodes. The test episodes do not depend on the seed.

pip install reasoning-gym textworld-express
python benchmarks/tasks.py babi16 --logs 400 train.jsonl test.jsonl
"""

import argparse
import json
import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

from torchrl_actprm.data import Episode, Message, ToolCall, write_logs
from torchrl_actprm.worlds.moves import tool_schema

Split = tuple[list[Episode], list[Episode]]
TESTS = 200
_SHARED = [folder / "shared/data" for folder in Path(__file__).resolve().parents]
DATA = next(filter(Path.is_dir, _SHARED), Path("../shared/data"))


def supporting_facts(episode: Episode) -> dict[int, list[str]]:
    """The texts that decide each action, by its index, where known. They are for scoring only."""
    facts = json.loads(episode.extra).get("supporting_facts", {})
    return {int(index): texts for index, texts in facts.items()}


def _question(question: str, answer: str, name: str, facts: list[str] | None = None) -> Episode:
    extra = "{}" if facts is None else json.dumps({"supporting_facts": {1: facts}})
    messages = (Message("user", question), Message("assistant", answer))
    return Episode(messages, id=name, task_id=name, extra=extra)


def _unseen(episodes: Iterable[Episode], test: list[Episode], count: int) -> list[Episode]:
    """The first ``count`` episodes that do not repeat a test episode."""
    seen = {episode.messages for episode in test}
    chosen = list(islice((each for each in episodes if each.messages not in seen), count))
    if len(chosen) < count:
        raise ValueError(f"this task has {len(chosen)} training episodes, not {count}")
    return chosen


def _babi_stories(number: int, split: str) -> list[list[Episode]]:
    paths = sorted((DATA / "babi").glob(f"qa{number}_*_{split}.txt"))
    if not paths:
        raise FileNotFoundError(f"bAbI task {number} is not in {DATA / 'babi'}")
    stories: list[list[Episode]] = []
    for line in paths[0].read_text().splitlines():
        position, text = line.split(" ", 1)
        if position == "1":
            facts = {}
            stories.append([])
        if "\t" not in text:
            facts[position] = text
            continue
        question, answer, support = text.split("\t")
        prompt = "\n".join([*facts.values(), question.strip()])
        story = f"babi{number}-{split}-{len(stories)}"
        episode = _question(prompt, answer, story, [facts[each] for each in support.split()])
        stories[-1].append(replace(episode, id=f"{story}-{position}"))
    return stories


def babi(number: int, logs: int, seed: int = 0, *, tests: int = TESTS) -> Split:
    """A task of bAbI (Weston et al., 2015). The questions of one story share a task id."""
    stories = _babi_stories(number, "train")
    random.Random(seed).shuffle(stories)
    test = [episode for story in _babi_stories(number, "test") for episode in story][:tests]
    return _unseen((episode for story in stories for episode in story), test, logs), test


def _reasoning_gym(name: str, logs: int, seed: int, tests: int, **sizes: int) -> Split:
    import reasoning_gym

    def episodes(first: int, count: int) -> Iterable[Episode]:
        # Reasoning Gym seeds each item with the seed plus its index, so seeds must lie far apart.
        items = reasoning_gym.create_dataset(name, size=count, seed=first, **sizes)
        for index, item in enumerate(items, first):
            path = item["metadata"].get("goal_path")
            edges = None if path is None else [f"{a} {b}" for a, b in pairwise(path)]
            yield _question(item["question"].strip(), item["answer"], f"{name}-{index}", edges)

    test = list(episodes(0, tests))
    return _unseen(episodes((seed + 1) * 10**7, 2 * logs + tests), test, logs), test


def chain_sum(logs: int, seed: int = 0, *, tests: int = TESTS) -> Split:
    """Reasoning Gym's sums and differences of five digits."""
    sizes = {"min_terms": 5, "max_terms": 5, "min_digits": 1, "max_digits": 1}
    return _reasoning_gym("chain_sum", logs, seed, tests, **sizes)


def path_star(logs: int, seed: int = 0, *, tests: int = TESTS) -> Split:
    """Reasoning Gym's path from the centre of a star, with three arms of four edges each."""
    sizes = {"degree": 3, "node_range": 100, "min_path_length": 4, "max_path_length": 4}
    return _reasoning_gym("path_star", logs, seed, tests, **sizes)


def map_reader(logs: int, seed: int = 0, *, tests: int = TESTS) -> Split:
    """TextWorldExpress's map reader (Jansen and Côté, 2023), by its gold paths. It needs Java.

    Each log starts once the map has been read, and ends when the coin is taken.
    """
    from textworld_express import TextWorldExpressEnv

    env = TextWorldExpressEnv()
    env.load("mapreader", "numLocations=8,maxDistanceApart=3,maxDistractorItemsPerLocation=0")

    def episode(fold: str, number: int) -> Episode:
        seen, info = env.reset(seed=number, gameFold=fold, generateGoldPath=True)
        path = env.getGoldActionSequence()
        seen, messages = "\n".join([info["taskDescription"], env.step("read map")[0], seen]), []
        for action in path[path.index("read map") + 1 : path.index("take coin") + 1]:
            messages += [Message("user", seen.strip()), Message("assistant", action)]
            seen = env.step(action)[0]
        return Episode(tuple(messages), id=f"{fold}-{number}", task_id=f"{fold}-{number}")

    # A game depends on its number alone, whatever its fold, so the numbers must lie far apart.
    test = [episode("test", number) for number in range(tests)]
    train = (episode("train", (seed + 1) * 10**5 + number) for number in range(2 * logs))
    return _unseen(train, test, logs), test


def expert_logs(env: str, logs: int, seed: int = 0, *, tests: int = TESTS) -> Split:
    """The logs of a live env's expert, on its training tasks and on its test tasks."""
    from torchrl_actprm.envs import make_env
    from torchrl_actprm.trainers import collect_logs

    train = make_env(env, num_envs=16, max_episodes=logs, seed=seed)
    test = make_env(env, num_envs=16, max_episodes=tests, split="test")
    return collect_logs(train), collect_logs(test)


# The support bot's policy, tools and sentences are model-written.
_POLICY = (
    "You help a shop's customers. Look up the order first. "
    "Cancel only pending orders. Refund only delivered orders, in full."
)
_ITEMS = ["lamp", "desk", "kettle", "tent", "radio", "chair", "clock", "bike", "rug", "drum"]
_GREETINGS = ["", "", "Hi. ", "Hello! ", "Good morning. ", "Sorry to bother you. "]
_REQUESTS = {
    "track": ["Where is {}?", "Can you track {}?", "What is the status of {}?"],
    "cancel": ["Please cancel {}.", "I want to cancel {}.", "Can you cancel {}?"],
    "refund": ["Please refund {}.", "I want a refund for {}.", "Can I get my money back for {}?"],
}
_ORDER_NUMBERS = ["It is {}.", "{}", "The number is {}. Thanks."]


def _tool(name: str, description: str, **types: str) -> str:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    return tool_schema(name, description, {"type": "object", "properties": properties})


_TOOLS = (
    _tool("get_order", "Look up an order.", order="string"),
    _tool("cancel", "Cancel an order.", order="string"),
    _tool("refund", "Refund an order.", order="string", amount="integer"),
)


def _support_episode(name: str) -> Episode:
    """One customer. The facts of an action are the values that it copies or depends on."""
    rng = random.Random(name)
    order, total = f"{rng.choice('ABCDEFGH')}{rng.randrange(100, 1000)}", rng.randrange(10, 100)
    item, wish = rng.choice(_ITEMS), rng.choice(["track", "cancel", "cancel", "refund", "refund"])
    allowed = {"cancel": "pending", "refund": "delivered"}.get(wish, "shipped")
    status = rng.choice(["pending", "shipped", "delivered", allowed])
    messages, facts = [Message("system", _POLICY)], {}

    def say(text: str, *evidence: str) -> None:
        facts[len(messages)] = evidence
        messages.append(Message("assistant", text))

    def call(tool: str, arguments: dict, result: dict, *evidence: str) -> None:
        facts[len(messages)] = evidence
        made = ToolCall(tool, json.dumps(arguments), id=f"call_{len(messages)}")
        messages.append(Message("assistant", tool_calls=(made,)))
        messages.append(Message("tool", json.dumps(result), tool_call_id=made.id))

    request = rng.choice(_GREETINGS) + rng.choice(_REQUESTS[wish])
    if rng.random() < 0.3:
        messages.append(Message("user", request.format(f"my {item}")))
        say("What is your order number?")
        messages.append(Message("user", rng.choice(_ORDER_NUMBERS).format(order)))
    else:
        messages.append(Message("user", request.format(f"order {order}")))
    call("get_order", {"order": order}, {"item": item, "status": status, "total": total}, order)
    if wish == "track":
        say(f"Your order is {status}.", status)
    elif status != allowed:
        say(f"Sorry, I cannot {wish} a {status} order.", status)
    elif wish == "cancel":
        call("cancel", {"order": order}, {"ok": True}, status, order)
        say("Your order is cancelled.")
    else:
        call("refund", {"order": order, "amount": total}, {"ok": True}, status, order, str(total))
        say(f"I have refunded ${total}.", str(total))
    extra = json.dumps({"supporting_facts": facts})
    return Episode(tuple(messages), tools=_TOOLS, id=name, task_id=name, extra=extra)


def support_bot(logs: int, seed: int = 0, *, tests: int = TESTS) -> Split:
    """A shop's support bot, which has three tools and a policy to follow."""
    test = [_support_episode(f"support-test-{index}") for index in range(tests)]
    train = (_support_episode(f"support-{seed}-{index}") for index in range(2 * logs))
    return _unseen(train, test, logs), test


TASKS: dict[str, Callable[..., Split]] = {
    "lookup": partial(expert_logs, "lookup"),
    "lookup_tools": partial(expert_logs, "lookup,actions=tools"),
    "babyai_local": partial(expert_logs, "babyai:GoToLocal"),
    **{f"babi{number}": partial(babi, number) for number in (2, 15, 16, 19)},
    "chain_sum": chain_sum,
    "path_star": path_star,
    "map_reader": map_reader,
    "support_bot": support_bot,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--logs", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    split = TASKS[arguments.task](arguments.logs, arguments.seed)
    for episodes, path in zip(split, (arguments.train, arguments.test), strict=True):
        print(f"Wrote {write_logs(episodes, path)} episodes to {path}.")


if __name__ == "__main__":
    main()
