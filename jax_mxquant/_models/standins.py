"""What takes a weight's place while a jaxpr runs."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding


class StandIn(abc.ABC):
    """A pytree that goes with a weight to its products, and gives its values for other uses."""

    @abc.abstractmethod
    def values(self) -> Array: ...

    @abc.abstractmethod
    def moved(self, eqn: JaxprEqn, indices: list[Array]) -> list[Any] | None:
        """The results of an equation that copies or rearranges it, or None if it needs values."""

    def scanned(self) -> tuple[Any, Callable[[Any, Array], Any]]:
        """What `scan` is to slice, and how a slice and its number give that step's value."""
        return scanned(self)

    def cut(self, placed: NamedSharding) -> tuple[Any, Any]:
        """The same for `shard_map`, with its specs."""
        return self, placed.spec


def scanned(value: Any) -> tuple[Any, Callable[[Any, Array], Any]]:
    return value, lambda own, _: own


def plain(values: Sequence[Any]) -> list[Any]:
    return [each.values() if isinstance(each, StandIn) else each for each in values]
