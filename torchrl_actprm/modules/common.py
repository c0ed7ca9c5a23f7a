"""What the policies share: finding the rows in play, seeding them, and drawing thoughts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase

from torchrl_actprm._seeds import derive_seed
from torchrl_actprm._tensordicts import get_objects, stack_objects
from torchrl_actprm.data.conversation import Conversation
from torchrl_actprm.data.reply import NO_REPLY, Reply, Thought, Tokens, View
from torchrl_actprm.envs.flags import faults, is_in_play
from torchrl_actprm.lm.model import LanguageModel
from torchrl_actprm.lm.weights import checksums

SEED_KEYS = ["episode_id", "turn", "rollout"]


def states_in_play(
    tensordict: TensorDictBase, key: NestedKey = "observation"
) -> dict[int, Conversation]:
    """The observations of the rows that aren't idle, by flat index."""
    return {row: s for row, s in enumerate(get_objects(tensordict, key)) if is_in_play(s)}


def states_to_learn(batch: TensorDictBase) -> dict[int, Conversation]:
    """The observations of the rows that aren't idle and whose world did not fail."""
    failed = faults(batch).reshape(-1).tolist()
    return {row: state for row, state in states_in_play(batch).items() if not failed[row]}


def step_seeds(tensordict: TensorDictBase, seed: int) -> list[int]:
    """One seed per row, from its episode and turn, and not from its place in the batch."""
    if not any(key in tensordict for key in SEED_KEYS):
        return [derive_seed(seed, n) for n in torch.randint(2**62, (tensordict.numel(),)).tolist()]
    columns = (tensordict[key].reshape(-1).tolist() for key in SEED_KEYS)
    return [derive_seed(seed, *step) for step in zip(*columns, strict=True)]


def set_objects(tensordict: TensorDictBase, key: str, values: Mapping[int, Any], idle: Any) -> None:
    objects = [values.get(row, idle) for row in range(tensordict.numel())]
    tensordict.set(key, stack_objects(objects, tensordict.batch_size))


def set_numbers(
    tensordict: TensorDictBase,
    key: NestedKey,
    values: Mapping[int, Sequence[float]],
    *,
    width: int = 1,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write a ``[..., width]`` entry that is 0 in idle rows."""
    rows = [values.get(row, [0] * width) for row in range(tensordict.numel())]
    tensordict.set(key, torch.tensor(rows, dtype=dtype).reshape(*tensordict.batch_size, width))


def set_replies(tensordict: TensorDictBase, replies: Mapping[int, Reply]) -> None:
    set_objects(tensordict, "action", replies, NO_REPLY)
    set_numbers(tensordict, "action_log_prob", {row: [r.log_prob] for row, r in replies.items()})


def stamp_version(tensordict: TensorDictBase, lm: LanguageModel) -> None:
    tensordict.set("weight_version", torch.full((*tensordict.batch_size, 1), lm.version))


def weights_checksum(lm: LanguageModel) -> int:
    """Identifies the present weights. Unlike ``lm.version``, it holds across models and runs."""
    return derive_seed(lm.model.name_or_path, *checksums(lm.trainable_parameters()))


def drawn_by(lm: LanguageModel) -> int | None:
    """The checksum to store with a sample. A sampler is a policy of its own, and so has none."""
    return weights_checksum(lm) if lm.sampler is None else None


def think(
    lm: LanguageModel,
    prompts: Sequence[Tokens],
    seeds: Sequence[int],
    *,
    states: Sequence[Conversation] = (),
    temperature: float,
    proposal: View = "state",
    frozen: bool = False,
    max_tokens: Sequence[int] | None = None,
) -> list[Thought]:
    """One thought a prompt.

    Given the prompts' ``states``, a model that quotes can only quote them. ``max_tokens`` gives
    each thought its own limit, in place of the context's.
    """
    chat = lm.chat
    constraints = list(map(chat.quote_constraint, states)) if chat.quoting else []
    samples = lm.generate(
        [prompt + chat.opening for prompt in prompts],
        seeds=seeds,
        max_tokens=chat.context.thought_tokens if max_tokens is None else max_tokens,
        stop=chat.thought_stop(),
        sampling=chat.thought_sampling(temperature),
        constraints=constraints,
        frozen=frozen,
        cache=proposal,
    )
    thoughts = [
        chat.read_thought(sample, temperature=temperature, proposal=proposal, frozen=frozen)
        for sample in samples
    ]
    checksum = None if frozen else drawn_by(lm)
    return [replace(thought, quoted=bool(constraints), drawn_by=checksum) for thought in thoughts]
