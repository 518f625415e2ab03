import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from scipy.special import softmax

from grpo_jax.kernels import cache_attention, gpu_decoding, matmul, placement
from tests.support import assert_trees_close, mesh_of

LAYERS, BLOCKS, GROUP, KV_HEADS, SIZE = 2, 2, 3, 2, 64
PROMPT_LENGTH = np.array([8, 3])


def plain(q, own, prompt_cache, cache, length):
    """One softmax for each row and head, over exactly the keys that it sees."""
    out, length = np.zeros(q.shape), np.broadcast_to(length, (BLOCKS, GROUP))
    for b, g, head in np.ndindex(q.shape[:3]):
        k = head * KV_HEADS // q.shape[2]
        keys, values = (
            np.vstack(
                [prompt[b, k, : PROMPT_LENGTH[b]], past[b, g, k, : length[b, g]], new[b, g, k]]
            )
            for prompt, past, new in zip(prompt_cache, cache, own, strict=True)
        )
        out[b, g, head] = softmax(keys @ q[b, g, head]) @ values
    return out


@pytest.mark.parametrize(
    ("kernel", "dtype", "tolerance"),
    [("portable", "float32", 2e-5), ("portable", "bfloat16", 0.02), ("cudnn", "bfloat16", 0.02)],
)
@pytest.mark.parametrize("span", [8, 128])
def test_attention_over_a_cache_equals_a_plain_softmax(kernel, dtype, tolerance, span, monkeypatch):
    if kernel == "cudnn" and jax.default_backend() != "gpu":
        monkeypatch.setattr(placement, "platform", lambda mesh: "gpu")
        monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))
    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype="f")
    q = normal((BLOCKS, GROUP, 3 * KV_HEADS, SIZE)) / 4
    own = normal((2, BLOCKS, GROUP, KV_HEADS, SIZE))
    prompt_cache = normal((2, LAYERS, BLOCKS, KV_HEADS, 8, SIZE))
    cache = normal((2, LAYERS, BLOCKS, GROUP, KV_HEADS, span, SIZE))
    prompts, rows = (tuple(matmul.stored(jnp.array(x), dtype)) for x in (prompt_cache, cache))
    attend = jax.jit(
        functools.partial(cache_attention.attend, kernel=kernel, dtype=dtype, mesh=mesh_of())
    )
    for length in (0, span // 2 + 1, [[0, 1, span - 1], [5, span // 2, 2]]):
        context = cache_attention.Context(prompts, PROMPT_LENGTH, rows, jnp.array(length))
        expected = plain(q, own, prompt_cache[:, 1], cache[:, 1], length)
        assert_trees_close(attend(q, *own, 1, context=context), expected, tolerance)


def test_the_gpu_kernel_lowers_to_one_call_with_no_loop_for_the_host():
    shape = jax.ShapeDtypeStruct
    q, new = shape((2, 3, 4, 5, 128), "f"), shape((2, 3, 4, 128), "f")
    prompts, rows = (shape((6, 2, *axes, 128), "uint16") for axes in [(4, 24), (3, 4, 4096)])
    context = (prompts,) * 2, shape((2,), "i"), (rows,) * 2, shape((2, 3), "i")
    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        traced = jax.jit(gpu_decoding.attend).trace(q, new, new, 1, *context)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert (text.count("stablehlo.custom_call"), text.count("stablehlo.while")) == (1, 0)


@pytest.mark.parametrize("at", [2, [[0, 3, 1]]])
def test_an_entry_is_written_at_its_rows_position(at):
    entry = np.arange(1.0, 49, dtype="f").reshape(2, 1, 3, 2, 4)
    cache = cache_attention.written(jnp.zeros((2, 1, 3, 2, 5, 4)), entry, jnp.array(at))
    here = np.arange(5) == np.broadcast_to(at, (1, 3))[..., None]
    np.testing.assert_array_equal(cache, entry[..., None, :] * here[:, :, None, :, None])
