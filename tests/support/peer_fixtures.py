"""The fixture of the tests of the JAX peer, which load this as a plugin."""

import pytest


@pytest.fixture
def peer():
    jax = pytest.importorskip("jax")
    pytest.importorskip("optax")
    from benchmarks import jax_peer

    jax.config.update("jax_disable_most_optimizations", True)  # compiling takes far longer than these sizes take to run
    with jax.default_device(jax.devices("cpu")[0]):  # a GPU's float32 products are less exact
        yield jax_peer
