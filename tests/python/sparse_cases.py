"""The inputs of the three sparse ops, what the oracle makes of them, and what the library does."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import pytest
import torch

import oracle
from attention_cases import assert_right, named
from cases import DTYPES, on_every_kernel
from deltarelay import indexer_loss, select_keys, sparse_attention

# Heads and key heads, the sizes of keys and values, and the indexer's heads and size.
SMALL = {"heads": (4, 2), "sizes": (16, 24), "indexer": (3, 20)}
QWEN4 = {"heads": (16, 2), "sizes": (256, 256), "indexer": (16, 256), "group_size": 4, "weights": None}
GLM = {"heads": (64, 64), "sizes": (256, 256), "indexer": (32, 128), "group_size": 16}
LENGTHS = [0, 5, 131, 0, 1, 34]
LEARNED = ("index_q", "index_k", "weights")


@dataclass
class Case:
    tensors: dict  # By token. The padding holds NaN.
    boundaries: list
    group_size: int
    budget: int
    include_tail: bool = True
    scale: float | None = None
    index_scale: float | None = None

    def __getitem__(self, names):
        return [self.tensors.get(name) for name in names.split()]

    @property
    def model(self):
        return self.tensors["q"]

    def having(self, **tensors):
        return replace(self, tensors=self.tensors | tensors)

    def map(self, function):
        return replace(self, tensors={name: function(x) for name, x in self.tensors.items()})

    def documents(self):
        return [self.map(lambda x, rows=slice(*ends): x[rows]) for ends in pairwise(self.boundaries)]

    def where(self, overrides):
        own = {} if "cp_context" in overrides else {"cu_seqlens": torch.tensor(self.boundaries).to(self.model.device)}
        return {"group_size": self.group_size} | own | overrides


def make_case(device, lengths=LENGTHS, dtype="float32", padding=0, weights="float32", exact=False, **options):
    """With `exact`, the indexer's scores have no rounding error, and many tie."""
    options = SMALL | {"group_size": 4, "budget": 6 * options.get("group_size", 4)} | options
    (heads, key_heads), (size, value_size), (index_heads, index_size) = (options.pop(name) for name in SMALL)
    generator, tokens = torch.Generator().manual_seed(sum(lengths)), sum(lengths)
    shapes = {"q": (heads, size), "k": (key_heads, size), "v": (key_heads, value_size), "grad_loss": ()}
    shapes |= {"grad_output": (heads, value_size), "index_q": (index_heads, index_size), "index_k": (index_size,)}
    shapes |= {"weights": (index_heads,)} if weights else {}
    tensors = {name: torch.randn(tokens + padding, *shape, generator=generator) for name, shape in shapes.items()}
    if exact:
        tensors |= {name: tensors[name].round() for name in LEARNED if name in tensors}
        options["index_scale"] = 0.125
    elif weights:
        tensors["weights"] *= index_heads**-0.5
    positions = torch.cat([torch.arange(length) for length in lengths])
    tensors["index_k"][:tokens][(positions + 1) % options["group_size"] != 0] = torch.nan
    for x in tensors.values():
        x[tokens:] = torch.nan
    types = {"weights": weights, "grad_loss": "float32"}
    tensors = {name: x.to(device, DTYPES[types.get(name, dtype)]) for name, x in tensors.items()}
    case = Case(tensors, [0, *accumulate(lengths)], **options)
    return case.having(indices=expected_selection(case)["indices"])


def _joined(case, compute, fills):
    """`compute` of each document, and then `fills` for the padding."""
    parts = [compute(document) for document in case.documents()]
    padding = len(case.model) - case.boundaries[-1]
    return [
        torch.cat([*each, each[0].new_full((padding, *each[0].shape[1:]), fill)])
        for each, fill in zip(zip(*parts, strict=True), fills, strict=True)
    ]


def _in_float64(case):
    return case.map(lambda x: x.detach().double().nan_to_num().requires_grad_() if x.is_floating_point() else x)


def scores_of(document):
    return oracle.indexer_scores(*document["index_q index_k weights"], document.group_size, document.index_scale)


def expected_selection(case):
    def select(document):
        scores = scores_of(document)
        row_max = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).amax(1)
        row_sum = (scores - row_max.nan_to_num(neginf=0)[:, None]).exp().sum(1)
        return oracle.select_keys(scores, case.budget, case.group_size, case.include_tail), row_max, row_sum

    return dict(zip(("indices", "row_max", "row_sum"), _joined(case, select, (-1, -torch.inf, 0)), strict=True))


def selection(case, select=select_keys, **overrides):
    q, k, weights = case["index_q index_k weights"]
    options = {"weights": weights, "include_tail": case.include_tail, "scale": case.index_scale, "return_stats": True}
    results = select(q, k, case.budget, **options | case.where(overrides))
    return dict(zip(("indices", "row_max", "row_sum"), results, strict=True))


def _oracle_attention(case):
    return _joined(
        case,
        lambda each: oracle.sparse_attention(*each["q k v indices"], case.group_size, case.scale),
        (0, -torch.inf, 0),
    )


def expected_attention(case):
    case = _in_float64(case)
    return named(case["q k v"], _oracle_attention(case), case.tensors["grad_output"])


def attention(case, attend=sparse_attention, **overrides):
    leaves = [x.detach().requires_grad_() for x in case["q k v"]]
    results = attend(*leaves, case.tensors["indices"], scale=case.scale, return_stats=True, **case.where(overrides))
    return named(leaves, results, case.tensors["grad_output"])


def for_loss(case, dense=False):
    """With attention's statistics, and for the dense loss without indices."""
    if dense:
        case = replace(case, tensors={name: x for name, x in case.tensors.items() if name != "indices"})
    with torch.no_grad():
        _, row_max, row_sum = _oracle_attention(_in_float64(case))
    return case.having(row_max=row_max.float(), row_sum=row_sum.float())


def _with_gradients(case, loss):
    leaves = {f"d{name}": case.tensors[name] for name in LEARNED if name in case.tensors}
    gradients = torch.autograd.grad(loss, list(leaves.values()), case.tensors["grad_loss"], materialize_grads=True)
    return {"loss": loss.detach()} | dict(zip(leaves, gradients, strict=True))


def expected_loss(case):
    def loss_of(document):
        return [oracle.indexer_loss(scores_of(document), *document["q k indices"], case.group_size, case.scale)]

    case = _in_float64(case)
    return _with_gradients(case, _joined(case, loss_of, [0])[0])


def loss(case, function=indexer_loss, **overrides):
    case = case.map(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    options = {"weights": case.tensors.get("weights"), "index_scale": case.index_scale, "scale": case.scale}
    arguments = case["index_q index_k q k row_max row_sum indices"]
    return _with_gradients(case, function(*arguments, **options | case.where(overrides)))


def step(index_q, index_k, weights, q, k, v, **where):
    indices = select_keys(index_q, index_k, 24, weights=weights, **where)
    output, *statistics = sparse_attention(q, k, v, indices, return_stats=True, **where)
    return (
        output.square().sum()
        + indexer_loss(index_q, index_k, q, k, *statistics, indices, weights=weights, **where).sum()
    )


def gradients_of_step(case, function=step, **overrides):
    leaves = [x.detach().requires_grad_() for x in case["index_q index_k weights q k v"]]
    return dict(enumerate(torch.autograd.grad(function(*leaves, **case.where(overrides)), leaves)))


def assert_best(case, got):
    """The indices have the oracle's form, and differ from its only between scores within rounding of each other."""
    want = case.tensors["indices"]
    assert got.dtype == torch.int32
    assert torch.equal(got < 0, want < 0)
    assert ((got[:, 1:] > got[:, :-1]) | (got[:, 1:] == -1)).all()
    for document in case.having(got=got).documents():
        scores = torch.nn.functional.pad(scores_of(document), (0, 1), value=-torch.inf)
        ours, theirs = (scores.gather(1, x.long() % scores.shape[1]).sort().values for x in document["got indices"])
        torch.testing.assert_close(ours, theirs, rtol=2e-5, atol=2e-5)


def on_all_kernels(case, compute):
    device = case.model.device
    runs = on_every_kernel(device, compute)
    if device.type == "cuda":  # The runs above ask for deterministic algorithms.
        runs["in any order"] = compute()
    return runs


def assert_selected(case, runs, exact=False):
    want = expected_selection(case)
    for label, got in runs.items():
        assert_best(case, got["indices"])
        assert not exact or torch.equal(got["indices"], want["indices"]), label
    assert_right(
        {label: {name: got[name] for name in ("row_max", "row_sum")} for label, got in runs.items()}, want, None
    )


def check_selection(case, exact=False, **overrides):
    assert_selected(case, on_all_kernels(case, lambda: selection(case, **overrides)), exact)


def check_attention(case, **overrides):
    runs = on_all_kernels(case, lambda: attention(case, **overrides))
    assert_right(runs, expected_attention(case), case.model.dtype)


def check_loss(case, dense=False, **overrides):
    case = for_loss(case, dense)
    assert_right(on_all_kernels(case, lambda: loss(case, **overrides)), expected_loss(case), case.model.dtype)


def check_dense_loss(case, **overrides):
    check_loss(case, dense=True, **overrides)


each_check = pytest.mark.parametrize("check", [check_selection, check_attention, check_loss, check_dense_loss])
each_op = pytest.mark.parametrize("op", [selection, attention, loss])
