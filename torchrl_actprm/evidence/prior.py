"""The prior over chains: a walk over a state's units, which never sees the action.

From the request, and then from each quote, the walk stops, moves to a unit that shares a term or
lies nearby, or jumps to any unit. Each choice is a softmax, so the prior sums to at most one, and
it favours the order in which a model that writes from left to right can find the quotes.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from torchrl_actprm.data.conversation import Conversation, as_text, task_length
from torchrl_actprm.evidence.linear import Numbering, RowSums, Weights, group_logsumexp
from torchrl_actprm.evidence.quotes import terms, units

START, JUMP, STOP = -1, -2, -3  # The nodes of the walk that are no units.
_MAX_UNITS = 2000  # Older units are not quoted.
_MAX_LINKS, _NEWEST, _NEIGHBOURS, _MAX_WORDS = 20, 10, 2, 6
_LINK_BIAS = 4.0  # Before any fitting, the walk prefers units that share a term.


@dataclass(frozen=True)
class Vocabulary:
    """The terms that get weights of their own, and those that are too common to link units."""

    known: frozenset[str]
    common: frozenset[str]

    @classmethod
    def of(cls, states: Sequence[Conversation], tasks: Sequence[Hashable]) -> "Vocabulary":
        tasks_with, units_with, count = defaultdict(set), Counter[str](), 0
        for state, task in zip(states, tasks, strict=True):
            for unit in units(state)[-_MAX_UNITS:]:
                count += 1
                for term in set(terms(unit.text)):
                    tasks_with[term].add(task)
                    units_with[term] += 1
        least = max(3, len(set(tasks)) // 50)
        known = frozenset(term for term, found in tasks_with.items() if len(found) >= least)
        return cls(known, frozenset(term for term in known if units_with[term] > count / 2))

    def stem(self, term: str) -> str:
        """A known word that the term only adds an ending to, as "cats" does, or else the term."""
        stems = (term[:-cut] for cut in (1, 2) if len(term) - cut >= 3 and term.isalpha())
        return next((stem for stem in stems if stem in self.known), term)

    def word(self, term: str) -> str:
        """The term itself if it is known, and otherwise its kind."""
        return term if term in self.known else "<word>" if term.isalpha() else "<code>"


@dataclass(eq=False)
class Move:
    """A way on from a node: its features, and the terms that link it to its target."""

    target: int
    rows: list[int]
    bias: float = 0.0
    links: tuple[str, ...] = ()


@dataclass(eq=False)
class Choice:
    """The moves that are open after some quotes, each with features that depend on those quotes."""

    moves: list[Move]
    rows: list[list[int]]


@dataclass(frozen=True)
class Walk:
    """The moves that reached each quote, and every choice made, with the index of its move."""

    hops: tuple[Move, ...] = ()
    picks: tuple[tuple[Choice, int], ...] = ()
    log_prior: float = 0.0

    @property
    def quoted(self) -> tuple[int, ...]:
        return tuple(hop.target for hop in self.hops)

    def then(self, choice: Choice, index: int, log_prob: float) -> "Walk":
        move = choice.moves[index]
        hops = (*self.hops, move) if move.target >= 0 else self.hops
        return Walk(hops, (*self.picks, (choice, index)), self.log_prior + log_prob)


class Graph:
    """The units of one state, and the moves between them, which are built as they are needed.

    ``cue_bias`` favours, before any fitting, a link that reaches another term of the request.
    """

    def __init__(
        self, state: Conversation, vocabulary: Vocabulary, weights: Weights, cue_bias: float = 0.0
    ) -> None:
        self._cue_bias = cue_bias
        self.state, self.vocabulary, self._weights = state, vocabulary, weights
        self.units = units(state)[-_MAX_UNITS:]
        spelt = [terms(unit.text) for unit in self.units]
        self.places = {index: self._places(each) for index, each in enumerate(spelt)}
        self.terms = [list(dict.fromkeys([*each, *map(vocabulary.stem, each)])) for each in spelt]
        self._holders = defaultdict(list)
        for index, places in self.places.items():
            for term in places:
                self._holders[term].append(index)
        acted = [message for message in state.messages if message.role == "assistant"][-1:]
        called = tuple(call.name for message in acted for call in message.tool_calls)
        self.situation = (*(message.role for message in acted + list(state.messages[-1:])), *called)
        # The walk starts from the task, the last action and the latest request.
        asked = [index for index, message in enumerate(state.messages) if message.role == "user"]
        self._request = self._request_in(asked[-1] if asked else -1)
        task = self._request_in(task_length(state.messages) - 1)
        cues = {
            "task": [term for index in task for term in self.terms[index]],
            "action": [term for action in acted for term in terms(as_text(action))[-_MAX_WORDS:]],
            "request": [term for index in self._request for term in self.terms[index]],
        }
        self.places[START] = {}
        for name, cue in cues.items():
            self.places[START] |= {t: (name, at) for t, at in self._places(cue[::-1]).items()}
        self.words = {
            node: list(dict.fromkeys(map(vocabulary.word, places)))[:_MAX_WORDS]
            for node, places in self.places.items()
        }
        self._moves: dict[int, list[Move]] = {}
        jumps = [Move(index, self._jump_rows(index)) for index in range(len(self.units))]
        self.jumps = Choice(jumps, [[]] * len(jumps))

    def _places(self, found: list[str]) -> dict[str, Hashable]:
        """The position of each term that can link."""
        common, found = self.vocabulary.common, list(map(self.vocabulary.stem, found))
        return {term: min(found.index(term), 8) for term in found if term not in common}

    def _request_in(self, message: int) -> list[int]:
        """A message's last question, or else its last unit. It is empty if there is neither."""
        inside = [index for index, unit in enumerate(self.units) if unit.message == message]
        return ([i for i in inside if self.units[i].text[-1] in "?\uff1f\u061f"] or inside)[-1:]

    def _whereabouts(self, index: int) -> tuple[str, int, bool]:
        message = self.units[index].message
        age = (len(self.state.messages) - 1 - message).bit_length()
        return self.state.messages[message].role, age, index in self._request

    def _jump_rows(self, index: int) -> list[int]:
        where = self._whereabouts(index)
        features: list[Hashable] = [("jump", where), ("jump", where, self.situation)]
        return self._weights.rows(features + [("jump", word) for word in self.words[index]])

    def _cues_in(self, index: int, links: Sequence[str] = ()) -> list[Hashable]:
        cues = self.places[START]
        return [cues[term] for term in self.places[index] if term in cues and term not in links]

    def _move(self, source: int, target: int, links: tuple[str, ...]) -> Move:
        kind = (source == START, bool(links))
        here, there = self.words[source], self.words[target]
        order = "first" if source == START else "forward" if target > source else "back"
        features: list[Hashable] = [("to", kind, self._whereabouts(target)), (order, kind)]
        features += [("to", kind, word) for word in there]
        features += [("cue", kind, cue) for cue in self._cues_in(target, links)]
        if source == START:
            features += [("to", self.situation, word) for word in there]
        elif abs(target - source) <= _NEIGHBOURS:
            features.append(("beside", target - source))
        if not links:
            # Pairs of words learn links that share no term, as between "goose" and "geese".
            features += [("pair", *pair) for pair in product(here[:4], there[:4])]
            return Move(target, self._weights.rows(features))
        rarest = min(links, key=lambda term: len(self._holders[term]))
        others = [index for index in self._holders[rarest] if index not in (source, *self._request)]
        newer = sum(index > target and (order != "back" or index < source) for index in others)
        features += [("newer", order)] * min(newer, 8) + [("links", kind, min(len(links), 4))]
        features += [(order, word) for word in here]
        for term in links[:3]:
            places = self.places[source][term], self.places[target][term]
            features += [("link", kind, self.vocabulary.word(term)), ("link", *places)]
            features += [("from", places[0]), ("at", kind, places[1])]
        bias = _LINK_BIAS - math.log(max(1, len(others)))
        if source != START and target not in self._request:
            reached = self.places[START].keys() & self.places[target].keys()
            bias += self._cue_bias * bool(reached - self.places[source].keys())
        if target in self._request and source == START:
            bias = _LINK_BIAS - 1  # The request shares its terms with itself, which is no link.
        return Move(target, self._weights.rows(features), bias, links)

    def moves(self, source: int) -> list[Move]:
        if source not in self._moves:
            links = defaultdict[int, tuple[str, ...]](tuple)
            for term in sorted(self.places[source], key=lambda term: len(self._holders[term])):
                for target in self._holders[term][: -_MAX_LINKS - 1 : -1]:
                    links[target] += (term,)
            everything = range(len(self.units))
            beside = everything[max(0, source - _NEIGHBOURS) : source + _NEIGHBOURS + 1]
            targets = {*list(links)[:_MAX_LINKS], *everything[-_NEWEST:], *beside} - {source}
            ending: list[Hashable] = [("stop", source == START, w) for w in self.words[source]]
            if source != START:
                ending += [("stop", cue) for cue in self._cues_in(source)]
            self._moves[source] = [
                Move(STOP, self._weights.rows(ending), _LINK_BIAS - 1),
                Move(JUMP, []),
                *(self._move(source, target, links[target]) for target in sorted(targets)),
            ]
        return self._moves[source]

    def choice(self, walk: Walk) -> Choice:
        """What can follow ``walk``. The first move stops, and the second jumps."""
        quoted, used = walk.quoted, {term for hop in walk.hops for term in hop.links}
        moves = [m for m in self.moves(quoted[-1] if quoted else START) if m.target not in quoted]
        rows: dict[object, list[int]] = {}
        for kind in (STOP, JUMP, "near", "new link", "old link"):
            features = [(kind,), (kind, len(quoted)), (kind, len(quoted), self.situation)]
            rows[kind] = self._weights.rows(features)
        kinds = [
            "near" if not move.links else "old link" if used >= {*move.links} else "new link"
            for move in moves[2:]
        ]
        return Choice(moves, [rows[kind] for kind in (STOP, JUMP, *kinds)])


def log_probs(choice: Choice, weights: Sequence[float]) -> list[float]:
    """Of each move of ``choice``. Rows past the end of ``weights`` are new, and weigh nothing."""
    size = len(weights)
    scores = [
        move.bias + sum([weights[row] for row in move.rows + rows if row < size])
        for move, rows in zip(choice.moves, choice.rows, strict=True)
    ]
    top = max(scores, default=0.0)
    total = top + math.log(sum(math.exp(score - top) for score in scores) or 1.0)
    return [score - total for score in scores]


def log_priors(walks: Sequence[Walk]) -> Callable[[Tensor], Tensor]:
    """The log-prior of each walk, as a differentiable function of the table of weights."""
    choices = list(dict.fromkeys(choice for walk in walks for choice, _ in walk.picks))
    sizes = torch.tensor([len(choice.moves) for choice in choices])
    first = dict(zip(choices, (sizes.cumsum(0) - sizes).tolist(), strict=True))
    owners, moves = torch.repeat_interleave(sizes), Numbering()
    options = RowSums([[moves[move]] for choice in choices for move in choice.moves])
    distinct = list(dict.fromkeys(move for choice in choices for move in choice.moves))
    of_moves = RowSums([move.rows for move in distinct])
    biases = torch.tensor([[move.bias] for move in distinct])
    of_history = RowSums([rows for choice in choices for rows in choice.rows])
    picked = RowSums([[first[choice] + index for choice, index in walk.picks] for walk in walks])

    def evaluate(table: Tensor) -> Tensor:
        scores = (options(of_moves(table) + biases) + of_history(table))[:, 0]
        scores = scores - group_logsumexp(scores, owners).index_select(0, owners)
        return picked(scores[:, None])[:, 0]

    return evaluate
