"""The trainer: state, updates, evaluation, checkpoints and the loop. Internal."""
