"""What the tests of `deltarelay plan`'s times share."""

import json
from itertools import accumulate
from pathlib import Path

from deltarelay import _native
from deltarelay._cli.configuration import settings_of

ROOT = Path(__file__).parents[2]
QWEN_9B = ROOT / "benchmarks/qwen3_5_9b.json"
KIMI = {  # As its publisher spells the keys.
    "model_type": "kimi_linear",
    "vocab_size": 163840,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_experts": 256,
    "num_experts_per_token": 8,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "linear_attn_config": {"num_heads": 32, "head_dim": 128, "kda_layers": [1, 2, 3], "full_attn_layers": [4]},
}


def qwen(**changes):
    return json.loads(QWEN_9B.read_text())["text_config"] | changes


def links(latency, bandwidth):
    costs = _native.Costs()
    for wire in (costs.inside_node, costs.between_nodes):
        wire.latency_seconds, wire.bytes_per_second = latency, bandwidth
    return costs


def attention(lengths, sizes, ranks=1, method="auto", degree=1, window=None, layout="contiguous", **options):
    return _native.attention_forecast(
        [0, *accumulate(lengths)], ranks, layout, method, degree, sizes, window, **options
    )


def step(config, lengths, ranks=1, checkpointing="low_memory", frozen=False, degree=1, costs=None):
    boundaries, settings = [0, *accumulate(lengths)], settings_of(config)
    return _native.step_forecast(
        boundaries, ranks, "contiguous", degree, settings, checkpointing, frozen, costs or _native.Costs()
    )


def parts(*given, **options):
    return {part.name: part.seconds for part in step(*given, **options).parts}
