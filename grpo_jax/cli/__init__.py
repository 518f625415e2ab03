"""The `grpo-jax` command. Each subcommand's module has `HELP`, `configure` and `run`."""
