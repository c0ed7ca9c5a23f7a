"""Writing the best thought into each step of some logs."""

from collections.abc import Sequence
from dataclasses import replace

from tensordict.nn import TensorDictSequential

from torchrl_actprm._progress import progress_bar
from torchrl_actprm._tensordicts import get_objects
from torchrl_actprm.collectors.stock import play
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.envs.replay import LogReplayEnv, steps_of
from torchrl_actprm.modules import ActionScorer, ThoughtSampler
from torchrl_actprm.trainers.checks import check_actions


def relabel(
    episodes: Sequence[Episode],
    sampler: ThoughtSampler,
    scorer: ActionScorer,
    *,
    num_envs: int = 4,
    calls_only: bool = False,
    progress: bool = False,
) -> list[Episode]:
    """The same episodes in the same order, with each step's best thought. Nothing else changes.

    Args:
        episodes: the logs.
        sampler: proposes the thoughts.
        scorer: picks one a step.
        num_envs: how many episodes are worked on at once.
        calls_only: whether only tool calls get a thought.
        progress: whether to show progress on stderr.

    Examples:
        >>> lm = LanguageModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> log = Episode((Message("user", "Hello?"), Message("assistant", "Hi.")))
        >>> action = relabel([log], ThoughtSampler(lm), ActionScorer(lm))[0].messages[1]
        >>> action.content, action.thought is not None
        ('Hi.', True)
    """
    check_actions(scorer.lm, episodes, calls_only=calls_only)
    steps = [steps_of(episode, calls_only=calls_only) for episode in episodes]
    playable = [index for index, indices in enumerate(steps) if indices]
    if not playable:
        return list(episodes)
    env = LogReplayEnv(
        [episodes[index] for index in playable],
        num_envs=min(num_envs, len(playable)),
        calls_only=calls_only,
        shuffle=False,
        max_episodes=len(playable),
    )
    messages = [list(episode.messages) for episode in episodes]
    with progress_bar("Relabelling", sum(map(len, steps)), show=progress) as advance:
        for batch in play(env, TensorDictSequential(sampler, scorer)):
            numbers, turns = (batch[key].flatten().tolist() for key in ("episode", "turn"))
            for number, turn, reply in zip(
                numbers, turns, get_objects(batch, "action"), strict=True
            ):
                log, place = messages[playable[number]], steps[playable[number]][turn]
                log[place] = replace(log[place], thought=reply.message.thought)
            advance(len(numbers))
    return [replace(e, messages=tuple(m)) for e, m in zip(episodes, messages, strict=True)]
