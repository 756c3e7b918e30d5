"""A real vLLM engine serves tiny models through the plugin, and is compared with transformers."""

import pytest
import torch
import vllm
from torch.utils._pytree import tree_map_only
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.plugins import load_general_plugins

import deltarelay
import oracle
from deltarelay._cli.error_limits import limit
from deltarelay.vllm._mixer import Mixer
from vllm_models import BLOCK, VOCABULARY, engine, save_model

LIMIT = 1e-4
NGRAMS = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
GDN = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
OPS = {"Qwen3_5": GDN, "Qwen3Next": GDN, "KimiLinear": ("chunk_kda", "fused_recurrent_kda")}


def prompts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def generate(llm, model, requests, tokens=12):
    """Checks each token and its log-probability."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, detokenize=False)
    results = llm.generate([{"prompt_token_ids": each} for each in requests], sampling, use_tqdm=False)
    for prompt, result in zip(requests, results, strict=True):
        (output,) = result.outputs
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *output.token_ids]]), use_cache=False).logits
        want = logits[0, len(prompt) - 1 : -1].log_softmax(1).max(1)
        assert len(output.token_ids) == tokens
        assert list(output.token_ids) == want.indices.tolist()
        got = [each[token].logprob for token, each in zip(output.token_ids, output.logprobs, strict=True)]
        torch.testing.assert_close(torch.tensor(got), want.values, rtol=0, atol=LIMIT)
    return results


def given(calls, keyword):
    return [value for call in calls for value in call.get(keyword, ())]


@pytest.mark.parametrize(
    ("family", "drafts"), [("Qwen3_5", True), ("KimiLinear", True), ("KimiLinear", False), ("Qwen3Next", False)]
)
def test_chunked_prefill_a_cache_hit_and_drafts(family, drafts, tmp_path, calls):
    model, (chunked, recurrent) = save_model(family, tmp_path), OPS[family]
    short, long, other, tail = prompts(9, 290, 1, 20)
    with engine(tmp_path, speculative_config=NGRAMS if drafts else None) as llm:
        calls.clear()
        first = generate(llm, model, [short, long, other])  # The short one decodes beside the long one's chunks.
        assert [each.num_cached_tokens for each in first] == [0, 0, 0]
        assert True in given(calls[chunked], "has_initial_state")
        assert max(given(calls[chunked], "checkpoint_offsets")) > 0

        (second,) = generate(llm, model, [long[:270] + tail])
        assert second.num_cached_tokens == 4 * BLOCK
        metrics = {each.name: each for each in llm.get_metrics()}
    decoding = {"causal_conv1d_update", recurrent} | ({"delta_mixer_step"} if family == "KimiLinear" else set())
    assert calls.keys() == {"causal_conv1d", chunked, *decoding}
    if drafts:
        accepted, drafted = (metrics[f"vllm:spec_decode_num_{name}_tokens"].value for name in ("accepted", "draft"))
        assert 0 < accepted < drafted
        for op in ["delta_mixer_step"] if family == "KimiLinear" else decoding:
            assert max(given(calls[op], "num_accepted_tokens")) > 1


def test_qwen_in_bfloat16_decodes_in_one_op(tmp_path, monkeypatch, calls):
    """vLLM hands over the gate only in that type. Each step is compared with the three ops and vLLM's own norm."""
    from deltarelay.vllm._layers import QwenLayer, _mixer

    packed, errors, weights = QwenLayer._forward_core_fused_norm_packed, [], []

    def compared(layer, mixed_qkvz, ba, core_attn_out):
        qkvz, out = mixed_qkvz, core_attn_out
        pools, want, size = layer.kv_cache, torch.zeros_like(out.zero_()), out[0].numel()
        layer.kv_cache = [x.clone() for x in pools]
        layer._forward_core(qkvz[:, :-size], *layer.split_ba(ba), want)
        want, want_pools, layer.kv_cache = layer.norm(want, qkvz[:, -size:].view_as(out)), layer.kv_cache, pools
        packed(layer, qkvz, ba, out)
        torch.testing.assert_close(list(pools), want_pools, rtol=0, atol=0, equal_nan=True)
        errors.append(oracle.relative_error(out, want))
        weights.append(_mixer(layer, pools).convolution["weight"])

    model = save_model("Qwen3_5", tmp_path)
    with engine(tmp_path, dtype="bfloat16", speculative_config=NGRAMS) as llm:
        monkeypatch.setattr(QwenLayer, "_forward_core_fused_norm_packed", compared)
        calls.clear()
        sampling = vllm.SamplingParams(temperature=0, max_tokens=12, detokenize=False)
        llm.generate([{"prompt_token_ids": each} for each in prompts(9, 200)], sampling, use_tqdm=False)
    assert max(errors) < limit("output", torch.bfloat16, "typical")
    assert max(given(calls["delta_mixer_step"], "num_accepted_tokens")) > 1
    assert torch.equal(weights[0], model.model.layers[0].linear_attn.conv1d.weight[:, 0].bfloat16())


def test_no_step_reads_a_tensor_on_the_host(tmp_path, monkeypatch):
    """As a CUDA graph requires. Each of the engine's steps is repeated on tensors that have only shapes."""
    step, kinds = Mixer.step, set()

    def repeated(mixer, tokens, metadata):
        step(mixer, tokens, metadata)
        kinds.add((metadata.num_prefills > 0, metadata.num_decodes > 0, metadata.num_spec_decodes > 0))
        fields = vars(metadata) | {"checkpoint": None}
        mixer, tokens, fields = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (mixer, tokens, fields))
        step(mixer, tokens, type(metadata)(**fields))

    monkeypatch.setattr(Mixer, "step", repeated)
    model = save_model("KimiLinear", tmp_path)
    for drafts in (None, NGRAMS):
        with engine(tmp_path, speculative_config=drafts) as llm:
            generate(llm, model, prompts(30, 200), 4)
    assert kinds >= {
        (True, False, False),
        (True, True, False),
        (False, True, False),
        (True, False, True),
        (False, False, True),
    }


def test_with_batch_invariance_no_cut_changes_a_bit(tmp_path, monkeypatch, calls):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, (prompt, other) = save_model("KimiLinear", tmp_path), prompts(20, 7)
    with engine(tmp_path, enable_prefix_caching=False, max_num_batched_tokens=16) as llm:
        (alone,) = generate(llm, model, [prompt], 2)
        _, together = generate(llm, model, [other, prompt], 2)
    assert "chunk_kda" not in calls
    assert [0, 7, 16] in [call.get("cu_seqlens") for call in calls["fused_recurrent_kda"]]
    assert alone.outputs[0].logprobs == together.outputs[0].logprobs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mamba_cache_dtype": "bfloat16"}, "VLLM_BATCH_INVARIANT needs caches that round nothing"),
        (
            {"hf_overrides": {"linear_key_head_dim": 272}},
            r"cannot serve model.layers.0.linear_attn on cpu, because .*: k must have a head size",
        ),
    ],
)
def test_what_cannot_be_served_is_refused_at_start_up(tmp_path, monkeypatch, options, message):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    save_model("Qwen3_5", tmp_path)
    with pytest.raises(ValueError, match=f"deltarelay.vllm: {message}"), engine(tmp_path, **options):
        pass


def class_under(options, layer):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig(additional_config=options)):
        return type(layer.__new__(layer))


def test_it_is_off_until_chosen():
    for options in ({}, {"deltarelay": False}):
        for layer in (QwenGatedDeltaNetAttention, OlmoHybridGatedDeltaNetAttention):
            assert class_under(options, layer) is layer
    assert class_under({"deltarelay": True}, QwenGatedDeltaNetAttention).__module__.startswith("deltarelay.")
    with pytest.raises(TypeError, match="must be true or false, got 'no'"):
        class_under({"deltarelay": "no"}, QwenGatedDeltaNetAttention)


def test_another_layer_is_refused():
    with pytest.raises(ValueError, match=r"the recurrent layers must be .*, got OlmoHybridGatedDeltaNetAttention"):
        class_under({"deltarelay": True}, OlmoHybridGatedDeltaNetAttention)


def test_another_release_is_refused_only_where_chosen(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    monkeypatch.setattr(VllmConfig, "__post_init__", VllmConfig.__post_init__)  # So that it is put back.
    deltarelay.vllm.register.__wrapped__()
    VllmConfig()
    with pytest.raises(ValueError, match=r"deltarelay.vllm: vLLM must be release 0\.35, got 0\.36\.0"):
        VllmConfig(additional_config={"deltarelay": True})
