"""What a backend other than pure JAX provides, and what it is told."""

from typing import NamedTuple, Protocol

from jax import Array
from jax.core import ShapedArray

from jax_mxquant.task import Task


class Target(NamedTuple):
    """What a program is being lowered for."""

    platforms: tuple[str, ...]
    partitioned: bool = False  # whether XLA may still cut the call up over devices
    for_export: bool = False


class Kernel(Protocol):
    @property
    def platforms(self) -> tuple[str, ...]:
        """Where it runs."""

    @property
    def automatic(self) -> bool:
        """Whether `backend=None` may choose it."""

    def refusal(self, task: Task, x: ShapedArray) -> str | None:
        """Why it cannot do the task on this device's part of x, if it cannot."""

    def run(self, task: Task, x: Array, seeds: Array | None) -> list[Array]:
        """Traces the task."""
