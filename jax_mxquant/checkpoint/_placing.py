"""Which region of an array each device of this process gets, and how those become one array."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jax_mxquant._spec.schemes import Blocks, Shape
from jax_mxquant.checkpoint._reading import Region, whole


class Placement(NamedTuple):
    sharding: Sharding | None
    regions: dict[Region, list[Any]]  # Devices with the same region share one read.

    @classmethod
    def of(cls, name: str, shape: Shape, sharding: Any, blocks: Blocks | None) -> "Placement":
        if sharding is None:
            return cls(None, {whole(shape): []})
        if not isinstance(sharding, Sharding):
            raise TypeError(
                f"sharding must return a jax.sharding.Sharding or None; got {sharding!r} for "
                f"{name!r}"
            )
        try:
            if isinstance(sharding, NamedSharding) and len(sharding.spec) > len(shape):
                raise ValueError(f"{sharding.spec} has too many axes")
            part = sharding.shard_shape(shape)
        except ValueError as error:
            raise ValueError(f"sharding does not fit {name!r}, of shape {shape}: {error}") from None
        for axis in blocks.axes if blocks else ():
            if blocks and part[axis] != shape[axis] and part[axis] % blocks.size:
                raise ValueError(
                    f"sharding would cut a block of {name!r}: its axis {axis} of {shape[axis]} is "
                    f"split into parts of {part[axis]}, which is no multiple of {blocks.size}"
                )
        regions: dict[Region, list[Any]] = {}
        for device, index in sharding.addressable_devices_indices_map(shape).items():
            regions.setdefault(_region(index, shape), []).append(device)
        return cls(sharding, regions)

    def put(self, type: Any, pieces: Sequence[np.ndarray]) -> jax.Array:
        """A leaf with the shape and dtype of `type`, from its piece for each region."""
        if self.sharding is None:
            return jax.device_put(pieces[0])
        indices = self.sharding.addressable_devices_indices_map(type.shape)
        by_region = {
            _region(indices[devices[0]], type.shape): piece
            for piece, devices in zip(pieces, self.regions.values(), strict=True)
        }
        return jax.make_array_from_callback(
            type.shape,
            self.sharding,
            lambda index: by_region[_region(index, type.shape)],
            type.dtype,
        )

    def whole_rows(self, rank: int) -> "Placement":
        """For a leaf with one number for each row."""
        if not isinstance(self.sharding, NamedSharding):
            return self
        spec = PartitionSpec(*self.sharding.spec[: rank - 1])
        return self._replace(sharding=self.sharding.update(spec=spec))


def _region(index: Any, shape: Shape) -> Region:
    return tuple(range(length)[each] for length, each in zip(shape, index, strict=True))
