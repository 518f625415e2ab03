"""`python -m grpo_jax` is `grpo-jax`."""

import sys

from grpo_jax.cli.main import main

sys.exit(main())
