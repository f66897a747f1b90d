import jax
import pytest

from jax_mxquant._backends.xla import fusion
from jax_mxquant._backends.xla.dot import chunked, matvec, ragged


@pytest.fixture(scope="module")
def small_chunks():
    """Sends small weights down the paths of large ones."""
    with pytest.MonkeyPatch.context() as patch:
        for module in (chunked, ragged):
            patch.setattr(module, "CHUNK", 2**12)
        patch.setattr(chunked, "_NARROWEST", 64)
        patch.setattr(fusion, "WORTH_A_BRANCH", 2**10)
        patch.setattr(matvec, "_SMALLEST", 2**10)
        patch.setattr(matvec, "_MOST_BYTES", 2**13)
        patch.setattr(ragged, "_SMALL", 0)
        patch.setattr(ragged, "_HEIGHTS", (4, 16, 32))
        jax.clear_caches()
        yield
    jax.clear_caches()
