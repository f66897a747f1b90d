"""What takes a weight's place while a jaxpr runs."""

import abc
from collections.abc import Sequence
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

    def scannable(self) -> Any:
        """Itself, or something else for the same values, whose leaves can be scanned."""
        return self

    def cut(self, placed: NamedSharding) -> tuple[Any, Any]:
        """The same for `shard_map`, with its specs."""
        return self, placed.spec


def plain(values: Sequence[Any]) -> list[Any]:
    return [each.values() if isinstance(each, StandIn) else each for each in values]
