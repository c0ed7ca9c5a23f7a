"""Which episodes to learn from. No task is ever on both sides of a split."""

from collections.abc import Sequence

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.formats.outcomes import succeeded
from torchrl_actprm.data.tasks import task_of


def successful(episodes: Sequence[Episode], *, above: float | None = None) -> list[Episode]:
    """The episodes that were won, and those that record no outcome.

    Args:
        episodes: a field such as ``success`` decides. Without one, a win is a reward of at least 1.
        above: if given, a win is any reward above this.
    """
    return [episode for episode in episodes if succeeded(episode, above) is not False]


def split_by_task(
    episodes: Sequence[Episode], *, held_out: float = 0.1, seed: int = 0
) -> tuple[list[Episode], list[Episode]]:
    """Split into ``(train, held_out)``, whatever the order of the episodes.

    Args:
        episodes: those without a ``task_id`` share a task if they open with the same messages.
        held_out: the share of the tasks to hold out. Above 0, each side gets at least one.
        seed: picks the tasks.

    Examples:
        >>> episodes = [Episode((), task_id=i // 2) for i in range(8)]
        >>> [len(side) for side in split_by_task(episodes, held_out=0.25)]
        [6, 2]
    """
    check_range("held_out", held_out, 0, 1)
    if held_out == 0:
        return list(episodes), []
    # By name alone, so that an id stays on one side even if its system prompt varies.
    names = [task_of(episode).name for episode in episodes]
    tasks = sorted(set(names), key=lambda name: derive_seed(seed, name))
    if len(tasks) < 2:
        raise ActPRMError(
            "the episodes all have one task, so none can be held out; "
            "add episodes, give them distinct 'task_id's, or set held_out to 0"
        )
    kept = set(tasks[min(max(1, round(held_out * len(tasks))), len(tasks) - 1) :])
    pairs = list(zip(episodes, names, strict=True))
    return [e for e, name in pairs if name in kept], [e for e, name in pairs if name not in kept]
