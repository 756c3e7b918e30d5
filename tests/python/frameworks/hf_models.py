"""Small models of each family, and what stock transformers makes of each document alone."""

import copy
import inspect
import sys
from functools import cache
from itertools import pairwise

import pytest
import torch
from packaging.version import Version

import oracle
from deltarelay.hf._releases import OLDEST_FOR_INDEXERS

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
    "BailingHybrid": _LATENT
    | _DENSE
    | _EXPERTS
    | {"num_local_experts": 4, "n_group": 2, "topk_group": 1, "head_dim": 8},
    "LaraMini": _GDN | _QWEN_EXPERTS | {"head_dim": 8, "sliding_window": 21},
}
DENSE = {name: sizes for name, sizes in FAMILIES.items() if hasattr(transformers, f"{name}ForCausalLM")}
# With few heads an indexer often scores 0, and transformers breaks ties in no set order.
_QWEN4 = _GDN | {"head_dim": 16, "hc_count": 2, "hc_lowrank": 8, "indexer_n_heads": 16, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 16, "indexer_budget": 12, "indexer_compress_ratio": 4}
_QWEN4["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "eos_token_id": 3}
_GLM = _LATENT | _DENSE | {"qk_rope_head_dim": 0, "q_lora_rank": 12, "linear_num_heads": 2, "linear_head_dim": 16}
_GLM |= {"index_n_heads": 16, "index_head_dim": 8, "index_topk": 12, "index_kpool": 3, "hc_mult": 2}
INDEXED = {
    "Qwen4": _QWEN4 | _DENSE,
    "Qwen4Moe": _QWEN4 | _QWEN_EXPERTS,
    "Qwen4Exp": _QWEN4 | _QWEN_EXPERTS | _NGRAMS | {"output_gate_type": "sigmoid"},
    "Glm5Next": _GLM | _EXPERTS | {"n_routed_experts": 3, "hc_sinkhorn_iters": 2},
}
INDEXED = INDEXED if Version(transformers.__version__).release >= OLDEST_FOR_INDEXERS else {}
FAMILIES = DENSE | INDEXED
_FALLBACKS = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
)
HYBRID = ("linear_attention", "full_attention", "linear_attention")


_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}


def model_class(family):
    """GLM has a head only together with its vision tower."""
    return getattr(transformers, family + ("ForConditionalGeneration" if family == "Glm5Next" else "ForCausalLM"))


def configuration(family, layers=HYBRID, **changes):
    layers = ("sliding_attention", *layers) if "sliding_window" in FAMILIES[family] else layers
    sizes = _SHARED | FAMILIES[family] | {"layer_types": list(layers), "num_hidden_layers": len(layers)} | changes
    if family == "Glm5Next":
        shares = [before == kind == "full_attention" for before, kind in pairwise(("", *layers))]
        sizes["indexer_types"] = ["shared" if each else "full" for each in shares]
        sizes["mlp_layer_types"] = ["dense"] * (len(layers) - 1) + ["sparse"]
        sizes = {"text_config": sizes, "vision_config": _TOWER | {"projection_intermediate_size": 16}}
    return model_class(family).config_class(**sizes, experts_implementation="eager")


def made_testable(model):
    # Their wrappers would call FLA wherever it is installed, even on the CPU.
    source = vars(sys.modules[type(model).__module__])
    source.update({name: inspect.unwrap(source[name]) for name in _FALLBACKS if name in source})
    for name, parameter in model.named_parameters():  # Slow decay lets a leak show.
        if name.endswith(("A_log", "dt_bias")):
            parameter.data.uniform_(-3, -2)
        if "index_kpool_compress" in name or name.endswith(("ple.conv1d.weight", "k_layernorm.weight")):
            parameter.data.normal_(0, 0.3)  # They start as constants.
    if type(model).__name__.startswith(("Bailing", "Glm")):  # Its gate is a sigmoid, which is small only far below 0.
        for name, parameter in model.named_parameters():
            if name.endswith(("A_log", "dt_bias")):
                parameter.data += 2.5 if name.endswith("A_log") else -5
    return model.eval()


@cache
def _model(family, layers):
    torch.manual_seed(0)
    return made_testable(model_class(family)(configuration(family, layers)))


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


IMAGE, VIDEO = VOCABULARY - 1, VOCABULARY - 2


def make_vision_model(family="Qwen3_5"):
    torch.manual_seed(0)
    vision = _TOWER | {"num_position_embeddings": 16, "initializer_range": 0.15}
    cls = getattr(transformers, f"{family}ForConditionalGeneration")
    config = cls.config_class(
        text_config=configuration(family).to_dict(), vision_config=vision, image_token_id=IMAGE, video_token_id=VIDEO
    )
    return made_testable(cls(config))


def with_pictures(*parts):
    """A document as a processor gives it. A part is a number of text tokens, or a grid of patches: with one frame an
    image, and with more a video."""
    generator = torch.Generator().manual_seed(len(parts))
    tokens, pictures = [], {}
    for part in parts:
        if isinstance(part, int):
            tokens += torch.randint(VIDEO, (part,), generator=generator).tolist()
            continue
        frames, height, width = part
        tokens += [IMAGE] * (height * width // 4) if frames == 1 else ([1] + [VIDEO] * (height * width // 4)) * frames
        patches, grids = (
            ("pixel_values", "image_grid_thw") if frames == 1 else ("pixel_values_videos", "video_grid_thw")
        )
        pictures.setdefault(patches, []).append(torch.randn(frames * height * width, 24, generator=generator))
        pictures.setdefault(grids, []).append(torch.tensor([part]))
    input_ids = torch.tensor([tokens])
    text = {"input_ids": input_ids, "mm_token_type_ids": (input_ids == IMAGE) + 2 * (input_ids == VIDEO)}
    return text | {name: torch.cat(each) for name, each in pictures.items()}


def collated(documents):
    batch = padded([each["input_ids"][0] for each in documents], "right")
    batch["mm_token_type_ids"] = padded([each["mm_token_type_ids"][0] for each in documents], "right")["input_ids"]
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    names = {name for each in documents for name in each} - batch.keys()
    return batch | {name: torch.cat([each[name] for each in documents if name in each]) for name in names}
