"""What a policy sees of a long conversation."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from torchrl_actprm import ActPRMError
from torchrl_actprm.data import Context, Message
from torchrl_actprm.data.context import fit


def size(messages):
    return sum(len(message.content or "") for message in messages) // 4


def window(messages, limit=10**6, **context):
    return fit(tuple(messages), Context(**context), limit=limit, fits=lambda m: size(m) <= limit)


def texts(**context):
    return [m.content for m in window(tiny.episode("a", 3).messages, **context).messages[2:]]


def test_history_counts_past_turns():
    assert texts(history=0) == ["then a2"]
    assert texts(history=1) == ["then a1", "do a2", "then a2"]
    assert (
        texts(history=9) == texts() == ["do a0", "then a0", "do a1", "then a1", "do a2", "then a2"]
    )


def test_old_observations_are_hidden_and_actions_stay():
    assert texts(observations=2) == ["do a0", "[hidden]", "do a1", "then a1", "do a2", "then a2"]


def test_the_task_follows_a_greeting():
    greeted = (Message("assistant", "Hello."), *tiny.episode("a", 2).messages[1:])
    shown = window(greeted, history=0, observations=1).messages
    assert [m.content for m in shown] == ["Hello.", "task a", "then a1"]


@given(st.lists(st.integers(1, 900), min_size=1, max_size=30), st.integers(60, 600))
def test_a_window_fits_keeps_the_task_and_drops_whole_old_turns(lengths, limit):
    task = (Message("system", "rules"), Message("user", "task"))
    rest = []
    for index, length in enumerate(lengths):
        rest += [Message("assistant", f"act {index}"), Message("user", f"{index}:" + "x" * length)]
    found = window(task + tuple(rest), limit)
    kept = found.messages[2:]
    assert size(found.messages) <= limit
    assert found.messages[:2] == task
    assert found.dropped_turns == len(lengths) - len(kept) // 2
    if found.shortened:
        assert size((*task, rest[-1])) > limit
        assert [m.content[:2] for m in kept] == [rest[-1].content[:2]]
        assert "characters cut" in kept[0].content
    else:
        assert list(kept) == rest[-len(kept) :]
        assert found.dropped_turns == 0 or kept[0].role == "user"


@pytest.mark.slow
def test_turns_drop_in_blocks_so_that_most_prompts_extend_the_last():
    messages = tiny.episode("a", 400).messages
    windows = [window(messages[:end], 200) for end in range(2, len(messages), 2)]
    moves = sum(a.dropped_turns != b.dropped_turns for a, b in pairwise(windows))
    assert 0 < moves < 40
    assert min(size(w.messages) for w in windows if w.dropped_turns) > 130


def test_a_long_episode_is_not_rendered_whole_unless_it_may_fit():
    messages, tried = tiny.episode("a", 400).messages, []
    found = fit(messages, Context(), limit=200, fits=lambda m: tried.append(m) or size(m) <= 200)
    assert 130 < size(found.messages) <= 200
    assert max(map(size, tried)) < size(messages) / 3
    assert fit(messages, Context(), limit=200, fits=lambda m: True).messages == messages


def test_a_huge_task_is_shortened_but_a_huge_system_prompt_is_refused():
    assert window([Message("user", "x" * 9000)], 100).shortened == 1
    with pytest.raises(ActPRMError, match="raise max_tokens"):
        window([Message("system", "x" * 9000), Message("user", "task")], 100)


@pytest.mark.parametrize("field", ["max_tokens", "observations", "thought_tokens", "action_tokens"])
def test_zero_is_refused_where_it_means_nothing(field):
    with pytest.raises(ActPRMError, match=f"{field} must be at least 1"):
        Context(**{field: 0})
