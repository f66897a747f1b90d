"""Runs a function on a batch, and sums X^T X for the inputs X of each matrix in its weights.

A weight may be sliced, scanned, gathered or sharded on its way. So an array of channel numbers goes
the same way, and tells at the product which channels of which matrix have arrived.
"""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from jax_mxquant import _compat, _terminal
from jax_mxquant._arrays.quantization import dequantize
from jax_mxquant._backends import sharding
from jax_mxquant._models.following import Plan, Site
from jax_mxquant._models.interpreter import Program
from jax_mxquant._models.standins import StandIn, plain
from jax_mxquant._models.tracing import Traced
from jax_mxquant._spec.products import Axes
from jax_mxquant._spec.schemes import Shape

_LONGEST = 4  # times the median length of the tokens


@dataclasses.dataclass(frozen=True)
class Matrices:
    """A leaf as `[matrices, channels, outputs]`. The last summed axis is padded to whole blocks."""

    shape: Shape
    axes: Axes
    block_size: int

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes.batch)

    @property
    def channels(self) -> int:
        return math.prod(self._padded[axis] for axis in self.axes.summed)

    @property
    def _padded(self) -> list[int]:
        blocked = self.axes.summed[-1]
        return [n + -n % self.block_size * (axis == blocked) for axis, n in enumerate(self.shape)]

    def of(self, leaf: np.ndarray) -> np.ndarray:
        widths = [(0, padded - n) for padded, n in zip(self._padded, self.shape, strict=True)]
        return self.of_blocks(np.pad(leaf, widths))

    def of_blocks(self, scales: np.ndarray) -> np.ndarray:
        return _grouped(scales, self.axes.batch, self.axes.summed, self.axes.kept)

    def restored(self, matrices: np.ndarray, shape: Shape) -> np.ndarray:
        """Undoes `of`, which was given that shape."""
        order, blocked = self.axes.batch + self.axes.summed + self.axes.kept, self.axes.summed[-1]
        split = matrices.reshape([-1 if axis == blocked else shape[axis] for axis in order])
        return split.transpose(np.argsort(order).tolist())[tuple(map(slice, shape))]

    def numbers(self, first: int) -> np.ndarray:
        """A number for each channel of each matrix, in a shape that broadcasts to the leaf's."""
        shape = tuple(1 if axis in self.axes.kept else n for axis, n in enumerate(self.shape))
        return self.restored(first + np.arange(self.count * self.channels, dtype=np.int32), shape)


def _grouped(x: Any, *groups: Sequence[int]) -> Any:
    lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return x.transpose([axis for group in groups for axis in group]).reshape(lengths)


class Inputs(NamedTuple):
    gram: np.ndarray
    tokens: float  # for each channel, on average


def calibrate(
    traced: Traced, plan: Plan, leaves: dict[int, Matrices]
) -> dict[tuple[int, int], Inputs]:
    """The inputs of each matrix that had any, by the number of its leaf and its own."""
    sizes = [each.count * each.channels for each in leaves.values()]
    firsts = dict(zip(leaves, np.cumsum([0, *sizes]).tolist(), strict=False))
    _, constants = _compat.opened(traced.jaxpr)

    def run(constants: Any, weights: list[Any], numbers: dict[int, Any]) -> None:
        for leaf, own in numbers.items():
            weights[leaf] = _Numbered(weights[leaf], own + jnp.zeros_like(weights[leaf], jnp.int32))
        Program(traced.jaxpr, plan, recorder)(None, *weights, constants=constants)

    with _terminal.progress(desc="calibrating", unit=" products") as progress:
        recorder = _Recorder(leaves, firsts, progress)
        weights = [
            dequantize(each.value) if each.is_stored else each.value for each in traced.leaves
        ]
        jax.jit(run)(constants, weights, {i: each.numbers(firsts[i]) for i, each in leaves.items()})
        jax.effects_barrier()
    return recorder.inputs


def _capped(tokens: np.ndarray) -> np.ndarray:
    """A token with a massive activation would be served at the cost of all the others."""
    lengths = np.linalg.norm(tokens, axis=-1, keepdims=True)
    return tokens * np.minimum(_LONGEST * np.median(lengths) / lengths, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Numbered(StandIn):
    weight: Array
    numbers: Array

    def values(self) -> Array:
        return self.weight

    def moved(self, eqn: JaxprEqn, indices: list[Array]) -> list[Any]:
        weights, numbers = _compat.bind(eqn, [self.weight, *indices]), [self.numbers]
        if eqn.primitive.name == "gather":
            eqn = eqn.replace(params=eqn.params | {"fill_value": -1})
        if eqn.primitive.name != "convert_element_type":
            numbers = _compat.bind(eqn, [self.numbers, *indices])
        return list(map(_Numbered, weights, numbers))


@dataclasses.dataclass(eq=False)
class _Recorder:
    leaves: dict[int, Matrices]
    firsts: dict[int, int]
    progress: Any
    inputs: dict[tuple[int, int], Inputs] = dataclasses.field(default_factory=dict)
    lock: Any = dataclasses.field(default_factory=threading.Lock)  # Shards call from threads.

    def __call__(self, eqn: JaxprEqn, site: Site, operands: list[Any], key: Any) -> Array:
        weight, values = operands[site.side], plain(operands)
        if isinstance(weight, _Numbered) and weight.numbers.size:
            own, theirs = (site.multiplication.axes[side] for side in (1 - site.side, site.side))
            numbers, x = map(sharding.replicated, (weight.numbers, values[1 - site.side]))
            groups = (0,) if site.multiplication.is_ragged else theirs.batch
            jax.debug.callback(
                self._add,
                _grouped(numbers, groups, theirs.summed, theirs.kept)[..., 0],
                _grouped(x, own.batch, own.kept, own.summed).astype(jnp.float32),
                values[-1] if site.multiplication.is_ragged else None,
            )
        return _compat.bind(eqn, values)[0]

    def _add(self, numbers: Any, x: Any, group_sizes: Any) -> None:
        """`numbers[B, K]`, and `x[B, tokens, K]` or else B groups of its tokens."""
        numbers, x = np.asarray(numbers), np.asarray(x)
        batches = (
            list(x) if group_sizes is None else np.split(x[0], np.cumsum(np.asarray(group_sizes)))
        )
        distinct, kinds = np.unique(numbers, axis=0, return_inverse=True)
        for kind, channels in enumerate(distinct):
            tokens = np.concatenate([batches[i] for i in np.flatnonzero(kinds == kind)])
            tokens = tokens[np.isfinite(tokens).all(-1) & tokens.any(-1)]
            if len(tokens) and channels[0] >= 0:
                with np.errstate(all="ignore"):
                    tokens = _capped(tokens)
                    self._add_gram(channels, tokens.T @ tokens, len(tokens))
        self.progress.update()

    def _add_gram(self, numbers: np.ndarray, gram: np.ndarray, tokens: int) -> None:
        leaf = max(leaf for leaf, first in self.firsts.items() if first <= numbers[0])
        count = self.leaves[leaf].channels
        matrices, channels = np.divmod(numbers - self.firsts[leaf], count)
        place = leaf, int(matrices[0])
        with self.lock:
            total, seen = self.inputs.get(place) or (np.zeros((count, count), np.float32), 0)
            total[np.ix_(channels, channels)] += gram
            self.inputs[place] = Inputs(total, seen + tokens * len(channels) / count)
