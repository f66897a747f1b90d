"""The power of weights, and of their errors, in a form that adds up over a model."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Power(NamedTuple):
    signal: float = 0.0
    noise: float = 0.0

    def plus(self, other: "Power") -> "Power":
        return Power(self.signal + other.signal, self.noise + other.noise)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.signal + self.noise)

    @property
    def sqnr_db(self) -> float:
        return 10 * math.log10(self.signal / self.noise) if self.noise else math.inf


@jax.jit
def _rows(x: jax.Array, restored: jax.Array) -> tuple[jax.Array, ...]:
    """Each row's peak, and its sums of squares over that, since squares would leave float32."""
    x, restored = x.astype(jnp.float32), restored.astype(jnp.float32)
    peak = jnp.clip(jnp.abs(x).max(-1, keepdims=True), 2.0**-126, 2.0**126)
    return peak[..., 0], *(jnp.square(each / peak).sum(-1) for each in (x, x - restored))


def powers(x: jax.Array, restored: jax.Array, spans: list[slice]) -> list[Power]:
    """One for each span of the first axis."""
    peak, signal, noise = (np.asarray(each, np.float64) for each in _rows(x, restored))
    with np.errstate(invalid="ignore"):
        signal, noise = signal * peak**2, noise * peak**2
    return [Power(float(signal[span].sum()), float(noise[span].sum())) for span in spans]


def decibels(sqnr_db: float | None) -> str:
    return "n/a" if sqnr_db is None else f"{sqnr_db:.2f} dB"
