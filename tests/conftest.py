"""Every test runs on four simulated CPU devices, with libraries' cloud look-ups turned off."""

import atexit
import os
import shutil
import tempfile

from hypothesis import settings

from grpo_jax import runtime

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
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
