"""A collector's and an env's ``state_dict`` hold the position among the episodes."""

import copy
import io
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import RewardScaling

import small_runs
import tiny
import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.collectors import make_collector
from torchrl_actprm.modules import UniformPolicy


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def turns(batch):
    keys = ("episode", "turn", ("next", "episode_return"))
    return list(zip(*(batch[key].flatten().tolist() for key in keys), strict=True))


def collector(world=small_runs.Corridor, *, shaped=False, seed=0, **options):
    env = toy.env(world, seed=seed)
    env = env.append_transform(RewardScaling(loc=1.0, scale=2.0)) if shaped else env
    return make_collector(env, UniformPolicy(), frames_per_batch=4, **options)


def stop_and_go_on(**options):
    """Two batches before a state is taken, two more, and two of a collector that loads it."""
    first = collector(**options)
    try:
        batches = iter(first)
        before = turns(next(batches)) + turns(next(batches))
        state = through_a_file(first.state_dict())
        after = turns(next(batches)) + turns(next(batches))
    finally:
        first.shutdown(timeout=1)
    (second := collector(**options)).load_state_dict(state)
    return before, after, [turn for batch in toy.take(second, 2) for turn in turns(batch)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"shaped": True}, {"workers": 2}, {"workers": 1, "asynchronous": True}],
    ids=str,
)
def test_a_collector_goes_on_where_it_stood(options):
    before, after, again = stop_and_go_on(**options)
    assert again == after != before


def test_episodes_that_cannot_be_replayed_are_dropped_and_not_repeated():
    before, _, again = stop_and_go_on(world=toy.Corridor)
    assert min(episode for episode, *_ in again) == max(episode for episode, *_ in before) + 1


def test_the_state_of_another_env_is_refused():
    next(iter(first := collector()))
    with pytest.raises(ActPRMError, match="same seed, num_envs and workers"):
        collector(seed=1).load_state_dict(first.state_dict())


def test_a_collector_that_was_reseeded_takes_only_states_of_that_seed():
    def seeded():
        (made := collector()).set_seed(1)
        made.reset()
        return made

    next(batches := iter(first := seeded()))
    (second := seeded()).load_state_dict(first.state_dict())
    assert turns(next(iter(second))) == turns(next(batches))
    with pytest.raises(ActPRMError, match="same seed"):
        seeded().load_state_dict(collector().state_dict())


def test_a_state_that_is_loaded_and_saved_at_once_is_the_same():
    (env := toy.env(small_runs.Corridor, seed=7)).rollout(1, UniformPolicy())
    (new := toy.env(small_runs.Corridor)).load_state_dict(env.state_dict())
    assert new.state_dict() == env.state_dict()


def test_an_env_that_has_played_is_copied_without_its_worlds():
    first = (env := toy.env()).rollout(1, UniformPolicy())
    assert turns(copy.deepcopy(env).rollout(1, UniformPolicy())) == turns(first)


@pytest.mark.parametrize("max_episodes", [None, 3])
def test_an_env_keeps_its_position_for_a_stock_collector(max_episodes):
    def stock(env):
        return Collector(env, UniformPolicy(), frames_per_batch=4, use_buffers=False)

    batches = iter(first := stock(env := toy.env(small_runs.Corridor, max_episodes=max_episodes)))
    next(batches)
    state = through_a_file(env.state_dict())
    (new := toy.env(small_runs.Corridor, max_episodes=max_episodes)).load_state_dict(state)
    second = stock(new)
    assert turns(next(iter(second))) == turns(next(batches))
    with pytest.warns(ActPRMWarning, match="episodes will repeat"):
        second.load_state_dict(first.state_dict())


# Each private name that we use, and the file of TorchRL or TensorDict that has it.
PRIVATE = {
    "_use_buffers": "torchrl/envs/batched_envs.py",
    "_metadata": "tensordict/tensorclass.py",
    "_share_non_tensor": "tensordict/tensorclass.py",
    "_frames": "torchrl/collectors/_multi_base.py",
    "_iter": "torchrl/collectors/_multi_base.py",
    "_dist_sample": "torchrl/objectives/value/advantages.py",
    "_init_on_receiver_impl": "torchrl/weight_update/weight_sync_schemes.py",
    "_async_iterator": "torchrl/collectors/distributed/ray.py",
    "_weight_sync_initialized": "torchrl/collectors/distributed/ray.py",
    "_runtime_lease": "torchrl/collectors/distributed/ray.py",
}


@pytest.mark.parametrize("name", PRIVATE)
def test_a_private_name_is_still_there_and_is_used_in_one_module(name):
    word, library = re.compile(rf"\b{name}\b"), PRIVATE[name].partition("/")[0]
    assert word.search((Path(find_spec(library).origin).parents[1] / PRIVATE[name]).read_text())
    ours = (tiny.ROOT / "torchrl_actprm").rglob("*.py")
    assert [path.name for path in ours if word.search(path.read_text())] == ["_torchrl.py"]
