"""Which episodes to learn from. No task is ever on both sides of a split."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median

from torchrl_actprm._errors import ActPRMError, check_range
from torchrl_actprm._seeds import derive_seed
from torchrl_actprm.data.conversation import Episode
from torchrl_actprm.data.parsing.outcomes import succeeded
from torchrl_actprm.data.tasks import task_names

_LARGEST_GROWTH = 0.3  # The share of the tasks up to which a split grows to hold enough steps.


def successful(episodes: Sequence[Episode], *, above: float | None = None) -> list[Episode]:
    """The episodes that were won, and those that record no outcome.

    Args:
        episodes: a field such as ``success`` decides. Without one, a win is a reward of at least 1.
        above: if given, a win is any reward above this.
    """
    return [episode for episode in episodes if succeeded(episode, above) is not False]


def split_by_task(
    episodes: Sequence[Episode],
    *,
    held_out: float = 0.1,
    seed: int = 0,
    must_train: Callable[[Episode], bool] | None = None,
    least_steps: int = 0,
    count_steps: Callable[[Episode], int] = lambda episode: len(episode.step_indices),
) -> tuple[list[Episode], list[Episode]]:
    """Split into ``(train, held_out)``, whatever the order of the episodes.

    A task that alone has more than the held-out share of the episodes, and more than twice as many
    as a usual task, stays in training.

    Args:
        episodes: those without a ``task_id`` share a task if they open with the same messages.
            Copies of one conversation always do.
        held_out: the share of the tasks to hold out. Above 0, each side gets at least one.
        seed: picks the tasks.
        must_train: whether an episode's task must not be held out.
        least_steps: hold out further tasks, up to 30% of them, until they have this many steps.
        count_steps: the number of an episode's steps.

    Examples:
        >>> from torchrl_actprm.data import Episode, split_by_task
        >>> episodes = [Episode((), task_id=i // 2) for i in range(8)]
        >>> [len(side) for side in split_by_task(episodes, held_out=0.25)]
        [6, 2]
    """
    check_range("held_out", held_out, 0, 1)
    if held_out == 0:
        return list(episodes), []
    pairs = list(zip(episodes, task_names(episodes), strict=True))
    if len(sizes := Counter(name for _, name in pairs)) < 2:
        raise ActPRMError(
            "the episodes all have one task, or are copies, so none can be held out; "
            "add episodes, give different tasks distinct 'task_id's, or set held_out to 0"
        )
    largest = max(held_out * len(episodes), 2 * median(sizes.values()))
    pinned = {name for episode, name in pairs if must_train is not None and must_train(episode)}
    free = [name for name, size in sizes.items() if size <= largest and name not in pinned]
    if not free:
        raise ActPRMError(
            "each task is shown by a worked example, so none can be held out; "
            "remove an example, add logs, or set held_out to 0"
        )
    steps = Counter[str]()
    for episode, name in pairs:
        steps[name] += count_steps(episode)
    wanted = min(max(1, round(held_out * len(sizes))), len(sizes) - 1)
    held, missing = set[str](), least_steps
    for name in sorted(free, key=lambda name: derive_seed(seed, name)):
        if len(held) >= wanted and (missing <= 0 or len(held) + 1 > _LARGEST_GROWTH * len(sizes)):
            break
        held.add(name)
        missing -= steps[name]
    return [e for e, name in pairs if name not in held], [e for e, name in pairs if name in held]
