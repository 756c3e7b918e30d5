"""An attention call with its incoming gradient, what the oracle makes of it, and what the library does."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

import oracle
from cases import DTYPES, on_every_kernel
from deltarelay import varlen_attention
from deltarelay._cli.error_limits import limit


@dataclass
class Case:
    inputs: dict  # q, k and v.
    grad_output: torch.Tensor
    query_boundaries: list
    key_boundaries: list
    options: dict = field(default_factory=dict)

    @property
    def device(self):
        return self.grad_output.device

    def cu_seqlens(self):
        sides = {"cu_seqlens_q": self.query_boundaries, "cu_seqlens_k": self.key_boundaries}
        return {name: torch.tensor(boundaries, device=self.device) for name, boundaries in sides.items()}

    def shard(self, context):
        inputs = {name: context.shard(tensor, 0) for name, tensor in self.inputs.items()}
        return replace(self, inputs=inputs, grad_output=context.shard(self.grad_output, 0))


def make_case(device, queries, keys=None, heads=(4, 2), sizes=(128, 128), dtype="bf16", padding=0, **options):
    """`queries` and `keys` are each document's lengths. The padding holds NaN."""
    generator = torch.Generator().manual_seed(sum(queries))
    keys = queries if keys is None else keys

    def random(lengths, *shape):
        tensor = torch.randn(sum(lengths) + padding, *shape, generator=generator)
        tensor[sum(lengths) :] = torch.nan
        return tensor.to(device, DTYPES[dtype])

    inputs = {
        "q": random(queries, heads[0], sizes[0]),
        "k": random(keys, heads[1], sizes[0]),
        "v": random(keys, heads[1], sizes[1]),
    }
    return Case(inputs, random(queries, heads[0], sizes[1]), [0, *accumulate(queries)], [0, *accumulate(keys)], options)


def named(leaves, results, grad_output):
    gradients = torch.autograd.grad(results[0], leaves, grad_output, materialize_grads=True)
    names = ("output", "row_max", "row_sum", "dq", "dk", "dv")
    return {name: tensor.detach() for name, tensor in zip(names, (*results, *gradients), strict=True)}


def expected(case):
    leaves = [tensor.detach().double().nan_to_num().requires_grad_() for tensor in case.inputs.values()]
    options = dict(case.options)
    if options.pop("causal", False):
        left, right = options.get("window", (None, None))
        options["window"] = left, min(right or 0, 0)
    # The padding is a document without keys.
    queries, keys = [*case.query_boundaries, len(leaves[0])], [*case.key_boundaries, case.key_boundaries[-1]]
    results = oracle.softmax_attention(*leaves, queries, keys, **options)
    return named(leaves, results, case.grad_output.double().nan_to_num())


def actual(case, attend=varlen_attention, **overrides):
    leaves = [tensor.detach().requires_grad_() for tensor in case.inputs.values()]
    boundaries = {} if "cp_context" in overrides else case.cu_seqlens()
    results = attend(*leaves, **boundaries | case.options | overrides, return_stats=True)
    return named(leaves, results, case.grad_output)


def whole(case, context):
    """The results of all ranks together."""
    return {name: context.gather(x, 0) for name, x in actual(case.shard(context), cp_context=context).items()}


def error_of(name, got, want):
    """A row that sees no key must have the maximum -inf exactly."""
    if name == "row_max" and got.shape == want.shape:
        both_empty = (got.isneginf() & want.isneginf().to(got.device)).cpu()
        got, want = got.cpu().masked_fill(both_empty, 0), want.cpu().masked_fill(both_empty, 0)
    return oracle.relative_error(got, want)


def assert_right(runs, want, dtype, statistics_dtype=torch.float32):
    """`runs` maps a label to named results. A failure shows every error of every run, with * on those too large."""
    errors = {label: {name: error_of(name, got[name], want[name]) for name in got} for label, got in runs.items()}

    def within(name, error):
        return error <= limit(name, statistics_dtype if name.startswith("row") else dtype, "typical")

    table = [
        f"{label}: "
        + "  ".join(f"{name} {error:.1e}{'' if within(name, error) else '*'}" for name, error in run.items())
        for label, run in errors.items()
    ]
    if any("*" in line for line in table):
        raise AssertionError("\n".join(["relative errors", *table]))


def check(case, **overrides):
    runs = on_every_kernel(case.device, lambda: actual(case, **overrides))
    if case.device.type == "cuda":  # The runs above ask for deterministic algorithms.
        runs["in any order"] = actual(case, **overrides)
    assert_right(runs, expected(case), case.grad_output.dtype)
    return runs
