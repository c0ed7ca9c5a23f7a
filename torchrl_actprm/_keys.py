"""``set_keys`` for modules and weights. TorchRL has it on losses, and ours use TorchRL's.

A part's code uses the default names. When a user has renamed entries, ``renamable`` shows it a
shallow copy of the TensorDict under the default names, and renames what it returns.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from tensordict import NestedKey, TensorDictBase, unravel_key

from torchrl_actprm._errors import ActPRMError

Method = TypeVar("Method", bound=Callable[..., Any])
# What TorchRL's own modules call these entries.
_ALIASES = {"value": "state_value", "sample_log_prob": "action_log_prob"}


def _name(key: NestedKey) -> str:
    return key if isinstance(key, str) else str(key[-1])


def _renamed(tensordict: TensorDictBase, keys: Mapping[Any, Any]) -> TensorDictBase:
    """A shallow copy with these entries renamed all at once, at the root and under ``next``."""
    copy = tensordict.copy()
    for level in (copy, copy.get("next", None)):
        if level is not None:
            entries = {new: level.get(old) for old, new in keys.items() if old in level}
            level.exclude(*keys, inplace=True)
            for key, entry in entries.items():
                level.set(key, entry)
    return copy


class Renamable:
    """Adds ``set_keys`` to a part that lists its ``in_keys`` and ``out_keys``."""

    in_keys: list[NestedKey]
    out_keys: list[NestedKey]
    _user_keys: Mapping[str, NestedKey] = {}
    _default_keys: tuple[list[NestedKey], list[NestedKey]] | None = None

    @property
    def tensor_keys(self) -> Any:
        """Each entry's present key, as an attribute that has its default name."""
        reads, writes = self._default_keys or (self.in_keys, self.out_keys)
        keys = {name: self._user_keys.get(name, name) for name in map(_name, [*reads, *writes])}
        aliases = {alias: keys[name] for alias, name in _ALIASES.items() if name in keys}
        return SimpleNamespace(**keys, **aliases)

    def set_keys(self, **keys: NestedKey | None) -> None:
        """Rename entries, at the root and under ``"next"``. ``None`` gives back the default."""
        accepted, renamed = vars(self.tensor_keys), dict(self._user_keys)
        for name, key in keys.items():
            if name not in accepted:
                raise ActPRMError(
                    f"{type(self).__name__} has no entry {name!r}; it has {', '.join(accepted)}"
                )
            name = _ALIASES.get(name, name)
            renamed[name] = name if key is None else unravel_key(key)
        self._default_keys = self._default_keys or (list(self.in_keys), list(self.out_keys))
        self._user_keys = {name: key for name, key in renamed.items() if key != name}

        def present(key: NestedKey) -> NestedKey:
            new = renamed.get(_name(key), _name(key))
            return new if isinstance(key, str) else unravel_key((*key[:-1], new))

        self.in_keys, self.out_keys = (list(map(present, side)) for side in self._default_keys)

    def _to_defaults(self) -> dict[NestedKey, NestedKey]:
        """From the user's keys to the default ones. An entry that is in the way moves aside."""
        aside: dict[NestedKey, NestedKey] = {name: f"_aside_{name}" for name in self._user_keys}
        return aside | {key: name for name, key in self._user_keys.items()}

    def with_default_keys(self, tensordict: TensorDictBase) -> TensorDictBase:
        """The TensorDict, or if entries are renamed, a shallow copy under their default names."""
        return _renamed(tensordict, self._to_defaults()) if self._user_keys else tensordict


def renamable(forward: Method) -> Method:
    """For a method that changes a TensorDict in place, or returns another one or ``None``."""

    @wraps(forward)
    def wrapper(self: Renamable, *args: Any, **kwargs: Any) -> TensorDictBase | None:
        (tensordict,) = (*args, *kwargs.values())
        result = forward(self, view := self.with_default_keys(tensordict))
        if view is tensordict or result is None:
            return result
        renamed = _renamed(result, {new: old for old, new in self._to_defaults().items()})
        if result is not view:
            return renamed
        tensordict.exclude(*set(tensordict.keys()) - set(renamed.keys()), inplace=True)
        for key in self.out_keys:
            if key in renamed:
                tensordict.set(key, renamed.get(key))
        return tensordict

    return cast(Method, wrapper)
