"""Users' gymnasium envs and functions, and envs by name."""

import asyncio
import json
import runpy
import warnings
from pathlib import Path
from typing import Literal

import gymnasium
import pytest

import toy
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Message, Reply, ToolCall, read_logs, successful
from torchrl_actprm.envs import WorldEnv, get_objects, make_env, stack_objects
from torchrl_actprm.modules import ExpertPolicy, UniformPolicy
from torchrl_actprm.trainers import Run, evaluate
from torchrl_actprm.worlds import Outcome, ToolTask, ToolWorld
from torchrl_actprm.worlds.gym import as_world
from torchrl_actprm.worlds.moves import say


def scale(json: list[int], by: int = 2, unit: Literal["m", "km"] = "m"):
    """Scale some lengths."""
    return {"lengths": [length // by for length in json], "unit": unit}


def measuring(tools=(scale,)):
    return ToolWorld(lambda seed: ToolTask("Go.", tools=tools, check=lambda reply: len(reply) / 4))


def test_a_function_is_described_by_its_signature():
    (tool,) = measuring().reset(0).tools
    assert json.loads(tool)["function"] == {
        "name": "scale",
        "description": "Scale some lengths.",
        "parameters": {
            "type": "object",
            "additionalProperties": False,
            "required": ["json"],
            "properties": {
                "json": {"type": "array", "items": {"type": "integer"}},
                "by": {"type": "integer", "default": 2},
                "unit": {"type": "string", "enum": ["m", "km"], "default": "m"},
            },
        },
    }


def test_each_call_gets_its_own_result_or_error():
    cases = [
        ("scale", '{"json": [4, 6]}', '{"lengths": [2, 3], "unit": "m"}'),
        ("scale", '{"json": [4], "by": 0}', "Error: ZeroDivisionError"),
        ("scale", '{"json": ["x"]}', "Error: wrong arguments. json: 0: Input should be"),
        ("scale", '{"json": [], "to": 1}', "Error: wrong arguments. to: Extra"),
        ("scale", "{", "Error: wrong arguments. Invalid JSON"),
        ("fly", "{}", "Error: there is no tool fly. Use scale."),
    ]
    action = Message("assistant", tool_calls=tuple(ToolCall(*case[:2]) for case in cases))
    env = WorldEnv(measuring)
    step = env.step(env.reset().set("action", stack_objects([Reply(action)], [1])))["next"]
    asked, *results = get_objects(step, "observation")[0].messages[2:]
    for call, result, (_, _, expected) in zip(asked.tool_calls, results, cases, strict=True):
        assert result.tool_call_id == call.id
        assert result.content.startswith(expected)
    assert (step["invalid"].item(), step["done"].item()) == (True, False)


@pytest.mark.parametrize(
    ("reply", "reward", "won"), [("", 0, False), ("ab", 0.5, False), ("abcd", 1, True)]
)
def test_a_plain_reply_ends_the_task_and_is_checked(reply, reward, won):
    (world := measuring()).reset(0)
    outcome = world.step(say(reply))
    assert (outcome.reward, outcome.success, outcome.terminated) == (reward, won, True)


class Told(gymnasium.Env):
    """Its step returns what its action says."""

    def reset(self, *, seed=None, options=None):
        return f"task {seed}", {}

    def step(self, action):
        return "", *json.loads(action)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ([1, True, False, {}], {"reward": 1, "terminated": True}),
        ([1, False, True, {}], {"reward": 1, "truncated": True}),
        ([1, True, False, {"success": False}], {"reward": 1, "terminated": True, "success": False}),
        ([0, True, False, {"is_success": 1}], {"terminated": True, "success": True}),
        ([0, False, False, {"admissible": ["a"]}], {"admissible": (say("a"),)}),
    ],
)
def test_a_gymnasium_step_as_an_outcome(result, expected):
    world = as_world(Told())
    assert world.reset(5).messages == (Message("user", "task 5"),)
    assert world.step(say(json.dumps(result))) == Outcome(observation="", **expected)


class Partial(gymnasium.Env):
    """Pays 0.11 for ``a`` and 0.5 for ``b``, and may say that only ``b`` wins."""

    def __init__(self, stated=False):
        self.stated = stated

    def reset(self, *, seed=None, options=None):
        return "Pick.", {"admissible": ["a", "b"]}

    def step(self, action):
        info = {"success": action == "b"} if self.stated else {}
        return "", 0.5 if action == "b" else 0.11, True, False, info


@pytest.mark.parametrize("stated", [False, True])
def test_success_is_never_guessed_and_logs_have_the_real_return(stated, actprm):
    line = f"eval test_own_worlds:Partial,stated={stated} --random --episodes 20"
    found = json.loads(actprm(f"{line} --transcripts t.jsonl --json"))
    with warnings.catch_warnings(action="error" if stated else "ignore"):
        logs = read_logs("t.jsonl")
    wins = [log.messages[1].content == "b" for log in logs]
    assert 0 < sum(wins) < 20
    assert [log.reward for log in logs] == [0.5 if won else 0.11 for won in wins]
    assert found["mean_return"] == pytest.approx(0.11 + 0.39 * sum(wins) / 20)
    assert found["return_ci95"][0] < found["mean_return"] < found["return_ci95"][1]
    assert found["success_rate"] == (sum(wins) / 20 if stated else None)
    assert len(successful(logs)) == (sum(wins) if stated else 0)
    assert ("won" if stated else "mean return") in actprm(line)
    assert evaluate(toy.env(toy.Endless, max_episodes=3), UniformPolicy()).return_ci95 is None


def test_without_success_the_return_picks_the_best_model(actprm, model_folder):
    sizes = "--turns-per-update 4 --num-envs 4 --eval-episodes 4 --updates 1 --no-think"
    actprm(f"rl test_own_worlds:Partial --model {model_folder} {sizes} --out run")
    assert Run("run").record["best"]["picked_by"] == "mean_return"
    assert [name for name in Run("run").metrics() if "success" in name] == []


def test_async_tools_and_checks_run_on_one_event_loop():
    loops = []

    async def double(number: int):
        await asyncio.sleep(0)
        loops.append(asyncio.get_running_loop())
        return 2 * number

    async def check(reply):
        return await double(1) == int(reply)

    (world := ToolWorld(lambda seed: ToolTask("Go.", tools=[double], check=check))).reset(0)
    called = world.step(Message("assistant", tool_calls=(ToolCall("double", '{"number": 4}'),)))
    assert (called.observation, world.step(say("2")).success) == (("8",), True)
    assert loops[0] is loops[1]


def test_a_tools_outage_is_a_fault():
    def fetch():
        raise ConnectionRefusedError

    env, action = (
        WorldEnv(lambda: measuring([fetch])),
        Message("assistant", tool_calls=(ToolCall("fetch"),)),
    )
    with pytest.warns(ActPRMWarning, match="ConnectionRefusedError"):
        step = env.step(env.reset().set("action", stack_objects([Reply(action)], [1])))
    assert step["next", "fault"].item()


def answering(answer):
    return type("Wrong", (toy.Lever,), {"step": lambda self, action: answer})


@pytest.mark.parametrize("parallel", ["none", "threads"])
@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: gymnasium.make("CartPole-v1"), "observation is a ndarray"),
        (dict, "must return a World, a gymnasium env or a ChatEnv, not a dict"),
        (lambda: measuring([lambda: 1]), "a name of its own"),
        (lambda: measuring([scale, scale]), "a name of its own"),
        (answering(None), r"step\(\) must return Outcome, not NoneType"),
        (answering(Outcome(observation=3)), "must be a text"),
        (lambda: ToolWorld(lambda seed: None), "must be a ToolTask"),
    ],
)
def test_a_world_that_breaks_the_rules_is_an_error_and_no_fault(factory, cause, parallel):
    with pytest.raises(ActPRMError, match=cause):
        WorldEnv(factory, parallel=parallel).rollout(1)


@pytest.mark.parametrize(
    "wrong", [{"reward": float("nan")}, {"reward": None}, {"admissible": ("left",)}]
)
def test_a_wrong_outcome_is_refused_where_it_is_made(wrong):
    with pytest.raises(ActPRMError, match=f"{next(iter(wrong))} must be"):
        Outcome(observation="", **wrong)


def test_task_seeds_fit_32_bits():
    tasks = [toy.env(seed=seed, split="test").task(5) for seed in (0, 1, 999, 2**40)]
    assert len(set(tasks)) == 4
    assert all(task < 2**32 and task % 3 == 2 for task in tasks)


@pytest.mark.parametrize("factory", [Told, measuring, toy.Lever])
def test_a_world_without_an_expert_says_so(factory):
    env = WorldEnv(factory)
    with pytest.raises(ActPRMError, match="no expert"):
        env.rollout(1, ExpertPolicy(env))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("chess", "no env 'chess'; use babyai:LEVEL"),
        ("absent.module:make", "no module is absent.module"),
        ("toy:absent", "toy has no function or class absent"),
        ("toy:Lever,colour=red", "cannot make the env"),
        ("toy:Lever,parallel=fibres", "none, threads, processes"),
        ("toy:Lever,timeout=0", "timeout must be at least"),
        ("toy:Lever,timeout=soon", "timeout must be a number"),
        ("toy:Lever,split=all", "no list of tasks"),
        ("toy:Lever,seed=2", "leave seed out"),
        ("babyai", "use babyai:LEVEL"),
    ],
)
def test_a_wrong_name(name, cause):
    with pytest.raises(ActPRMError, match=cause):
        make_env(name, seed=1)


@pytest.mark.parametrize(
    "name",
    [
        "textworld:cooking",
        "alfworld:data",
        "crafter",
        "textarena:x",
        "reasoning-gym:x",
        "openenv:x",
    ],
)
def test_a_missing_extra_gets_an_install_hint(name, actprm, monkeypatch):
    monkeypatch.setattr("torchrl_actprm._errors.find_spec", lambda name: None)
    (line,) = actprm(f"eval {name} --random", status=2).splitlines()
    assert line.endswith(f'pip install "torchrl_actprm[{name.partition(":")[0]}]"')


def test_a_factory_in_the_working_folder_runs_in_processes(actprm):
    Path("my_own.py").write_text(
        "from torchrl_actprm.worlds import ToolTask, ToolWorld\n"
        "def make(word):\n"
        "    def task(seed):\n"
        "        print('noise')\n"
        "        return ToolTask('?', tools=[], check=lambda r: r == 'a,b', solution=[word])\n"
        "    return ToolWorld(task)\n"
    )
    out = actprm("eval my_own:make,word=a,b,parallel=processes --expert --episodes 2 --json")
    assert json.loads(out)["successes"] == 2
    assert "noise" in actprm.err


def test_the_example(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples/04_your_own_world.py", run_name="__main__")
    assert capsys.readouterr().out.count("won 20/20") == 2
