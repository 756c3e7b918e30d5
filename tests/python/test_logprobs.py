"""`target_logprobs` against the oracle."""

import re
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import oracle
from cases import assert_same_bits
from deltarelay import target_logprobs
from row_cases import DTYPES, LAYOUTS, check, far_apart, normal, on_threads, replayed, results


def make(device, shape, dtype=torch.bfloat16):
    """The first rows' targets are the last column, the first, and none."""
    targets = torch.randint(shape[-1], shape[:-1], generator=torch.Generator().manual_seed(0))
    targets.view(-1)[:3] = torch.tensor([shape[-1] - 1, 0, -100])[: targets.numel()]
    inputs = {"logits": 3 * normal(device, dtype, shape)[0], "targets": targets.to(device)}
    return inputs, normal(device, torch.float32, shape[:-1])[0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [1, 2, 7, 64, 1001, 16383, 50257, 65536, 248320])
def test_sizes_and_types(device, dtype, size):
    got = check(target_logprobs, *make(device, (9, size), dtype))
    assert (got["output"].dtype, got["dlogits"].dtype) == (torch.float32, dtype)


@pytest.mark.parametrize("shape", [(50,), (0, 50), (2, 0, 50)])
def test_one_row_and_none(device, shape):
    assert check(target_logprobs, *make(device, shape))["output"].shape == shape[:-1]


def test_every_column_as_the_target(device):
    inputs, grad_output = make(device, (37, 37))
    check(target_logprobs, inputs | {"targets": torch.arange(37, dtype=torch.int32, device=device)}, grad_output)


def test_many_rows_give_the_same_bits_again(device):
    arguments = target_logprobs, *make(device, (700, 301))
    first = check(*arguments)
    for threads in (1, 3):
        assert_same_bits(on_threads(threads, partial(results, *arguments)), first)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_and_overwriting(device, layout):
    inputs, grad_output = make(device, (2, 3, 2, 2, 3, 301))
    inputs = {"logits": LAYOUTS[layout](inputs["logits"]), "targets": LAYOUTS["all_reversed"](inputs["targets"])}
    grad_output = LAYOUTS["projection"](grad_output)
    want = check(target_logprobs, inputs, grad_output)
    got = results(target_logprobs, inputs, grad_output, overwrite_logits=True)
    assert_same_bits(got, want)
    assert got["dlogits"].data_ptr() == inputs["logits"].data_ptr()


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.usefixtures("much_memory")
def test_strides_that_reach_past_2_to_the_31(device, dim):
    inputs, grad_output = make(device, (5, 41))
    [inputs["logits"]] = far_apart([inputs["logits"]], dim)
    want = check(target_logprobs, inputs, grad_output)
    assert_same_bits(results(target_logprobs, inputs, grad_output, overwrite_logits=True), want)


def test_an_ignored_row_is_not_read(device):
    inputs, grad_output = make(device, (4, 1001))
    inputs["logits"][2] = grad_output[2] = torch.nan
    got = check(target_logprobs, inputs, grad_output)
    assert got["output"][2] == 0
    assert not got["dlogits"][2].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_masked_logits(device, dtype):
    inputs, grad_output = make(device, (4, 70001), dtype)
    logits, targets = inputs.values()
    logits[0, :-3], logits[1, 5:], logits[3, :69000], targets[3] = -torch.inf, -torch.inf, torch.finfo(dtype).min, 69500
    assert not check(target_logprobs, inputs, grad_output)["dlogits"][0, :-3].any()
    targets[0], logits[1], logits[3, 1] = 0, -torch.inf, torch.nan
    got = results(target_logprobs, inputs, grad_output)
    assert got["output"].tolist() == pytest.approx([-torch.inf, torch.nan, 0, torch.nan], nan_ok=True)
    assert got["dlogits"][0, 0] == grad_output[0].to(dtype)


@pytest.mark.parametrize("offset", [-1e5, 1e5])
def test_a_common_offset_costs_no_accuracy(device, offset):
    inputs, grad_output = make(device, (9, 1001), torch.float32)
    check(target_logprobs, inputs | {"logits": inputs["logits"] + offset}, grad_output)


def test_a_nearly_certain_target_keeps_its_gradient(device):
    inputs, grad_output = make(device, (1, 1001))
    inputs["logits"][0, -1] = 21
    assert -1e-3 < oracle.target_logprobs(**inputs) < -1e-5
    want = results(oracle.target_logprobs, inputs, grad_output)["dlogits"]
    assert oracle.relative_error(results(target_logprobs, inputs, grad_output)["dlogits"], want) < 8e-3


@pytest.mark.parametrize("target", [50, 2**32 + 1])
def test_a_target_past_the_vocabulary(device, target):
    inputs, grad_output = make(device, (4, 50))
    inputs["targets"][1] = target
    if device == "cpu":
        with pytest.raises(ValueError, match=f"target_logprobs: targets must be below V = 50, got {target} in row 1"):
            target_logprobs(**inputs)
    else:
        got = results(target_logprobs, inputs, grad_output)
        assert got["output"].isnan().tolist() == [False, True, False, False]
        assert got["dlogits"].isnan().sum(1).tolist() == [0, 50, 0, 0]


@pytest.mark.parametrize("hooks", [nullcontext(), saved_tensors_hooks(torch.detach, torch.detach)])
def test_a_second_backward_over_the_logits_raises(device, hooks):
    logits, targets = make(device, (4, 50))[0].values()
    with hooks:
        loss = target_logprobs(logits.requires_grad_() * 2, targets, overwrite_logits=True).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match=r"only once|modified by an inplace operation"):
        loss.backward()


def test_a_second_backward_over_a_new_copy_of_the_logits_is_right(device):
    logits, targets = make(device, (4, 50))[0].values()
    with saved_tensors_hooks(torch.detach, torch.clone):
        loss = target_logprobs(logits.requires_grad_() * 2, targets, overwrite_logits=True).sum()
    first, second = (torch.autograd.grad(loss, logits, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_another_reader_of_overwritten_logits_raises(device):
    logits, targets = make(device, (4, 50))[0].values()
    capped = logits.requires_grad_().tanh()  # Its backward reads its output.
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        target_logprobs(capped, targets, overwrite_logits=True).sum().backward()


def test_repeated_logits_are_not_overwritten(device):
    inputs, grad_output = make(device, (4, 50))
    inputs["logits"] = inputs["logits"][:1].expand(4, -1)
    want = check(target_logprobs, inputs, grad_output)
    with pytest.raises(ValueError, match="target_logprobs: grad_logits is written, so it must not repeat elements"):
        results(target_logprobs, inputs, grad_output, overwrite_logits=True)
    assert_same_bits(results(target_logprobs, inputs, grad_output), want)


@pytest.mark.gpu
def test_overwriting_allocates_nothing():
    inputs, grad_output = make("cuda", (64, 50257))
    output = target_logprobs(inputs["logits"].requires_grad_(), inputs["targets"], overwrite_logits=True)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.autograd.grad(output, inputs["logits"], grad_output)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_compiles_as_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(target_logprobs, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 12):
        arguments = make(device, (tokens, 301))
        assert_same_bits(results(compiled, *arguments, overwrite_logits=True), results(target_logprobs, *arguments))


@pytest.mark.gpu
def test_in_a_cuda_graph():
    inputs, grad_output = make("cuda", (7, 1001))
    compute = partial(results, target_logprobs, inputs, grad_output)
    assert_same_bits(replayed(compute, inputs["targets"]), compute())


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("logits", lambda x: None, TypeError, "a tensor, got none"),
        ("logits", lambda x: x.double(), TypeError, "float32, bfloat16 or float16, got float64"),
        ("logits", lambda x: x[0, 0], ValueError, "[..., V] with a last size of at least 1, got []"),
        ("logits", lambda x: x[:, :0], ValueError, "got [5, 0]"),
        ("targets", lambda x: x.tolist(), TypeError, "a tensor, got list"),
        ("targets", lambda x: x[:, None], ValueError, "[...] = [5], got [5, 1]"),
        ("targets", lambda x: x.float(), TypeError, "int32 or int64, got float32"),
        ("overwrite_logits", lambda x: "no", TypeError, "a bool, got str"),
    ],
)
def test_errors(device, name, spoil, error, message):
    inputs, _ = make(device, (5, 8))
    with pytest.raises(error, match=f"^target_logprobs: {name} must .*{re.escape(message)}$"):
        target_logprobs(**inputs | {name: spoil(inputs.get(name))})


@pytest.mark.gpu
def test_targets_on_another_device():
    logits, targets = make("cuda", (5, 8))[0].values()
    with pytest.raises(ValueError, match="target_logprobs: targets must be on cuda:0 like logits, got cpu"):
        target_logprobs(logits, targets.cpu())
