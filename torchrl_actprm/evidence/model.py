"""Infers which quotes explain an action, by Act-PRM's objective.

The prior and the reader maximise the logged actions' marginal likelihood, the sum over chains of
``prior(chain | state) * reader(action | chain)``. The sum runs over the chains that a beam search
finds. The search may look at the action, since leaving chains out only makes the sum a lower bound.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import nlargest
from itertools import starmap
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_actprm._errors import ActPRMError
from torchrl_actprm.data.conversation import Conversation, Episode, Message
from torchrl_actprm.data.tasks import Task, task_of
from torchrl_actprm.evidence import prior
from torchrl_actprm.evidence.linear import Weights, group_logsumexp
from torchrl_actprm.evidence.prior import Graph, Vocabulary, Walk
from torchrl_actprm.evidence.quotes import Quote, units
from torchrl_actprm.evidence.reader import Reader, Target

_MAX_STEPS, _MAX_UNITS = 500, 40_000  # The sample that is fitted has at most this many.
_HELD_OUT_SHARE = 0.2
# For each further quote, how many walks the search keeps for their prior alone.
_BEAM = (12, 12, 8, 4, 2, 1, 1, 1, 1, 1)
_GUIDED_BEAM = 4  # How many more it keeps because they hold more of the action.
_QUOTE_COST = 0.25  # In nats: what a quote must explain to be worth its tokens.
_ITERATIONS, _L2 = 30, 0.25
_NEAR_CERTAIN = -0.5  # A mean log-likelihood that no other start could much improve on.

Step = tuple[Graph, Target]


class _Round(NamedTuple):
    """One search and fit: the L2 penalties of the prior and of the reader's words, and the cost."""

    prior_l2: float = _L2
    words_l2: float = _L2
    quote_cost: float = 0.0


class _Start(NamedTuple):
    """A first guess at what kind of chain explains the logs. The fit finds only a local optimum."""

    cue_bias: float
    rounds: tuple[_Round, ...]


# The prior starts stiff and quotes free, so that long chains last until the reader can use them.
_STARTS = (
    # The last quote states the action. A reader that was free would learn few logs by heart.
    _Start(0.0, (_Round(10, 10), _Round(2, 2), _Round(1, 1, _QUOTE_COST))),
    # The chain connects the terms of the request, and the action is worked out from its words.
    _Start(3.0, (_Round(10), _Round(3), _Round(1, quote_cost=_QUOTE_COST))),
)


@dataclass(frozen=True)
class Chain:
    """The evidence for one action.

    Args:
        quotes: in the order of reasoning. There are none if nothing is worth quoting.
        posterior: the probability of this chain, given the state and the action.

    Examples:
        >>> from torchrl_actprm.evidence import Chain, as_thought
        >>> as_thought(Chain(quotes=(), posterior=1.0).quotes)
        ''
    """

    quotes: tuple[Quote, ...]
    posterior: float


@dataclass(frozen=True)
class Gain:
    """How much better quoting explains the actions of held-out tasks than quoting nothing.

    Both readers are linear, so a gain says that there is evidence to quote, and not that a
    language model needs the help.

    Args:
        nats: the mean gain in an action's log-likelihood.
        standard_error: of that mean, which is infinite with fewer than two steps.
        steps: how many steps were held out.

    Examples:
        >>> from torchrl_actprm.evidence import Gain
        >>> Gain(nats=1.3, standard_error=0.1, steps=80).helps
        True
    """

    nats: float
    standard_error: float
    steps: int

    @property
    def helps(self) -> bool:
        """Whether the gain exceeds the cost of a quote by more than its standard error."""
        return self.nats - self.standard_error > _QUOTE_COST


def _search(graph: Graph, target: Target, weights: Sequence[float]) -> list[Walk]:
    """Finished walks: the likeliest under the prior, and those that hold the action's terms."""
    worth = dict.fromkeys(target.form_terms, 2.0) | target.values
    held = [[term for term in worth if term in found] for found in map(set, graph.terms)]
    jumps = prior.log_probs(graph.jumps, weights)
    holders = [unit for unit, found in enumerate(held) if found]
    finished, beam = [], [Walk()]
    for width in (*_BEAM, 0):
        likely, guided = [], []
        for walk in beam:
            choice, quoted = graph.choice(walk), walk.quoted
            scores = prior.log_probs(choice, weights)
            finished.append(walk.then(choice, 0, scores[0]))
            jumped = walk.then(choice, 1, scores[1])
            options = [(walk, choice, index, scores[index]) for index in range(2, len(scores))]
            likely += options
            covered = {term for unit in quoted for term in held[unit]}
            so_far = walk.log_prior + math.fsum(worth[term] for term in covered)
            for option in options + [(jumped, graph.jumps, u, jumps[u]) for u in holders]:
                before, offered, index, score = option
                if new := [t for t in held[offered.moves[index].target] if t not in covered]:
                    score += before.log_prior - walk.log_prior
                    guided.append((so_far + score + sum(worth[term] for term in new), option))
        kept = nlargest(width, likely, key=lambda option: option[0].log_prior + option[3])
        kept += [option for _, option in nlargest(_GUIDED_BEAM, guided, key=lambda pair: pair[0])]
        distinct = {(id(option[0]), *option[1:3]): option for option in kept}
        beam = [walk.then(choice, index, score) for walk, choice, index, score in distinct.values()]
    return finished


def _sample(
    episodes: Iterable[Episode], calls_only: bool, rng: random.Random
) -> list[tuple[Conversation, Message, Task]]:
    """The states, actions and tasks of a random sample of steps, whose size is bounded."""
    steps = (
        (episode, index)
        for episode in episodes
        for index in episode.step_indices
        if episode.messages[index].tool_calls or not calls_only
    )
    sample, size = [], 0
    for episode, index in nlargest(_MAX_STEPS, steps, key=lambda _: rng.random()):
        state = Conversation(episode.messages[:index], tools=episode.tools)
        sample.append((state, episode.messages[index], task_of(episode)))
        if (size := size + len(units(state))) > _MAX_UNITS:
            break
    if not sample:
        raise ActPRMError(f"the logs have no {'tool call' if calls_only else 'action'} to explain")
    return sample


class EvidenceModel:
    """Finds the chain of quotes from a state that best explains an action. Make one with ``fit``.

    Args:
        vocabulary: the words of the logs, as ``fit`` counts them.
        reader: the model of an action, given a chain.
        cue_bias: how much the prior, before any fitting, favours connecting the request's terms.

    Attributes:
        gain: what quoting gains on held-out tasks. If it does not help, every chain is empty.

    Examples:
        >>> from torchrl_actprm.data import Conversation, Episode, Message
        >>> from torchrl_actprm.evidence import EvidenceModel, as_thought
        >>> def log(n):
        ...     text = f"Box {n} holds X{n}7. Box {n + 1} holds Y{n}3. What is in box {n}?"
        ...     return Episode((Message("user", text), Message("assistant", f"X{n}7")))
        >>> model = EvidenceModel.fit(log(n) for n in range(20))
        >>> question, answer = log(90).messages
        >>> as_thought(model.chain(Conversation((question,)), answer).quotes)
        'Box 90 holds X907.'
    """

    def __init__(self, vocabulary: Vocabulary, reader: Reader, cue_bias: float = 0.0) -> None:
        self._cue_bias = cue_bias
        self._vocabulary, self._reader, self._weights = vocabulary, reader, Weights(1)
        self._prior: list[float] = []  # A copy of the weights, which the search reads faster.
        self.gain = Gain(0.0, math.inf, 0)

    @classmethod
    def fit(
        cls, episodes: Iterable[Episode], *, calls_only: bool = False, seed: int = 0
    ) -> "EvidenceModel":
        """Fit to a sample of the logs' steps, so that memory does not grow with the logs.

        Args:
            episodes: the logs. Their thoughts are ignored.
            calls_only: whether to learn only from the steps that call a tool.
            seed: decides the sample, and the tasks that are held out to measure ``gain``.

        Raises:
            ActPRMError: if there is no step to learn from.
        """
        rng = random.Random(seed)
        sample = _sample(episodes, calls_only, rng)
        tasks = list(dict.fromkeys(task for _, _, task in sample))
        held_out = set(rng.sample(tasks, int(len(tasks) * _HELD_OUT_SHARE)))
        train = [(state, action) for state, action, task in sample if task not in held_out]
        test = [(state, action) for state, action, task in sample if task in held_out]
        of_tasks = [task for _, _, task in sample if task not in held_out]
        states, actions = zip(*train, strict=True)
        vocabulary = Vocabulary.of(states, of_tasks)
        plain = cls(vocabulary, Reader(actions, of_tasks))
        if len(test) < 2:
            return plain
        plain._maximise(plain._unquoted(train), _Round())
        fits = []
        for start in _STARTS:
            model = cls(vocabulary, Reader(actions, of_tasks), start.cue_bias)
            steps = list(starmap(model._step, train + test))
            for each in start.rounds:
                model._maximise(model._marginal(steps[: len(train)], each.quote_cost), each)
            fits.append((model._marginal(steps[len(train) :], 0.0)(), model, steps, each))
            if fits[-1][0].mean() > _NEAR_CERTAIN:
                break
        quoted, model, steps, last = max(fits, key=lambda fit: fit[0].mean())
        gains = quoted - plain._unquoted(test)()
        model.gain = Gain(gains.mean().item(), gains.std().item() / len(test) ** 0.5, len(test))
        if model.gain.helps:
            model._maximise(model._marginal(steps, last.quote_cost), last)
        model._weights.frozen = model._reader.weights.frozen = True
        return model

    def chain(self, state: Conversation, action: Message) -> Chain:
        """The chain of quotes from ``state`` that is likeliest, given that ``action`` followed."""
        if not self.gain.helps:
            return Chain((), 1.0)
        graph, target = self._step(state, action)
        walks = _search(graph, target, self._prior)
        priors = [walk.log_prior - _QUOTE_COST * len(walk.hops) for walk in walks]
        likelihoods = self._reader.log_likelihoods([(graph, target, walk) for walk in walks])()
        shares = (torch.tensor(priors) + likelihoods).softmax(0).tolist()
        posteriors = defaultdict[tuple[int, ...], float](float)
        for walk, share in zip(walks, shares, strict=True):
            posteriors[walk.quoted] += share  # A move and a jump can reach the same unit.
        best = max(posteriors, key=posteriors.__getitem__)
        return Chain(tuple(graph.units[unit] for unit in best), min(1.0, posteriors[best]))

    def _step(self, state: Conversation, action: Message) -> Step:
        graph = Graph(state, self._vocabulary, self._weights, self._cue_bias)
        return graph, self._reader.target(action)

    def _unquoted(self, steps: Iterable[tuple[Conversation, Message]]) -> Callable[[], Tensor]:
        return self._reader.log_likelihoods([(*self._step(*step), Walk()) for step in steps])

    def _marginal(self, steps: Sequence[Step], quote_cost: float) -> Callable[[], Tensor]:
        """Search now, and return the steps' log-likelihoods as a function of the weights."""
        found = [_search(*step, self._prior) for step in steps]
        cases = [(*step, walk) for step, walks in zip(steps, found, strict=True) for walk in walks]
        owners = torch.repeat_interleave(torch.tensor([len(walks) for walks in found]))
        costs = torch.tensor([quote_cost * len(walk.hops) for _, _, walk in cases])
        priors = prior.log_priors([walk for _, _, walk in cases])
        reader = self._reader.log_likelihoods(cases)
        return lambda: group_logsumexp(priors(self._weights.table) + reader() - costs, owners)

    def _maximise(self, log_likelihoods: Callable[[], Tensor], penalties: _Round) -> None:
        reader = self._reader
        weights = [self._weights.table, reader.weights.table, reader.overlap, reader.gates]
        optimizer = torch.optim.LBFGS(
            [each.requires_grad_() for each in weights],
            max_iter=_ITERATIONS,
            history_size=8,
            line_search_fn="strong_wolfe",
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            squares = [each.square().sum() for each in weights]
            factors = penalties.prior_l2, penalties.words_l2, _L2, _L2
            value = sum(map(mul, factors, squares)) - log_likelihoods().sum()
            value.backward()
            return value.detach()

        optimizer.step(loss)
        for each in weights:
            each.requires_grad_(False).grad = None
        self._prior = self._weights.table[:, 0].tolist()
