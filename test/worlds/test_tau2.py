"""tau2-bench through our env, against its own runner."""

import json
from pathlib import Path

import pytest

import server
import tiny
from torchrl_actprm import ActPRMError, ActPRMWarning
from torchrl_actprm.data import Message, ToolCall, read_logs
from torchrl_actprm.data.tasks import task_of
from torchrl_actprm.envs import make_env
from torchrl_actprm.modules import EndpointPolicy, ExpertPolicy
from torchrl_actprm.trainers import Run, collect_logs, evaluate
from torchrl_actprm.worlds.tau2 import Tau2World

try:
    Tau2World("mock")
except ActPRMError as error:
    MISSING = str(error)
else:
    MISSING = None
needs_tau2 = pytest.mark.skipif(MISSING is not None, reason=str(MISSING))
SOLO = [("mock", "mock"), ("telecom", "telecom_small")]
DONE = {"id": "c", "type": "function", "function": {"name": "done", "arguments": "{}"}}


def test_without_the_package_the_error_says_where_it_is(monkeypatch):
    monkeypatch.setattr("torchrl_actprm.worlds.tau2.world.find_spec", lambda _: None)
    with pytest.raises(ActPRMError, match="sierra-research/tau2-bench, not from PyPI"):
        make_env("tau2:mock")


def rewards(name, policy=None):
    env = make_env(name, split="all", num_envs=2)
    env.max_episodes = len(env.tasks)
    played = evaluate(env, policy or ExpertPolicy(env)).transcripts
    return {episode.task_id: episode.reward for episode in played}


def runners_rewards(domain, tasks, url, agent, user):
    import tau2.runner

    llm = {"api_base": url, "api_key": "none"}
    models = {"llm_agent": "openai/agent", "llm_user": "openai/user"}
    config = tau2.TextRunConfig(
        domain=domain,
        agent=agent,
        user="user_simulator",
        **models,
        llm_args_agent=llm,
        llm_args_user=llm,
    )
    found = {}
    for task in tasks:
        orchestrator = tau2.runner.build_text_orchestrator(config, task)
        orchestrator.user = user or orchestrator.user
        try:
            found[task.id] = tau2.runner.run_simulation(orchestrator).reward_info.reward
        except ValueError:  # Its grader raises if a record that it looks for was never made.
            found[task.id] = None
    return found


@needs_tau2
@pytest.mark.parametrize(("domain", "tasks"), SOLO)
def test_the_reference_actions_earn_1(domain, tasks):
    found = rewards(f"tau2:{domain},tasks={tasks}")
    assert len(found) >= (20 if domain == "telecom" else 5)
    # One is graded on what the agent says, and the other on a call that its reference leaves out.
    unwon = {"update_task_with_initialization_data", "update_task_with_user_tools"}
    assert found == {task: float(task not in unwon) for task in found}


@needs_tau2
@pytest.mark.parametrize(("domain", "tasks"), SOLO)
def test_doing_nothing_earns_what_tau2s_runner_gives(domain, tasks):
    from tau2 import registry
    from tau2.user.user_simulator import DummyUser

    with server.serving(lambda *_: server.completion(None, tool_calls=[DONE])) as mock:
        found = rewards(f"tau2:{domain},tasks={tasks}", EndpointPolicy(mock.url, "agent"))
        ours = sorted(json.dumps([b["messages"], b["tools"]], sort_keys=True) for b in mock.bodies)
        del mock.bodies[:]
        played = [task for task in registry.get_tasks_loader(tasks)() if task.id in found]
        assert found == runners_rewards(domain, played, mock.url, "llm_agent_solo", DummyUser())
    theirs = sorted(json.dumps([b["messages"], b["tools"]], sort_keys=True) for b in mock.bodies)
    assert (0 in found.values(), ours) == (True, theirs)


def customer(body, number):
    if body["model"] == "agent":
        return server.completion("Goodbye.")
    if "expectedOutcomes" in body["messages"][-1]["content"]:
        verdict = {"expectedOutcome": "", "metExpectation": False, "reasoning": ""}
        return server.completion(json.dumps({"results": [verdict]}))
    dismissed = body["messages"][-1]["content"] == "Goodbye."
    return server.completion("###STOP###" if dismissed else "Help me.")


@needs_tau2
def test_with_a_user_every_mock_task_earns_what_tau2s_runner_gives():
    from tau2.runner import get_tasks

    with server.serving(customer) as mock:
        found = rewards(
            f"tau2:mock,user={mock.url},user_model=user", EndpointPolicy(mock.url, "agent")
        )
        assert found == runners_rewards("mock", get_tasks("mock"), mock.url, "llm_agent", None)


@needs_tau2
def test_retail_matches_its_logs_and_asks_only_the_given_server():
    with server.serving(customer) as mock:
        world = Tau2World(
            "retail", user=mock.url, user_model="user", judge=mock.url, judge_model="j"
        )
        train, validation, test = (set(world.tasks(s)) for s in ("train", "validation", "test"))
        assert (len(train), len(validation), len(test)) == (59, 15, 40)
        assert len(train | validation | test) == 114
        judged = next(
            name for name, task in world._tasks.items() if task.evaluation_criteria.nl_assertions
        )
        state = world.reset(judged)
        assert [m.role for m in state.messages] == ["system", "assistant", "user"]
        wrong = world.step(
            Message(
                "assistant",
                tool_calls=(ToolCall("nothing"), ToolCall("calculate", '{"expression": "1+1"}')),
            )
        )
        assert (wrong.invalid, wrong.observation[1]) == (True, "2.0")
        assert world.step(Message("assistant", "")).invalid
        end = world.step(Message("assistant", "Goodbye."))
        assert (end.terminated, end.reward, end.observation) == (True, 0, "###STOP###")
        assert mock.bodies[-1]["model"] == "j"
    logs = tiny.ROOT.parent / "shared/data/logs/tau2_retail.json"
    if not logs.is_file():
        pytest.skip("the public logs are absent")
    assert {task_of(episode).name for episode in read_logs(logs)} <= test
    with pytest.raises(ActPRMError, match="no solo mode"):
        Tau2World("retail")


@needs_tau2
def test_banking_is_graded_on_the_reads_that_a_task_requires():
    pytest.importorskip("rank_bm25")

    def reward(world, task, left_out):
        world.reset(task)
        for action in world._task.evaluation_criteria.actions:
            if action.name != "call_discoverable_agent_tool" or left_out not in str(
                action.arguments
            ):
                call = ToolCall(action.name, json.dumps(action.arguments))
                world.step(Message("assistant", tool_calls=(call,)))
        return world.step(Message("assistant", "Goodbye.")).reward

    with server.serving(customer) as mock:
        world = Tau2World("banking_knowledge", user=mock.url, user_model="user")
        assert [reward(world, "task_046", tool) for tool in ("no tool", "'get_")] == [1, 0]


@needs_tau2
def test_a_user_that_fails_is_a_fault_that_does_not_show_the_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with server.serving(lambda *_: server.refusal(401, "sk-secret is wrong")) as mock:
        env = make_env(f"tau2:mock,user={mock.url},user_model=user", max_episodes=1)
        with server.serving(customer) as agent, pytest.warns(ActPRMWarning) as caught:
            assert collect_logs(env, policy=EndpointPolicy(agent.url, "agent")) == []
    assert "[the key] is wrong" in " ".join(str(each.message) for each in caught)


@needs_tau2
def test_every_command_takes_it(actprm, model_folder):
    model = f"--model {model_folder} --thought-tokens 2 --action-tokens 4"
    sizes = "--updates 1 --turns-per-update 2 --num-envs 2 --eval-episodes 1"
    actprm("collect tau2:mock --out logs.jsonl")
    live = "--env tau2:mock --env-episodes 1 --updates 1 --held-out 0 --steps-per-update 2"
    actprm(f"train logs.jsonl {model} {live} --num-thoughts 2 --proposal state --out first")
    actprm(f"rl tau2:mock --from first {sizes} --out second")
    assert Run("second").record["updates"] == 1
    assert json.loads(actprm("eval tau2:mock --from second --json"))["faults"] == 0
    arms = "--arms base,action-only --seeds 1 --test-share 0"
    actprm(f"compare logs.jsonl {model} {live} {arms} --out study")
    assert Path("study/results.json").is_file()
