"""Small models of each family, and what stock transformers makes of each document alone."""

import copy
import inspect
import sys
from functools import cache

import pytest
import torch

import oracle

transformers = pytest.importorskip("transformers", "5.17")

VOCABULARY = 61
LIMIT = 2e-4
_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_GDN = {
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 3, "shared_expert_intermediate_size": 16}
_LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4}
_DENSE = {"intermediate_size": 48}
FAMILIES = {
    "Qwen3Next": _GDN | _DENSE | _QWEN_EXPERTS | {"head_dim": 32},
    "Qwen3_5": _GDN | _DENSE | {"head_dim": 32},
    "Qwen3_5Moe": _GDN | _QWEN_EXPERTS | {"head_dim": 32},
    "KimiLinear": _LATENT | _DENSE | _EXPERTS | {"num_local_experts": 3, "linear_num_heads": 2, "linear_head_dim": 16},
    "OlmoHybrid": _GDN | _DENSE,
}
_FALLBACKS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)
HYBRID = ("linear_attention", "full_attention", "linear_attention")


def configuration(family, layers=HYBRID):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    sizes = _SHARED | FAMILIES[family] | {"layer_types": list(layers), "num_hidden_layers": len(layers)}
    return model_class.config_class(**sizes, experts_implementation="eager")


@cache
def _model(family, layers):
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForCausalLM")(configuration(family, layers))
    # Their wrappers would call FLA wherever it is installed, even on the CPU.
    source = vars(sys.modules[type(model).__module__])
    source.update({name: inspect.unwrap(source[name]) for name in _FALLBACKS if name in source})
    for name, parameter in model.named_parameters():  # Slow decay lets a leak show.
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.uniform_(-3, -2)
    return model.eval()


def make_model(family, layers=HYBRID):
    return copy.deepcopy(_model(family, layers))


def make_documents(lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (length,), generator=generator) for length in lengths]


def packed(documents):
    """The label of a document's first token is ignored, as transformers' collator has it."""
    input_ids = torch.cat(documents)[None]
    position_ids = torch.cat([torch.arange(len(each)) for each in documents])[None]
    return {
        "input_ids": input_ids,
        "position_ids": position_ids,
        "labels": input_ids.masked_fill(position_ids == 0, -100),
    }


def padded(documents, side):
    pad = torch.nn.utils.rnn.pad_sequence
    mask = pad([torch.ones_like(each) for each in documents], batch_first=True, padding_side=side)
    return {"input_ids": pad(documents, batch_first=True, padding_side=side), "attention_mask": mask}


def with_gradients(model, loss, logits):
    parameters = dict(model.named_parameters())
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    return {"loss": loss.detach(), "logits": logits.detach(), **dict(zip(parameters, gradients, strict=True))}


@cache
def each_alone(family, lengths, layers=HYBRID):
    """The mean loss over all labels, the logits [tokens, vocabulary] and each parameter's gradient."""
    model, documents = _model(family, layers), make_documents(lengths)
    logits = [model(each[None], use_cache=False).logits[0] for each in documents]
    predictions, labels = torch.cat([each[:-1] for each in logits]), torch.cat([each[1:] for each in documents])
    return with_gradients(model, torch.nn.functional.cross_entropy(predictions, labels), torch.cat(logits))


def assert_agree(got, want):
    assert got.keys() == want.keys()
    errors = {name: oracle.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) <= LIMIT, {name: error for name, error in errors.items() if not error <= LIMIT}
