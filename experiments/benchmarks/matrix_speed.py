"""Prints, as JSON, the FLOP/s of XLA's large matrix products: python matrix_speed.py [SIZE]"""

import json
import sys
import time

import jax
import jax.numpy as jnp

from grpo_jax import runtime


def speed(dtype: str, size: int) -> float:
    """The best of twenty products with float32 results."""
    product = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32))
    a, b = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    seconds = []
    for _ in range(20):
        started = time.perf_counter()
        product(a, b).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


if __name__ == "__main__":
    runtime.tune_process()
    size = int(sys.argv[1]) if sys.argv[1:] else 2048
    print(json.dumps({dtype: speed(dtype, size) for dtype in ("float32", "bfloat16")}))
