"""The reader: how likely a chain of quotes makes an action.

An action is a *form*, such as a tool's name or a stock reply, and *values*, such as arguments,
names and numbers. The reader picks the form from the words of the whole chain. It then copies
each value from the chain, or else must spell it out.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from torchrl_actprm.data.conversation import Message, as_text
from torchrl_actprm.data.tool_calls import arguments_of
from torchrl_actprm.evidence.linear import RowSums, Weights
from torchrl_actprm.evidence.prior import START, Graph, Move, Walk
from torchrl_actprm.evidence.quotes import terms

_MAX_FORMS, _MAX_VALUES = 32, 16
_USUAL_SHARE = 0.04  # An action or a word is usual if this share of the steps have it.
_OVERLAP_BIAS = 4.0  # Before any fitting, the reader prefers the form that the last quote states.


@dataclass(frozen=True)
class Target:
    """An action as the reader sees it: its form's index, and what spelling each value costs."""

    form: int
    values: dict[str, float]
    form_terms: tuple[str, ...]


def _leaves(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return [leaf for child in children for leaf in _leaves(child)]
    return [] if value is None else [str(value)]


def _usual(found: Iterable[Iterable[Any]], tasks: Sequence[Hashable], share: float) -> list[Any]:
    """What three or more tasks and ``share`` of the steps have, the commonest first."""
    steps, tasks_with = Counter[Any](), defaultdict(set)
    for things, task in zip(found, tasks, strict=True):
        for thing in dict.fromkeys(things):
            steps[thing] += 1
            tasks_with[thing].add(task)
    frequent = (thing for thing, count in steps.most_common() if count >= share * len(tasks))
    return [thing for thing in frequent if len(tasks_with[thing]) >= 3]


class Reader:
    """The forms and the spelling of the logged ``actions``, each of which has its task."""

    def __init__(self, actions: Sequence[Message], tasks: Sequence[Hashable]) -> None:
        texts = [as_text(action) for action in actions]
        self._usual_actions = set(_usual(([text] for text in texts), tasks, _USUAL_SHARE))
        words = _usual(map(terms, texts), tasks, _USUAL_SHARE)
        self._usual_words = {word for word in words if word.isalpha()}
        forms, values = zip(*map(self._split, actions), strict=True)
        self._forms = [
            *filter(None, _usual(([form] for form in forms), tasks, 0.0)[:_MAX_FORMS]),
            (),
        ]
        # A term says more about a form if few other forms have it.
        forms_with = Counter(term for form in self._forms for term in set(form))
        self._telling = [{term: 1 / forms_with[term] for term in form} for form in self._forms]
        self._letters = Counter(letter for each in values for v in each for letter in f"{v} ")
        self.weights = Weights(len(self._forms))
        self.overlap = torch.zeros(1)
        # For each form, the logits of spelling a value, and of copying from any or the last quote.
        self.gates = torch.zeros(len(self._forms), 3)

    def _split(self, action: Message) -> tuple[tuple[str, ...], list[str]]:
        found = terms(as_text(action))
        if as_text(action) in self._usual_actions:
            return tuple(found), []
        if not action.tool_calls:
            values = [term for term in found if term not in self._usual_words]
            return tuple(term for term in found if term in self._usual_words), values
        leaves = _leaves([arguments_of(call) for call in action.tool_calls])
        return tuple(call.name for call in action.tool_calls), terms(" ".join(leaves))

    def target(self, action: Message) -> Target:
        form, values = self._split(action)
        if form not in self._forms:
            form, values = (), [*values, *form]  # An unusual form is copied or spelled as well.
        total = self._letters.total() + len(self._letters) + 30
        costs = {
            value: sum(math.log(total / (self._letters[letter] + 1)) for letter in f"{value} ")
            for value in list(dict.fromkeys(values))[:_MAX_VALUES]
        }
        return Target(self._forms.index(form), costs, form)

    def log_likelihoods(self, cases: Sequence[tuple[Graph, Target, Walk]]) -> Callable[[], Tensor]:
        """Of each case's action after its walk, as a differentiable function of the weights."""

        @cache
        def request_rows(graph: Graph) -> list[int]:
            words = ["", *map(graph.vocabulary.word, list(graph.places[START])[-16:])]
            return self.weights.rows((graph.situation, word) for word in dict.fromkeys(words))

        @cache
        def quote_rows(graph: Graph, hop: Move, depth: int) -> list[int]:
            # Where the request's terms and the link lie tells "A is above B" from "B is above A".
            places, cues = graph.places[hop.target], graph.places[START]
            sides = [(cues[term], at) for term, at in places.items() if term in cues][:2]
            sides = sides or [(depth, places[term]) for term in hop.links[:1]]
            return self.weights.rows(product(graph.words[hop.target], [None, *sides]))

        @cache
        def ending(graph: Graph, unit: int) -> tuple[list[int], list[float]]:
            places = graph.places[unit]
            words = [("last", graph.vocabulary.word(t), at) for t, at in list(places.items())[:8]]
            held = set(graph.terms[unit])
            shares = [
                sum(weight for term, weight in form.items() if term in held)
                / (sum(form.values()) or 1.0)
                for form in self._telling
            ]
            return self.weights.rows(words), shares

        bags, overlaps, sources, owners = [], [], [], []
        for index, (graph, target, walk) in enumerate(cases):
            rows: list[int] = []
            shares = [0.0] * len(self._forms)
            if walk.hops:
                rows, shares = ending(graph, walk.hops[-1].target)
            for depth, hop in enumerate(walk.hops):
                rows = rows + quote_rows(graph, hop, depth)
            bags.append(rows + request_rows(graph))
            overlaps.append(shares)
            if walk.hops and target.values:
                quoted = {term for unit in walk.quoted for term in graph.terms[unit]}
                last = set(graph.terms[walk.hops[-1].target])
                for value, cost in target.values.items():
                    copies = [
                        cost - math.log(len(each)) if value in each else -math.inf
                        for each in (quoted, last)
                    ]
                    sources.append([0.0, *copies])
                    owners.append(index)
        sums, overlap = RowSums(bags), torch.tensor(overlaps)
        forms = torch.tensor([target.form for _, target, _ in cases])
        spelling = torch.tensor([-sum(target.values.values(), 0.0) for _, target, _ in cases])
        savings, owner = torch.tensor(sources).view(-1, 3), torch.tensor(owners, dtype=torch.long)

        def evaluate() -> Tensor:
            logits = sums(self.weights.table) + (_OVERLAP_BIAS + self.overlap) * overlap
            of_forms = logits.log_softmax(1).gather(1, forms[:, None])[:, 0]
            gates = self.gates.log_softmax(1).index_select(0, forms[owner])
            return (of_forms + spelling).index_add(0, owner, (gates + savings).logsumexp(1))

        return evaluate
