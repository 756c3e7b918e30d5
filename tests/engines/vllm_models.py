"""Tiny models of transformers, which are the reference, and vLLM engines that serve them."""

import gc
from contextlib import contextmanager

import torch
import transformers
import vllm
from safetensors.torch import load_file, save_file

import vllm_on_cpu  # noqa: F401

VOCABULARY = 5  # So few that drafts from n-grams are often right.
BLOCK = 64
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_QWEN = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_SIZES = {
    "Qwen3_5": _QWEN,
    "Qwen3Next": _QWEN
    | {
        "mlp_only_layers": [0, 1],
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    },
    # vLLM has Kimi's latent attention only for GPUs.
    "KimiLinear": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "linear_attn_config": {
            "kda_layers": [1, 2],
            "full_attn_layers": [],
            "num_heads": 2,
            "head_dim": 16,
            "short_conv_kernel_size": 4,
        },
    },
}


def save_model(family, folder):
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = model_class(model_class.config_class(**_SHARED | _SIZES[family])).eval()
    for name, parameter in model.named_parameters():  # Fast decay would hide a lost state.
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.uniform_(-3.5, -2.5)
    model.save_pretrained(folder)
    if family == "KimiLinear":  # transformers names its dense layers as it does the experts.
        file = folder / "model.safetensors"
        save_file({name.replace("block_sparse_moe", "mlp"): x.clone() for name, x in load_file(file).items()}, file)
    # vLLM would start another process to inspect a class that it has not imported.
    name = model_class.__name__
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    return model


@contextmanager
def engine(folder, **options):
    settings = {
        "additional_config": {"deltarelay": True},
        "block_size": BLOCK,
        "compilation_config": {"custom_ops": ["none"]},
        "disable_log_stats": False,
        "distributed_executor_backend": "uni",
        "dtype": "float32",
        "enable_prefix_caching": True,
        "enforce_eager": True,
        "kv_cache_memory_bytes": 2**23,
        "max_model_len": 512,
        "max_num_batched_tokens": 160,
        "max_num_seqs": 4,
        "skip_tokenizer_init": True,
    }
    llm = vllm.LLM(str(folder), **settings | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
