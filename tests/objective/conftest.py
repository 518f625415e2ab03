"""These tests compile hundreds of tiny programs, so most of them skip the optimiser."""

import jax
import pytest

FLAG = "jax_disable_most_optimizations"


@pytest.fixture
def optimised():
    """Requested by tests about rounding, which depends on how XLA fuses operations."""


@pytest.fixture(autouse=True)
def quick_compilation(request):
    before = jax.config.read(FLAG)
    jax.config.update(FLAG, "optimised" not in request.fixturenames)
    yield
    jax.config.update(FLAG, before)
