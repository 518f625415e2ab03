"""What a run stores, and the only code that knows those formats. No JAX. Internal."""
