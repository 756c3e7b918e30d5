"""float16 gradients that fit their type, while those of the scores would not."""

import pytest

from attention_cases import check, make_case


def loss_scaled(device, lengths, size=128):
    case = make_case(device, lengths, heads=(2, 1), sizes=(size, size), dtype="fp16", causal=True)
    for tensor, factor in zip((*case.inputs.values(), case.grad_output), (1 / 8, 1 / 8, 8, 4e3), strict=True):
        tensor *= factor
    return case


@pytest.mark.parametrize("size", [64, 128, 256])
def test_loss_scaled_gradients(device, size):
    check(loss_scaled(device, [200, 30], size))


@pytest.mark.gpu
def test_loss_scaled_gradients_in_one_pass():
    check(loss_scaled("cuda", [3100]))
