"""Chooses the engine's slots and KV cache for a run. They change its speed, and no token."""

from jax.sharding import Mesh

from grpo_jax.engine.recurrence import state_bytes
from grpo_jax.errors import UsageError
from grpo_jax.kernels import cache_attention, placement
from grpo_jax.kernels.matmul import SMALL_WIDTH
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.model import SamplingSizes
from grpo_jax.models.sharding import row_shards
from grpo_jax.training.config import RunConfig

_NARROW_FROM = 64  # shorter completions end before a narrower program pays for its compilation
_SPARE_STATES = 8  # recurrent states for requests that are prefilled and wait for slots


def sampling_sizes(
    config: RunConfig, a: Architecture, mesh: Mesh, dtype: str, memory: int, prompt: int
) -> SamplingSizes:
    """`memory` is what sampling may use on a device, and `prompt` the longest that is likely."""
    rollout, shards, on_cpu = config.rollout, row_shards(mesh), placement.platform(mesh) == "cpu"
    small = on_cpu and a.width < SMALL_WIDTH
    one_core = small and len(placement.cores()) == 1  # as in a sweep with a job for each core
    if small and not one_core and mesh.size == 1 and rollout.wave_size != 1:
        shards = 2  # each of two cores decodes on its own
    span, page = rollout.max_new_tokens, cache_attention.page_size(mesh)
    per_token = 2 * a.attention_layers * a.kv_heads * a.head_size * (4 if dtype == "float32" else 2)
    per_slot, memory = 12 * a.vocab_size, memory * mesh.size // shards

    # Rows are of all ages, so few are near the limit at once, unless none can stop.
    usual_row = prompt // rollout.group_size + 2 * page + span // (1 if rollout.ignore_stop else 2)
    # An episode keeps its recurrent state while it has no slot, as it does its pages.
    per_state, episodes = state_bytes(a), config.task.multi_turn
    per_row = per_slot + per_token * usual_row + per_state * (2 if episodes else 1)
    most = max(1, (memory - per_token * prompt - per_state * _SPARE_STATES) // per_row)
    cap = 256 if small else 128 if on_cpu else 512
    most = min(most, max(1, rollout.wave_size // shards) if rollout.wave_size else cap)
    batch = -(-rollout.prompts_per_step * rollout.group_size // shards)
    slots, widths = _widths(config, batch, most, small=small and not one_core, on_cpu=on_cpu)

    grows = on_cpu and not rollout.cache_tokens
    allowed = min(config.prompt.max_tokens, max(4 * prompt, 1024) if grows else a.max_positions)
    longest = min(allowed + span, a.max_positions)
    least = longest + 2 * page
    # An episode keeps its cache while it has no slot. A CPU's memory is not all ours to take.
    rows = max(*widths, 2 * batch if episodes else 0)
    states = min(rows, (1 + episodes) * max(widths)) + _SPARE_STATES if per_state else 0
    prompts = max(rows // 4, -(-batch // rollout.group_size)) if on_cpu else rows
    enough = least + prompts * prompt + rows * (span + 2 * page)
    fitting = (memory - max(widths) * per_slot - states * per_state) // per_token
    tokens = rollout.cache_tokens or min(enough, max(fitting, least * on_cpu))
    if tokens < least:
        raise UsageError(
            f"a KV cache of {max(tokens, 0):,} tokens cannot hold one rollout with its prompt. "
            f"Set rollout.cache_tokens to at least {least}, or lower rollout.max_new_tokens or "
            "prompt.max_tokens"
        )
    # A small model returns to the host less often, unless a lag keeps new requests coming.
    seldom = small and not rollout.max_lag
    return SamplingSizes(
        shards=shards,
        slots=slots,
        widths=widths,
        refill_at=1 / 2 if seldom else 1 / 4 if small else 1 / 16,
        cache_tokens=tokens // page * page,
        cache_grows=grows,
        longest=longest,
        prefill=(16, 8) if seldom else (8, 8) if on_cpu else (32, 32),
        states=states,
    )


def _widths(
    config: RunConfig, batch: int, most: int, *, small: bool, on_cpu: bool
) -> tuple[int, tuple[int, ...]]:
    """The usual number of slots for a shard's `batch` of rollouts, and every width of decoding."""
    rollout = config.rollout
    has_tail = rollout.max_new_tokens >= _NARROW_FROM and not rollout.ignore_stop
    # Half as many slots stay fuller while the longest rollouts finish.
    slots = min(most, -(-batch // 2) if rollout.max_lag or (small and has_tail) else batch)
    widths = {slots}
    if has_tail:
        widths.add(max(1, slots // 4))
    if has_tail and on_cpu and not small:  # there a vacant slot costs as much as a live one
        widths.add(max(1, slots // 2))
    if config.eval.every and most >= 4 * slots:
        widths.add(most)
    return slots, tuple(sorted(widths))
