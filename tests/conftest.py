"""Tests run on four simulated CPU devices, with libraries' cloud look-ups turned off.

With JAX_PLATFORMS=cuda they run on the GPUs, and those that need more devices are skipped.
"""

import atexit
import os
import re
import shutil
import sys
import tempfile
from unittest import mock

import pytest
from hypothesis import settings

from grpo_jax import runtime
from grpo_jax.errors import UsageError

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
if os.environ["JAX_PLATFORMS"] != "cpu":
    # Workers share the GPU. Tests that compare runs bit for bit need the same kernels each time.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
os.environ.update(
    TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline"
)
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    # Workers and the commands that tests start share what they compile, until the run ends.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache = tempfile.mkdtemp(prefix="grpo-jax-tests-")
    atexit.register(shutil.rmtree, cache, ignore_errors=True)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling is most of their time
runtime.tune_compiler()  # as the commands do, whose results tests compare bit for bit

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def optimised(monkeypatch):
    """XLA's optimisations, for tests of rounding and those that compute more than they compile."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Makes room between modules, since within one it would upset the counts of compilations."""
    runtime.make_room_for_programs()
    with mock.patch.object(runtime, "_MOST_MAPS", 55_000):
        yield


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files in a new working directory. With `restart`, Python forgets those it imported."""
    monkeypatch.chdir(tmp_path)
    # Python remembers where "." led, so that too would find an earlier test's files.
    others = [p for p in sys.path if os.path.isabs(p) and str(tmp_path.parent) not in p]
    monkeypatch.setattr(sys, "path", others)

    def write(files, *, restart=False):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        for name, module in list(sys.modules.items()) if restart else ():
            if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
                del sys.modules[name]

    yield write
    write({}, restart=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("four_cpus") and os.environ["JAX_PLATFORMS"] != "cpu":
        pytest.skip("needs the four CPU devices")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except UsageError as error:
        if re.search(r"does not fit the [123] available device", str(error)):
            pytest.skip("needs four devices")
        raise
