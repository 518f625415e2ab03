"""Every test runs on four simulated CPU devices, with libraries' cloud look-ups turned off."""

import os

from hypothesis import settings

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.update(
    TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1", WANDB_MODE="offline"
)

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")
