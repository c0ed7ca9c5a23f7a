"""The test of every arm: the same live tasks, and the same logged steps."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.data import Episode
from torchrl_actprm.data.tasks import opening_of, task_ids, task_names, task_of
from torchrl_actprm.data.values import Record
from torchrl_actprm.envs import WorldEnv
from torchrl_actprm.envs.registry import action_options
from torchrl_actprm.evaluation.offline import is_right, marks_of, replay
from torchrl_actprm.evaluation.validation import live_rows, unseen_tasks_env
from torchrl_actprm.lm import LanguageModel, Span
from torchrl_actprm.modules import Agent
from torchrl_actprm.runs.samples import episode_samples
from torchrl_actprm.settings.common import EVAL_TEMPERATURE, LiveValidation, LogSettings
from torchrl_actprm.trainers import evaluate


def _in_logs(played: Sequence[Episode], logs: Sequence[Episode]) -> list[bool]:
    """Whether each is of a logged task, and opens alike: logs may number tasks for themselves."""
    known = {(task_of(log), opening_of(log)) for log in logs}
    return [
        any((task_of(form), opening_of(e)) in known for form in (e, replace(e, task_id=None)))
        for e in played
    ]


@dataclass(frozen=True, kw_only=True)
class TestSuite:
    """Measures a model on tasks that no training or validation has seen.

    Args:
        settings: they name the env, if there is one.
        episodes: how many of its test tasks to play. By default, each listed one, or 100.
        tools: whether the logs' actions are tool calls.
        logs: those of the test tasks. Each has a step.
        studied: the other logs.
        progress: whether to show progress on stderr.
    """

    settings: LogSettings
    episodes: int | None
    tools: bool
    logs: Sequence[Episode]
    studied: Sequence[Episode]
    progress: bool

    def env(self, live: LiveValidation, rows: int = 1) -> WorldEnv:
        setup: Record = {"split": "test", "max_turns": live.env_max_turns}
        setup |= action_options(name := live.value, tools=self.tools)
        seen = task_ids(self.studied).__contains__
        env = unseen_tasks_env(name, seen, episodes=self.episodes, rows=rows, **setup)
        if env.tasks is not None and (self.episodes or 0) > len(env.tasks):
            raise ActPRMError(f"{name} has only {len(env.tasks)} test tasks; lower test_episodes")
        return env

    def __call__(self, lm: LanguageModel, *, think: bool, seed: int) -> Record:
        """Each task's counts, in an order that is the same for every model."""
        agent = Agent(lm, think=think, temperature=EVAL_TEMPERATURE, seed=seed)
        env = self.settings.validation.env
        live = {} if env is None else self._live(agent, env)
        agent.decoding = "free"
        return live | (self._offline(agent) if self.logs else {})

    def _live(self, agent: Agent, env: LiveValidation) -> Record:
        result = evaluate(self.env(env, live_rows(agent.lm)), agent, progress=self.progress)
        if result.success_rate is None:
            raise ActPRMError(f"{env.value} does not state success, which is what compare measures")
        seen = _in_logs(result.transcripts, self.studied)
        outcomes = zip(result.transcripts, seen, strict=True)
        won = [None if old or e.reward is None else int(e.success is True) for e, old in outcomes]
        return {
            "won": won,
            "faults": result.faults,
            "thought_true": result.thought_true,
            "in_logs": sum(seen),
            "episodes": episode_samples(result.transcripts),
        }

    def _offline(self, agent: Agent) -> Record:
        """The logged action is scored after the same thought from which the agent acted."""
        chat, settings = agent.lm.chat, self.settings
        tasks: defaultdict[str, Counter[str]] = defaultdict(Counter)
        task_of_log = task_names(self.logs)
        for steps in replay(
            self.logs,
            agent,
            num_envs=settings.options()["num_envs"] or 4,
            calls_only=settings.steps.calls_only,
            max_turns=settings.steps.max_turns,
            progress=self.progress,
        ):
            columns = (get_objects(steps, k) for k in ("observation", "logged_action", "action"))
            spans, matches = [], []
            for state, logged, reply in zip(*columns, strict=True):
                lead = chat.no_thought if reply.thought is None else reply.thought.tokens
                tokens = chat.action_tokens(logged)
                prompt = chat.prompt(state, action_length=len(tokens))
                spans.append(Span(prompt, lead + tokens, start=len(lead)))
                matches.append(int(is_right(marks_of(logged, reply.message))))
            numbers = steps["episode"].flatten().tolist()
            for number, hit, score in zip(numbers, matches, agent.lm.score(spans), strict=True):
                nats = -score.sum().item()
                counts = {"steps": 1, "hits": hit, "tokens": len(score), "nats": nats}
                tasks[task_of_log[number]].update(counts)
        names = ("steps", "hits", "tokens", "nats")
        return {name: [tasks[task][name] for task in sorted(tasks)] for name in names}
