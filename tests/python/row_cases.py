"""What the tests of the ops that work on each row alone share."""

import torch

import oracle
from cases import on_every_kernel
from deltarelay._cli.error_limits import limit

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Each gives the same values at other strides.
LAYOUTS = {
    "projection": lambda x: torch.cat([x, x, x], -2).narrow(-2, x.shape[-2], x.shape[-2]),
    "padded": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
    "shifted": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "rows_reversed": lambda x: reordered(x, [*reversed(range(x.dim() - 1)), x.dim() - 1]),
    "all_reversed": lambda x: reordered(x, [*reversed(range(x.dim()))]),
}


def reordered(x, order):
    return x.permute(order).contiguous().permute(order)


def normal(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).to(device) for shape in shapes]


def results(op, inputs, grad_output, **options):
    """The output, and the gradient of each float input."""
    inputs = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    leaves = {f"d{name}": x for name, x in inputs.items() if x.requires_grad}
    output = op(**inputs, **options)
    gradients = torch.autograd.grad(output, list(leaves.values()), grad_output.to(output.dtype))
    return {"output": output.detach(), **dict(zip(leaves, gradients, strict=True))}


def check(op, inputs, grad_output, **options):
    """Holds each result to the limit of its own type, on every kernel, and returns the last run."""
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    want = results(getattr(oracle, op.__name__), wide, grad_output, **options)
    runs = on_every_kernel(grad_output.device, lambda: results(op, inputs, grad_output, **options))
    for kernel, got in runs.items():
        for name, result in got.items():
            error = oracle.relative_error(result, want[name])
            assert error <= limit(name, result.dtype, "typical"), f"{name} is {error:.1e} off on {kernel}"
    return got


def on_threads(count, compute):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        return compute()
    finally:
        torch.set_num_threads(before)


def far_apart(tensors, dim):
    """Copies in which `dim` reaches past 2^31 elements. The host backs only the pages that are written."""
    memory, copies = tensors[0].new_empty(2**31 + 2**24), []
    for index, x in enumerate(tensors):
        strides = list(x.movedim(dim, 0).contiguous().movedim(0, dim).stride())
        strides[dim] = 2**31 // (x.shape[dim] - 1) // 8 * 8 + 8
        copies.append(memory.as_strided(x.shape, strides, 2**14 * index).copy_(x))
    return copies


def replayed(compute, tensor):
    """What a CUDA graph of `compute` gives after `tensor` has changed. A call that waited could not be captured."""
    compute()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = compute()
    tensor.copy_(tensor.flip(0))
    graph.replay()
    return got
