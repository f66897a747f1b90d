"""What a backend other than pure JAX provides."""

from typing import Any, Protocol

from jax_mxquant._spec.formats import Format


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

    def refusal(self, request: Any, x: Any) -> str | None:
        """Why it cannot do a request of those kinds on this device's part of x, if it cannot."""

    def run(self, request: Any, x: Any, seeds: Any) -> Any:
        """Traces the request."""
