"""Other libraries' envs by name, against the libraries themselves."""

import json
import os
import random
import subprocess
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from torchrl.data.llm import History
from torchrl.envs import StepCounter, Transform
from torchrl.envs.llm import ChatEnv, CountdownEnv

from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Message, Reply, ToolCall
from torchrl_actprm.envs import WorldEnv, get_objects, make_env, stack_objects
from torchrl_actprm.modules import ExpertPolicy, UniformPolicy
from torchrl_actprm.trainers import Run, evaluate
from torchrl_actprm.worlds.moves import say

SUMS = "reasoning-gym:chain_sum,max_terms=2,max_digits=1"


@pytest.fixture(scope="module")
def openenv():
    pytest.importorskip("websockets")
    if (python := os.environ.get("OPENENV_PYTHON")) is None:
        pytest.skip("set OPENENV_PYTHON to a Python that has the openenv package")
    script = Path(__file__).with_name("openenv_server.py")
    with subprocess.Popen([python, script], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"openenv:http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def openings(env):
    found = [state.messages[-1].content for state in get_objects(env.reset(), "observation")]
    env.close()
    return found


def play(env, *actions):
    """The conversation after some actions, each of which may be a function of the one so far."""
    step = env.reset()
    for action in actions:
        action = action(get_objects(step, "observation")[0]) if callable(action) else action
        reply = Reply(say(action) if isinstance(action, str) else action)
        after = env.step(step.set("action", stack_objects([reply], [1])))["next"]
        step = after.exclude("reward")
    env.close()
    flags = {k for k in ("terminated", "truncated", "success", "invalid", "fault") if after[k]}
    return get_objects(after, "observation")[0], after["reward"].item(), flags


def call(name, **arguments):
    return Message("assistant", tool_calls=(ToolCall(name, json.dumps(arguments)),))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gymnasium:FrozenLake-v1,instructions=Cross.", "gymnasium"),
        ("textarena:GuessTheNumber-v0", "textarena"),
        (SUMS, "reasoning_gym"),
        ("openenv", "websockets"),
        ("test_standard:chat_env", "torchrl"),
    ],
)
def test_eval_and_rl_take_each_kind(name, module, actprm, model_folder, request):
    pytest.importorskip(module)
    name = f"{request.getfixturevalue('openenv')}/text" if name == "openenv" else name
    model = f"--model {model_folder} --no-think --action-tokens 3 --max-turns 2"
    sizes = "--updates 1 --turns-per-update 4 --num-envs 2 --eval-episodes 2"
    actprm(f"rl {name} {model} {sizes} --out run")
    assert Run("run").metrics()["train/faults"] == [(1, 0)]
    found = json.loads(actprm(f"eval {name} --from run --episodes 2 --max-turns 2 --json"))
    assert (found["episodes"], found["faults"]) == (2, 0)
    assert (found["success_rate"] is not None) == (module in ("reasoning_gym", "torchrl"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gymnasium:Taxi-v4", SUMS])
def test_splits_share_no_task_even_where_seeds_repeat_tasks(name):
    pytest.importorskip("reasoning_gym" if name == SUMS else "gymnasium")

    def tasks(name, split):
        env = make_env(name, split=split, max_episodes=40, max_turns=1)
        return {
            episode.messages[1].content
            for episode in evaluate(
                env, ExpertPolicy(env) if "sum" in name else UniformPolicy()
            ).transcripts
        }

    train, validation, test = (tasks(name, split) for split in ("train", "validation", "test"))
    assert len(train) + len(validation) + len(test) == len(train | validation | test) > 40
    assert tasks(f"{name},hold_out=false", "train") & tasks(f"{name},hold_out=false", "test")


def test_frozen_lake_plays_as_gymnasium_does():
    with pytest.warns(ActPRMWarning, match="test episodes differ from training's only in their"):
        env = make_env("gymnasium:FrozenLake-v1,max_episode_steps=6", split="test", max_episodes=9)
    for episode in evaluate(env, UniformPolicy()).transcripts:
        lake = gymnasium.make("FrozenLake-v1", max_episode_steps=6)
        lake.reset(seed=episode.task_id)
        system, first, *turns = (message.content for message in episode.messages)
        assert "0: Move left" in system
        assert first == "[red S]FFF\nFHFH\nFFFH\nHFFG\nObservation: 0"
        for action, seen in zip(turns[::2], turns[1::2], strict=True):
            place, reward, terminated, truncated, _ = lake.step(int(action))
            assert seen.endswith(f"Observation: {place}")
        assert (episode.reward, terminated or truncated) == (reward, True)


@pytest.mark.parametrize(
    ("actions", "reward", "flags"),
    [("221112", 1, {"terminated"}), ("0000000", 0, {"truncated"}), ("9", 0, {"invalid"})],
)
def test_gymnasiums_ends_are_kept_apart(actions, reward, flags):
    env = make_env("gymnasium:FrozenLake-v1,is_slippery=false,max_episode_steps=7")
    assert play(env, *actions)[1:] == (reward, flags)


@pytest.mark.parametrize(
    ("name", "module", "cause"),
    [
        ("gymnasium:FrozenLak-v1", "gymnasium", "Did you mean: `FrozenLake`"),
        ("gymnasium:FrozenLake-v1,size=3", "gymnasium", "unexpected keyword argument 'size'"),
        ("gymnasium:CartPole-v1", "gymnasium", "not discrete or text"),
        ("textarena:TicTacToe-v0", "textarena", "for one player"),
        ("reasoning-gym:sums", "reasoning_gym", "not registered"),
        ("openenv:localhost", "websockets", "URL must be like"),
    ],
)
def test_a_wrong_name_or_option_gets_its_cause(name, module, cause):
    pytest.importorskip(module)
    with pytest.raises(ActPRMError, match=cause):
        make_env(name)


def test_textarena_plays_as_it_does_alone_and_leaves_the_global_generator_be():
    textarena = pytest.importorskip("textarena")
    game = textarena.make("GuessTheNumber-v0")
    game.reset(num_players=1, seed=0)
    secret, before = game.state.game_state["game_number"], random.getstate()

    def guess(*actions, **options):
        return play(make_env("textarena:GuessTheNumber-v0", **options), *map(str, actions))

    state, reward, flags = guess(secret - 1, f"It is [{secret}]")
    assert (state.messages[2].content, reward, flags) == (
        "The target number is higher.",
        1,
        {"terminated"},
    )
    assert guess("what?")[2] == {"invalid"}
    assert guess("what?", "eh?")[2] == {"invalid", "terminated"}
    assert guess(secret - 1, max_turns=1)[2] == {"truncated"}
    assert random.getstate() == before


def test_reasoning_gym_scores_answers():
    pytest.importorskip("reasoning_gym")

    def total(state):
        first, sign, second, _ = state.messages[-1].content.split()[-4:]
        return f"<answer>{int(first) + int(sign + second)}</answer>"

    assert play(make_env(SUMS), total)[1:] == (1, {"terminated", "success"})
    assert play(make_env(SUMS), "99")[1:] == (0, {"terminated"})
    assert play(make_env("reasoning-gym:spiral_matrix"), "exit()")[2] == {"terminated", "invalid"}
    env = make_env(SUMS, max_episodes=3)
    assert evaluate(env, ExpertPolicy(env)).success_rate == 1


def number(state):
    return next(m.content for m in state.messages if m.role == "user").split()[-1]


@pytest.mark.slow
def test_openenv_with_text_actions(openenv):
    text = partial(make_env, f"{openenv}/text")
    state, reward, flags = play(text(), "no", number)
    assert (state.messages[2].content, reward, flags) == ("Heard no", 1, {"terminated", "success"})
    assert play(text(), *"abc")[1:] == (0, {"truncated"})
    with pytest.warns(ActPRMWarning, match="EXECUTION_ERROR.*crashed"):
        assert play(text(), "crash")[2] == {"truncated", "fault"}
    with pytest.raises(ActPRMError, match="allows only 1 sessions"):
        make_env(f"{openenv}/single", num_envs=2).reset()


@pytest.mark.slow
def test_openenv_with_fields_or_tools(openenv):
    point, tools = (partial(make_env, f"{openenv}/{path}") for path in ("point", "tools"))
    assert play(point(), lambda state: call("act", x=int(number(state)), y=0))[1] == 1
    state, _, flags = play(point(), call("act", x=1))
    assert (state.messages[-1].content, flags) == (
        "Invalid action: y: Field required.",
        {"invalid"},
    )
    state, _, flags = play(tools(), call("add", a=20, b=3))
    assert ('"name": "add"' in state.tools[0], flags) == (True, set())
    assert state.messages[-1].content == "23"
    assert play(tools(), call("fly"))[2] == play(tools(), "Hi.")[2] == {"invalid"}


class Grader(Transform):
    """Pays for the task's answer, and asks again after any other reply."""

    def _step(self, before, after):
        history = after["history"].prompt
        won = history[0, -1].content == after["answer"][0]
        if not won:
            again = History(role="user", content="Again.").unsqueeze(0).unsqueeze(0)
            after["history"].prompt = history.extend(again, dim=-1, inplace=False)
        flag = torch.tensor([[won]])
        return after.update(
            {"reward": flag.float(), "success": flag, "terminated": flag, "done": flag}
        )


def chat_env():
    tasks = [{"query": f"Say {n}", "answer": str(n)} for n in range(60)]
    loader = torch.utils.data.DataLoader(tasks, batch_size=4, shuffle=True)
    env = ChatEnv.from_dataloader(loader, batch_size=(1,), system_prompt="Obey.")
    return env.append_transform(Grader()).append_transform(StepCounter(3))


def test_a_chat_env_with_its_transforms_is_a_world():
    state, reward, flags = play(WorldEnv(chat_env), "no", number)
    assert [m.content for m in state.messages[::3]] == ["Obey.", "Again."]
    assert (reward, flags) == (1, {"terminated", "success"})
    assert play(WorldEnv(chat_env), *"abc")[1:] == (0, {"truncated"})
    splits = [set(WorldEnv(chat_env, split=s).tasks) for s in ("train", "validation", "test")]
    assert sum(map(len, splits)) == len(set.union(*splits)) == 60
    first, second, third, fourth = openings(WorldEnv(chat_env, num_envs=2, rollouts=2))
    assert first == second != third == fourth
    with pytest.raises(ActPRMError, match="from_dataloader"):
        WorldEnv(ChatEnv)


@pytest.mark.slow
def test_torchrls_own_countdown_grades_our_agent():
    def first_number(state):
        return f"<answer>{state.messages[-1].content.split('[')[1].split(']')[0]}</answer>"

    env = WorldEnv(lambda: CountdownEnv(num_count=1, seed=0))
    assert play(env, first_number)[1:] == (1, {"terminated", "success"})
