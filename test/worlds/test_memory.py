import re

import pytest

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Context, Conversation, Message
from torchrl_actprm.envs import make_env
from torchrl_actprm.trainers import collect_logs
from torchrl_actprm.worlds.memory import MemoryWorld
from torchrl_actprm.worlds.moves import say


@pytest.mark.slow
@pytest.mark.parametrize("corridors", [0, 2])
def test_with_old_observations_hidden_nothing_but_a_thought_tells_the_door(corridors):
    logs = collect_logs(make_env(f"memory,corridors={corridors}", max_episodes=40))
    chat = tiny.language_model(context=Context(observations=1, thought_tokens=8)).chat
    for log in logs:
        colour = re.search(r"key is (\w+)", log.messages[2].content)[1]
        actions = [log.messages[index].content for index in log.step_indices]
        assert actions == ["go on"] * (corridors + 1) + [f"open {colour}"]
    assert len({log.messages[log.step_indices[-1]] for log in logs}) == 4
    assert len({chat.prompt(Conversation(e.messages[: e.step_indices[-1]])) for e in logs}) == 1


def test_one_door_of_four_wins_and_none_opens_early():
    def opened(colour):
        (world := MemoryWorld()).reset(5)
        assert world.step(say(f"open {colour}")).invalid
        world.step(say("go on"))
        return world.step(say(f"open {colour}"))

    ends = [opened(colour) for colour in ("red", "green", "blue", "white")]
    assert all(end.terminated for end in ends)
    assert sorted(end.reward for end in ends) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("seen", "thought", "verdict"),
    [
        ("The rug is red. The key is blue.", "The key is blue.", True),
        ("The rug is red. The key is blue.", "The rug is red.", False),
        ("The rug is red. The key is blue.", "The key is red.", False),
        ("The rug is red. The key is blue.", "The key is blue. The rug is white.", False),
        ("Four doors.", "The key is blue.", None),
    ],
)
def test_true_thoughts(seen, thought, verdict):
    assert MemoryWorld.judge_thought(Conversation((Message("user", seen),)), thought) is verdict


@pytest.mark.parametrize("corridors", ["-1", "1.5", "true"])
def test_corridors_are_counted(corridors):
    with pytest.raises(ActPRMError, match="corridors"):
        make_env(f"memory,corridors={corridors}")
