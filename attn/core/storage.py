"""Which objects go into files. Whatever is stored must open in every later release, so the rest refuse."""

import copy
from typing import Any, ClassVar, NoReturn

import torch


def publish(module: str, *classes: type) -> None:
    """Makes pickles name the public `module`, so that private files are free to move, and `torch.load` trust them."""
    for cls in classes:
        cls.__module__ = module
    torch.serialization.add_safe_globals(list(classes))


class Unstorable:
    """Refuses `pickle` and `torch.save`. `copy` would go the same way, so it is given its own."""

    _WHY_UNSTORABLE: ClassVar[str]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or saved: {self._WHY_UNSTORABLE}")

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
