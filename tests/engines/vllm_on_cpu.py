"""Lets vLLM's CUDA wheel serve on a CPU, where it lacks the compiled ops of its attention and its experts."""

from itertools import pairwise

import torch
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.attention.backends import cpu_attn

import interpreted_triton  # noqa: F401

LIBRARY = torch.library.Library("_C", "FRAGMENT")
LIBRARY.define("init_cpu_memory_env(int[] nodes) -> ()")
LIBRARY.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
# With AVX-512's bfloat16 instructions, vLLM replaces the convolution's weight by one in another order.
LIBRARY.define("causal_conv1d_weight_pack(Tensor weight) -> Tensor")
LIBRARY.impl("causal_conv1d_weight_pack", lambda weight: weight.flip(0), "CompositeExplicitAutograd")


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is [blocks, heads, tokens, size]."""
    (rows,) = torch.nonzero(slots >= 0, as_tuple=True)
    places, block_size = slots[rows].long(), key_cache.shape[2]
    for cache, new in (key_cache, key), (value_cache, value):
        cache[places // block_size, :, places % block_size] = new[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    for (begin, end), length, blocks in zip(
        pairwise(query_start_loc.tolist()), seq_lens.tolist(), block_table, strict=False
    ):
        keys, values = (
            cache[blocks.long()].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache)
        )
        seen = torch.ones(end - begin, length, dtype=torch.bool).tril(length - (end - begin))
        output[begin:end] = torch.nn.functional.scaled_dot_product_attention(
            query[begin:end].transpose(0, 1), keys, values, seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def mix_experts(output, x, inward, outward, inward_bias, outward_bias, weights, experts, *_):
    gate, up = torch.einsum("teoi,ti->teo", inward[experts], x).chunk(2, 2)
    output[:] = torch.einsum("teoi,tei,te->to", outward[experts], torch.nn.functional.silu(gate) * up, weights)


torch.cuda.Stream = torch.cpu.Stream  # Kimi's model makes one on any device.
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
cpu_moe.cpu_fused_moe = mix_experts
cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **_: None
cpu_attn.ops.cpu_attn_reshape_and_cache = store
cpu_attn.ops.cpu_attention_with_kv_cache = attend
