"""What a backend other than pure JAX provides."""

from typing import Any, NamedTuple, Protocol

from jax import Array

from jax_mxquant._backends.matrices import Side
from jax_mxquant._compat import Target
from jax_mxquant._spec.formats import Format
from jax_mxquant._spec.products import Dot


class Obstacle(NamedTuple):
    reason: str
    is_curable: bool = False  # by installing something, which is worth a warning


class Multiplier(Protocol):
    """A matrix unit that reads MX operands."""

    @property
    def automatic(self) -> bool:
        """Whether `backend=None` may choose it."""

    @property
    def is_custom_call(self) -> bool:
        """If so, it is bound by its kernel's `obstacle`, and by name it runs or raises."""

    @property
    def takes_pairs(self) -> bool:
        """Whether it wants scales in the operators' layout."""

    def refusal(self, request: Dot, sides: tuple[Side, Side], target: Target) -> str | None:
        """Why it cannot do a product whose operands are matrices, if it cannot."""

    def multiply(self, request: Dot, target: Target, lhs: Any, rhs: Any) -> Array:
        """Traces a product on one device, of operands that have been quantized."""


class Kernel(Protocol):
    """It does `Quantize` and `RoundTrip`."""

    @property
    def multiplier(self) -> Multiplier:
        """That of its platform."""

    @property
    def platforms(self) -> tuple[str, ...]:
        """Where it runs."""

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats that it takes."""

    @property
    def automatic(self) -> bool:
        """Whether `backend=None` may choose it."""

    def obstacle(self, target: Target) -> Obstacle | None:
        """Why it can run nothing at all there, if it cannot."""

    def refusal(self, request: Any, x: Any) -> str | None:
        """Why it cannot do a request on this device's part of x, if it cannot."""

    def run(self, request: Any, x: Any, seeds: Any) -> Any:
        """Traces the request."""
