import re

import pytest
import torch

from attention_cases import actual, assert_right, expected, make_case
from deltarelay.compat import flash_attention_score

QUERIES, KEYS = [30, 0, 70, 9], [50, 4, 41, 9]
HIDDEN = torch.rand(72, 50, generator=torch.Generator().manual_seed(0)) < 0.5
TRIANGLE = torch.ones(2048, 2048, dtype=torch.uint8).triu(1)
BAND = {"pre_tokens": 12, "next_tokens": -2}


@pytest.mark.parametrize(
    ("arguments", "meaning"),
    [
        (BAND, {}),
        (BAND | {"attn_mask": HIDDEN}, {"window": (12, -2), "bottom_right": False, "mask": True}),
        (BAND | {"sparse_mode": 1, "attn_mask": HIDDEN.to(torch.uint8)}, {"mask": True}),
        (BAND | {"sparse_mode": 2, "attn_mask": TRIANGLE}, {"causal": True, "bottom_right": False}),
        (BAND | {"sparse_mode": 3}, {"causal": True}),
        (BAND | {"sparse_mode": 4}, {"window": (12, -2)}),
        ({"scale_value": 0.3, "inner_precise": 2}, {"scale": 0.3}),
    ],
)
def test_modes(device, arguments, meaning):
    case = make_case(device, QUERIES, KEYS, sizes=(8, 16), dtype="float32", padding=2, **{"scale": 1.0} | meaning)
    if "mask" in meaning:
        blocks = [~HIDDEN[:rows, :columns] for rows, columns in zip([*QUERIES, 2], [*KEYS, 2], strict=True)]
        case.options["mask"] = torch.block_diag(*blocks).to(device)
    arguments = {name: each.to(device) if name == "attn_mask" else each for name, each in arguments.items()}
    ends = {"actual_seq_qlen": case.query_boundaries[1:], "actual_seq_kvlen": torch.tensor(case.key_boundaries[1:])}

    def attend(q, k, v, **_):
        *statistics, output = flash_attention_score(q, k, v, head_num=4, **ends, **arguments)
        for each in statistics:
            assert torch.equal(each, each[..., :1].expand(len(q), 4, 8))
        return output, *(each[..., 0] for each in statistics)

    assert_right({"compat": actual(case, attend)}, expected(case), torch.float32)


def test_ends_may_be_padded_with_zeros(device):
    q, k, v = torch.randn(3, 9, 2, 8, generator=torch.Generator().manual_seed(0)).to(device)
    got = flash_attention_score(q, k, v, actual_seq_qlen=[0, 4, 8, 0, 0], actual_seq_kvlen=[2, 3, 9, 0, 0])
    want = flash_attention_score(q, k, v, actual_seq_qlen=[0, 4, 8], actual_seq_kvlen=[2, 3, 9])
    assert all(map(torch.equal, got, want))


TOKENS = torch.zeros(6, 2, 8)


def test_one_error_names_all_that_it_cannot_honour():
    refused = dict.fromkeys(("real_shift", "drop_mask", "padding_mask"), TOKENS)
    refused |= {"prefix": [1], "keep_prob": 0.9, "inner_precise": 7, "input_layout": "BSH", "sparse_mode": 5}
    with pytest.raises(NotImplementedError, match="flash_attention_score: cannot honour " + ".*".join(refused)):
        flash_attention_score(TOKENS, TOKENS, TOKENS, **refused)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sparse_mode": 3, "attn_mask": HIDDEN}, NotImplementedError, "cannot honour attn_mask (with sparse_mode=3"),
        ({"sparse_mode": 2, "attn_mask": TRIANGLE.T}, NotImplementedError, "cannot honour attn_mask"),
        ({"sparse_mode": 1}, TypeError, "attn_mask must be a bool or uint8 tensor, got NoneType"),
        ({"attn_mask": HIDDEN[:5]}, ValueError, "attn_mask must have shape [6, 6] or larger, got [5, 50]"),
        ({"head_num": 3}, ValueError, "head_num must be the 2 heads of query, got 3"),
        ({"actual_seq_qlen": [4, 2]}, ValueError, "actual_seq_qlen must be cumulative ends from 0 to 6, got [4, 2]"),
        ({"actual_seq_qlen": [2, 0, 6]}, ValueError, "actual_seq_qlen must be cumulative ends from 0 to 6"),
        ({"actual_seq_qlen": [2.5]}, TypeError, "actual_seq_qlen must be a list of integers, got [2.5]"),
        ({"actual_seq_qlen": [2, 6]}, ValueError, "actual_seq_kvlen must hold 2 ends, got 1"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=re.escape(f"flash_attention_score: {message}")):
        flash_attention_score(TOKENS, TOKENS, TOKENS, **arguments)
