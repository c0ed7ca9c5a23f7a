"""A constraint on decoding, given as data, so that sampling and scoring apply the same one."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchrl_actprm.data.reply import Tokens


@dataclass(frozen=True)
class Constraint:
    """Allows one of some token sequences, then any number of others, and then an ending.

    Args:
        first: the sequences that may come first.
        later: those that may follow.
        end: the sequence that ends it.

    Examples:
        >>> from torchrl_actprm.lm import Constraint
        >>> Constraint(first=((1, 2), (3,)), later=((4, 5),), end=(9,)).allowed([1, 2])
        [(1, 3), (2,), (4, 9)]
    """

    first: tuple[Tokens, ...]
    later: tuple[Tokens, ...]
    end: Tokens

    def allowed(self, tokens: Sequence[int]) -> list[Tokens]:
        """The tokens that were allowed in place of each of ``tokens``, and then the next ones."""
        rests, found = set(self.first), []
        for token in (*tokens, None):
            if () in rests:  # A sequence is complete, though a longer one may go on.
                rests = rests - {()} | {*self.later, self.end}
            found.append(tuple(sorted({rest[0] for rest in rests})))
            rests = {rest[1:] for rest in rests if rest[0] == token}
        return found
