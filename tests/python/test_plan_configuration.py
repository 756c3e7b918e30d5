"""How `deltarelay plan --model` reads a configuration, and what it says of a bad one."""

import json
import re

import pytest

from deltarelay._cli.main import main
from plans import KIMI, QWEN_9B, parts, qwen, step


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_with_a_text_model_gives_what_the_vision_model_s_file_does(encoding, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(qwen(name="\N{SNOWMAN}"), ensure_ascii=False), encoding)
    assert main(["plan", "--model", str(QWEN_9B)]) == 0
    expected = capsys.readouterr().out
    assert main(["plan", "--model", str(tmp_path)]) == 0
    assert capsys.readouterr().out == expected


def test_a_vision_model_names_the_family_and_ties_the_embeddings():
    tied = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": qwen(model_type=None)}
    assert step(qwen(), [8]).parameters - step(tied, [8]).parameters == 248320 * 4096


def test_both_spellings_of_kimi_s_keys_agree():
    saved = KIMI | dict.fromkeys(("num_experts", "num_experts_per_token", "num_shared_experts", "linear_attn_config"))
    saved |= {"num_local_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1}
    saved |= {"linear_num_heads": 32, "linear_head_dim": 128, "mlp_layer_types": ["dense"] + 3 * ["sparse"]}
    saved |= {"layer_types": 3 * ["linear_attention"] + ["full_attention"]}
    assert parts(saved, [4096], 2) == parts(KIMI, [4096], 2)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (qwen(model_type="llama"), "model_type must be one of qwen3_5, "),
        ({}, "model_type must be one of"),
        (
            {"text_config": {"model_type": "qwen3_5_text"}},
            "text_config.num_hidden_layers must be an integer from 1 to 65536, got no such key",
        ),
        (qwen(hidden_size=None), "hidden_size must be an integer from 1 to 16777216, got null"),
        (qwen(hidden_size="4096"), 'hidden_size must be an integer from 1 to 16777216, got "4096"'),
        (qwen(hidden_size=4096.5), "hidden_size must be an integer"),
        (qwen(vocab_size=10**30), "vocab_size must be an integer"),
        (qwen(intermediate_size=True), "intermediate_size must be an integer"),
        (qwen(full_attention_interval=0), "full_attention_interval must be an integer"),
        (qwen(head_dim=512), "head_dim must be an integer from 1 to 256, got 512"),
        (qwen(num_key_value_heads=5), "num_key_value_heads must divide the 16 heads, got 5"),
        (qwen(linear_num_key_heads=5), "linear_num_key_heads must divide the 32 heads, got 5"),
        (qwen(tie_word_embeddings="no"), "tie_word_embeddings must be true or false"),
        (qwen(layer_types="full_attention"), "layer_types must be a list"),
        (qwen(layer_types=["full_attention"] * 3), "num_hidden_layers must be the 3 items of layer_types, got 32"),
        (
            qwen(layer_types=["full_attention", "mamba"] * 16),
            'layer_types[1] must be one of linear_attention, full_attention, got "mamba"',
        ),
        (qwen(model_type="qwen3_5_moe_text"), "num_experts must be an integer"),
        (KIMI | {"num_experts_per_token": 257}, "num_experts_per_token must be an integer from 1 to 256, got 257"),
        (KIMI | {"qk_nope_head_dim": 256}, "qk_nope_head_dim must be an integer from 1 to 192, got 256"),
        (KIMI | {"num_hidden_layers": 2}, "linear_attn_config.kda_layers[2] must be an integer from 1 to 2, got 3"),
        (KIMI | {"num_hidden_layers": 5}, "num_hidden_layers must be the 4 layers of linear_attn_config, got 5"),
    ],
)
def test_a_bad_key_is_named(config, message):
    with pytest.raises(ValueError, match=re.escape(f"plan: the configuration's {message}")):
        step(config, [8])


@pytest.mark.parametrize("content", [None, b"", b"[1]", b'{"a": 1,}', b"\x80\x02\xff", b"[" * 100_000], ids=range(6))
def test_a_bad_file_is_named(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    assert main(["plan", "--model", str(tmp_path)]) == 2
    assert str(tmp_path / "config.json") in capsys.readouterr().err
