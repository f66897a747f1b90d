import jax
import pytest

from backends.ascend import double
from jax_mxquant._backends import choice


@pytest.fixture
def device(cann):
    """The double as it starts. Nothing may leak."""
    cann.reset()
    assert double.BY_NAME.obstacle(None) is None
    cann.reset()
    yield cann
    counts = [cann[name] for name in ("tensors", "executors", "misuses")]
    cann.reset()
    assert counts == [0, 0, 0]


@pytest.fixture
def as_ascend(device, monkeypatch):
    """Makes this an Ascend machine, on which `backend=None` chooses the double."""
    monkeypatch.setitem(choice.KERNELS, "ascend", double.AUTOMATIC)
    jax.clear_caches()  # They hold programs for which the other choice was made.
    yield device
    jax.clear_caches()
