"""What a backend other than pure JAX provides."""

from typing import Any, NamedTuple, Protocol

from jax_mxquant._compat import Target
from jax_mxquant._spec.formats import Format


class Obstacle(NamedTuple):
    reason: str
    is_curable: bool = False  # by installing something, which is worth a warning


class Kernel(Protocol):
    @property
    def platforms(self) -> tuple[str, ...]:
        """Where it runs."""

    @property
    def requests(self) -> tuple[type, ...]:
        """The kinds of request that it takes."""

    @property
    def formats(self) -> tuple[Format, ...]:
        """The formats that it takes."""

    @property
    def automatic(self) -> bool:
        """Whether `backend=None` may choose it."""

    def obstacle(self, target: Target) -> Obstacle | None:
        """Why it can run nothing at all there, if it cannot."""

    def refusal(self, request: Any, x: Any) -> str | None:
        """Why it cannot do a request of those kinds on this device's part of x, if it cannot."""

    def run(self, request: Any, x: Any, seeds: Any) -> Any:
        """Traces the request."""
