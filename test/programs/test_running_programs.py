"""Programs as processes and functions: their tasks, results and faults, and real frameworks."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from threading import Event

import psutil
import pytest
from safetensors.torch import load_file

import server
from torchrl_actprm import ActPRMWarning
from torchrl_actprm.data import read_logs
from torchrl_actprm.envs import ProgramEnv, make_env
from torchrl_actprm.modules import Agent, EndpointPolicy
from torchrl_actprm.trainers import RLSettings, Run, evaluate, train_rl
from torchrl_actprm.worlds.program.world import read_result

HERE = Path(__file__).parent
SECRET = "sk-the-users-real-key-0123456789"
needs_linux = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("curl"), reason="it needs Linux and curl"
)


@pytest.fixture
def policy():
    with server.serving(lambda *_: server.completion("Hi.")) as seen:
        yield EndpointPolicy(seen.url, "present")


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Gives the ids of the processes that ``unreliable.sh`` has noted."""
    monkeypatch.setenv("PIDS", str(file := tmp_path / "pids"))
    return lambda: [int(pid) for pid in file.read_text().split()]


@needs_linux
@pytest.mark.slow
def test_32_episodes_of_which_a_quarter_fail_are_counted_and_leave_nothing(
    policy, started, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("OPENAI_API_KEY", "LEAKED"):
        monkeypatch.setenv(name, SECRET)
    kinds = ["crash-early", "crash", "hang", "mute"] * 2 + ["win"] * 24
    tasks = [f"{kind} {number}" for number, kind in enumerate(kinds)]
    options = {"split": "all", "num_envs": 32, "max_episodes": 32, "timeout": 12}
    with pytest.warns(ActPRMWarning) as caught:
        result = evaluate(ProgramEnv(HERE / "unreliable.sh", tasks=tasks, **options), policy)
    assert (result.episodes, result.faults, result.successes) == (32, 8, 24)
    assert (result.mean_return, result.mean_turns, len(result.logs)) == (0.5, 2, 2 * 24)
    said = "\n".join(str(each.message) for each in caught)
    causes = ("exited with status 3", "nor ended in 12 s", "gave no reward, but 'done'")
    assert [said.count(cause) for cause in causes] == [4, 2, 2]
    kept = {Path(name) for name in re.findall(r"stderr is in (\S+),", said)}
    assert {file.read_text() for file in kept} == {
        "no luck\n",
        "no luck with [the key]\n",
        "stuck\n",
    }
    assert {file.stat().st_mode & 0o777 for file in kept} == {0o600}
    assert SECRET not in said
    assert len(started()) == 4 * 32
    assert [pid for pid in started() if psutil.pid_exists(pid)] == []


@needs_linux
@pytest.mark.parametrize("task", ["win", pytest.param("hang", marks=pytest.mark.slow)])
def test_closing_the_env_ends_a_program_that_waits_or_works(policy, started, task):
    with closing(ProgramEnv(HERE / "unreliable.sh", tasks=[task], split="all")) as env:
        first = env.reset()
        env.lockstep, env.longest_wait = False, 0.1
        env.step(policy(first))
        assert all(map(psutil.pid_exists, started()))
    assert not any(map(psutil.pid_exists, started()))


@needs_linux
@pytest.mark.slow
def test_a_program_ends_when_the_trainer_is_killed(started):
    code = (
        "from torchrl_actprm.worlds.program.world import ProgramWorld\n"
        f"world = ProgramWorld([{str(HERE / 'unreliable.sh')!r}], None, model=None, upstream='', "
        "timeout=None)\nworld.reset('win'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as trainer:
        trainer.stdout.readline()
        program, supervisor, *children = map(psutil.Process, started())
        trainer.kill()
    assert supervisor.pid != trainer.pid
    assert psutil.wait_procs([program, *children], timeout=30)[1] == []


@pytest.mark.slow
def test_a_function_that_raises_or_hangs_is_a_fault_and_is_cancelled(policy):
    cancelled = Event()

    async def program(client, task):
        await client.responses.create(model="m", input=task)
        try:
            await asyncio.sleep(600 if task == "hang" else 0)
        except asyncio.CancelledError:
            cancelled.set()
        return 1 / (task != "raise")

    options = {"split": "all", "num_envs": 3, "max_episodes": 3, "timeout": 5}
    with pytest.warns(ActPRMWarning, match="ends: ZeroDivisionError|nor ended in 5 s"):
        result = evaluate(ProgramEnv(program, tasks=["win", "hang", "raise"], **options), policy)
    assert (result.faults, result.mean_return, result.success_rate) == (2, 1, None)
    assert cancelled.wait(30)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ("0", (0, None)),
        ("-1.5e1\r", (-15, None)),
        ("False", (0, False)),
        ('{"reward": 0, "success": true, "note": "x"}', (0, True)),
        ({"reward": 2, "success": 0}, (2, False)),
        *((bad, None) for bad in ("", "NaN", "1e999", "Reward: 1", '"1"', "[1]", None)),
        *((bad, None) for bad in ({"success": True}, {"reward": 1, "success": "no"})),
    ],
)
def test_results(result, expected):
    assert read_result(result) == expected


def test_a_files_tasks_are_split_and_keep_their_split_as_it_grows(tmp_path):
    lines = [json.dumps({"q": f"é,x={i}"}, ensure_ascii=False) for i in range(200)]
    name = f"program:{HERE / 'with_openai.py'},tasks={tmp_path / 'tasks'}"

    def splits(text):
        (tmp_path / "tasks").write_bytes(text.encode())
        return [make_env(name, split=split).tasks for split in ("train", "validation", "test")]

    whole = splits("\ufeff" + "\r\n\r\n".join([*lines, lines[0]]))
    assert sorted(task for split in whole for task in split) == sorted(lines)
    assert splits("\n".join(lines[:100])) == [[t for t in s if t in lines[:100]] for s in whole]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.py", "there is no file missing.py"),
        ("plain", "chmod"),
        ("ok.py,tasks=missing", "cannot read the tasks in missing"),
        ("ok.py,tasks=plain", "task 1 must be a text of at most 100,000 bytes"),
        ("ok.py,modle=x", "a program has no option modle"),
        ("ok.py,upstream=http://localhost/v1", "no effect without model"),
        ("ok.py,model=x,upstream=http://me:secret@localhost/v1", "no password"),
    ],
)
def test_mistakes_are_named(actprm, name, message):
    Path("ok.py").touch()
    Path("plain").write_text("x" * 100_001)
    assert message in actprm(f"eval program:{name} --random", status=2)


def present_model(body, number):
    """Calls the first tool, unless it has just looked."""
    if body["messages"][-1]["content"] == "A door.":
        return server.completion("I see a door.", reasoning_content="So I saw it.")
    call = {
        "id": "1",
        "function": {"name": body["tools"][0]["function"]["name"], "arguments": "{}"},
    }
    return server.completion(None, tool_calls=[call], reasoning_content="I need help.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "steps"),
    [
        ("openai", [["look", "I see a door."]]),
        ("agents", [["transfer_to_scout"], ["look", "I see a door."]]),
        ("langgraph", [["look", "I see a door."]]),
    ],
)
def test_a_real_program_is_recorded_and_trained(actprm, model_folder, monkeypatch, library, steps):
    pytest.importorskip(library)
    if library == "langgraph":
        pytest.importorskip("langchain_openai")
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    for name in [name for name in os.environ if name.startswith(("LANGSMITH", "LANGCHAIN"))]:
        monkeypatch.delenv(name)  # LangGraph then sends no traces.
    Path("tasks.txt").write_text("".join(f"What is in room {i}?\n" for i in range(30)))
    env = f"program:{HERE / f'with_{library}.py'},tasks=tasks.txt"
    with server.serving(present_model) as present:
        served = f"--endpoint {present.url} --endpoint-model big --no-cache"
        assert "Wrote 1 episodes" in actprm(f"collect {env} {served} --episodes 1 --out logs.jsonl")
    logs = read_logs("logs.jsonl")
    actions = [[log.messages[i] for i in log.step_indices] for log in logs]
    assert [[m.content or m.tool_calls[0].name for m in log] for log in actions] == steps
    assert all(message.thought for log in actions for message in log)
    assert all((log.reward, log.success) == (1.3, True) for log in logs)
    if library == "agents":
        assert [log.messages[0].content for log in logs] == ["You delegate.", "You scout."]

    sizes = (
        "--num-envs 1 --turns-per-update 2 --eval-episodes 1 --thought-tokens 2 --action-tokens 4"
    )
    how = "--updates 1 --learning-rate 1e-2 --max-tokens 2048 --no-normalize"
    actprm(f"rl {env} --model {model_folder} --out run {sizes} {how}")
    metrics = Run("run").metrics()
    assert metrics["train/faults"][0][1] == 0
    assert metrics["train/episode_return"][0][1] > 0
    adapter = load_file("run/final/adapter_model.safetensors")
    assert all(weight.any() for name, weight in adapter.items() if "lora_B" in name)
    assert not any(SECRET.encode() in f.read_bytes() for f in Path().rglob("*") if f.is_file())


def one_question(client, task):
    return len(client.responses.create(model="m", input=f"Task {task}.").output_text)


@pytest.mark.slow
def test_workers_each_serve_their_own_programs(lm, tmp_path):
    sizes = {"num_envs": 2, "turns_per_update": 4, "eval_episodes": 1, "workers": 1}
    settings = RLSettings(
        updates=2, learning_rate=1e-3, estimator="vtrace", asynchronous=True, **sizes
    )
    run = train_rl(lm, f"program:{__name__}:one_question", tmp_path / "run", settings=settings)
    assert [count for _, count in run.metrics()["train/faults"]] == [0, 0]


@pytest.mark.slow
def test_the_example_gives_the_same_episodes_as_a_file_and_as_a_function(lm, monkeypatch):
    monkeypatch.syspath_prepend(examples := HERE.parents[1] / "examples")
    names = (examples / "08_your_own_program.py", "08_your_own_program:help_desk")
    file, function = (evaluate(ProgramEnv(name, max_episodes=1), Agent(lm)) for name in names)
    assert len(file.logs) == 2
    assert file.logs == function.logs


@pytest.mark.slow
def test_the_examples_journey_from_logs_to_an_export(actprm, model_folder):
    desk = "program:08_your_own_program:help_desk"
    with server.serving(lambda *_: server.completion("repairs")) as present:
        served = f"--endpoint {present.url} --endpoint-model big --no-cache"
        said = actprm(f"collect {desk} {served} --episodes 4 --all-episodes --out logs.jsonl")
    assert "Wrote 4 episodes, as 8 conversations" in said
    # The worked examples in each prompt are context, and not steps to learn from.
    assert [len(log.step_indices) for log in read_logs("logs.jsonl")] == [1] * 8

    small = "--updates 1 --thought-tokens 2 --action-tokens 4 --max-tokens 2048 --no-keep-thoughts"
    steps = "--num-thoughts 2 --steps-per-update 2 --eval-steps 2 --all-episodes"
    actprm(f"train logs.jsonl --model {model_folder} --out start {small} {steps}")
    turns = "--updates 1 --num-envs 2 --turns-per-update 4 --eval-episodes 1"
    actprm(f"rl {desk} --from start --out run {turns}")
    assert [count for _, count in Run("run").metrics()["train/episodes"]] == [2]
    actprm("export run --out agent")
    played = json.loads(actprm(f"eval {desk} --model agent --episodes 1 --json"))
    assert (played["faults"], played["mean_turns"]) == (0, 2)
