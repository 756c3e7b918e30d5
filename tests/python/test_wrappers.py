"""A tensor with no memory of its own is waited for if it is a collective's result, and otherwise refused."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

import deltarelay
from entries import DIFFERENTIABLE, ENTRIES, assert_equal, forward, make_tensors, results_and_gradients

pytestmark = pytest.mark.usefixtures("no_collective_is_left")


class Late(torch.distributed.Work):
    """A collective that writes its result when it is waited for."""

    started = []  # noqa: RUF012 (PyTorch keeps only their C++ halves)

    def __init__(self, result, values):
        super().__init__()
        self.result, self.values = result.data, values
        self.started.append(self)

    def wait(self, timeout=None):
        self.result.copy_(self.values)
        return True


@pytest.fixture
def no_collective_is_left():
    yield
    while Late.started:
        torch.ops._c10d_functional.wait_tensor(Late.started.pop().result)


def with_offset(x):
    """Aligned like a new tensor, since a GPU's bits may depend on that."""
    return x.new_zeros(x.numel() + 64)[64:].view(x.shape).detach()


def pending(x):
    result = with_offset(x)
    torch._C._distributed_c10d._register_work(result, Late(result, x))
    return result


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=inner.device
        )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        result = function(*tree_map_only(cls, lambda x: x.inner, arguments), **keywords or {})
        return tree_map_only(torch.Tensor, cls, result)


def freed(x):
    result = with_offset(x)
    result.untyped_storage().resize_(0)
    return result


@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, lambda x: x], ids=["wrapped", "plain"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_collectives_result_is_waited_for(device, entry, wrap):
    tensors = {name: wrap(pending(x)) for name, x in make_tensors(entry, device).items()}
    # PyTorch's own backward of a view gets the gradient of `shard`.
    got = results_and_gradients(entry, tensors, lambda x: x if entry == "shard" else wrap(pending(x)))
    assert_equal(got, results_and_gradients(entry, make_tensors(entry, device)))


@pytest.mark.parametrize("entry", ENTRIES)
def test_autocast_waits_before_it_casts(device, entry):
    with torch.autocast(device):
        got = forward(entry, {name: pending(x) for name, x in make_tensors(entry, device).items()})
        assert_equal(got, forward(entry, make_tensors(entry, device)))


def test_shard_takes_what_indexing_takes():
    tensors = make_tensors("shard")
    name, x = next(iter(tensors.items()))
    (want,) = forward("shard", tensors)
    assert torch.equal(forward("shard", {name: Wrapper(x)})[0].inner, want)
    assert torch.equal(torch.vmap(lambda x: forward("shard", {name: x})[0])(x[None])[0], want)
    with pytest.raises(ValueError, match="whose storage is freed"):
        forward("shard", {name: freed(x)})


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (Wrapper, TypeError, "a Wrapper; pass the plain tensor"),
        (lambda x: Wrapper(with_offset(x)), TypeError, "a Wrapper; pass the plain tensor"),
        (freed, ValueError, "a Tensor whose storage is freed"),
    ],
    ids=["wrapper", "wrapper with an offset", "freed"],
)
@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry != "shard"])
def test_any_other_is_refused_by_name(device, entry, spoil, error, message):
    tensors = make_tensors(entry, device)
    for name, x in tensors.items():
        with pytest.raises(error, match=f"{name} must have memory of its own, got {message}"):
            forward(entry, tensors | {name: spoil(x)})
    if entry in DIFFERENTIABLE and entry != "gather":  # Its backward is `shard`.
        with pytest.raises(error, match=f"must have memory of its own, got {message}"):
            results_and_gradients(entry, tensors, spoil)


@pytest.mark.parametrize("entry", DIFFERENTIABLE[:6])
def test_a_parameter_that_is_freed_before_the_backward(device, entry):
    tensors = {
        name: torch.nn.Parameter(with_offset(x).copy_(x), x.is_floating_point())
        for name, x in make_tensors(entry, device).items()
    }
    results = forward(entry, tensors)
    assert_equal(results, forward(entry, make_tensors(entry, device)))
    next(iter(tensors.values())).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="whose storage is freed"):
        results[0].sum().backward()


def test_nothing_reads_a_freed_tensor_on_its_way_to_the_library(device):
    tensors = make_tensors("decoding", device)
    q, g, x, weight = tensors["q"], tensors["g"], *list(make_tensors("convolution", device).values())[:2]
    for call in (
        lambda: torch.autocast(device)(forward)("decoding", tensors | {"q": freed(q)}),
        lambda: forward("decoding", tensors | {"g": freed(g)}, check_values=True),
        lambda: forward("decoding", tensors | {"g": freed(g)}, gk=q),
        lambda: forward("decoding", tensors, gk=freed(q)),
        lambda: deltarelay.causal_conv1d(x, weight, initial_state=freed(weight[None].half())),
    ):
        with pytest.raises(ValueError, match="whose storage is freed"):
            call()


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if entry != "shard"])
def test_torch_func_is_refused(entry):
    tensors = make_tensors(entry)
    name, x = next(iter(tensors.items()))

    def function(x):
        return forward(entry, tensors | {name: x})[0].sum()

    for transformed, given, kind in (
        (torch.vmap(function), x[None], "BatchedTensor"),
        (torch.func.functionalize(function), x, "FunctionalTensor"),
        *[(torch.func.grad(function), x, "GradTrackingTensor")] * (entry in DIFFERENTIABLE),
    ):
        with pytest.raises(TypeError, match=f"must have memory of its own, got a {kind}; make the call outside"):
            transformed(given)
