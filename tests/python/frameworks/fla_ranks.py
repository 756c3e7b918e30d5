"""One of four Gloo processes, which form two pairs. fla_stock.py starts them."""

from dataclasses import fields
from datetime import timedelta
from importlib import import_module
from itertools import product

import pytest
import torch
import torch.distributed as dist
from fla.ops.cp.context import FLACPContext, build_cp_context, get_cp_cu_seqlens
from torch.nn.functional import cross_entropy, silu
from torch.nn.parallel import DistributedDataParallel

import deltarelay
import oracle
from fla_calls import THEIRS
from fla_models import LABELS, LENGTHS, boundaries, make_model
from hf_models import assert_agree, make_documents, packed

causal_conv1d, chunk_gated_delta_rule = THEIRS["causal_conv1d"], THEIRS["chunk_gated_delta_rule"]


def own_part(x, group, layout="contiguous"):
    """As FLA's callers cut a row."""
    rank, ranks = group.rank(), group.size()
    parts = x.chunk(2 * ranks, 1)
    return torch.cat([parts[rank], parts[-1 - rank]] if layout == "zigzag" else parts[2 * rank : 2 * rank + 2], 1)


def summed(x, group):
    x = x.detach().clone()
    dist.all_reduce(x, group=group)
    return x


def step(model, documents, group, layout):
    """This rank's share of the loss, and the logits of the group's row."""
    batch, context = packed(documents), build_cp_context(boundaries(documents), group, layout=layout)
    logits = model(own_part(batch["input_ids"], group, layout), cu_seqlens=context, use_cache=False).logits
    loss = cross_entropy(logits[0], own_part(batch["labels"].roll(-1, 1), group, layout)[0], reduction="sum")
    return loss / LABELS, context.context.gather(logits)[0]


def check_split(rule, want, group, layout):
    model = make_model(rule)
    if layout == "zigzag":
        model.gradient_checkpointing_enable()
    loss, logits = step(model, make_documents(LENGTHS), group, layout)
    loss.backward()
    gradients = {name: summed(each.grad, group) for name, each in model.named_parameters()}
    assert_agree({"loss": summed(loss, group), "logits": logits, **gradients}, want)
    with torch.no_grad():  # On so few tokens, FLA's layers then call the recurrent ops.
        _, logits = step(model.eval(), make_documents(LENGTHS), group, layout)
    assert_agree({"logits": logits}, {"logits": want["logits"]})


def check_data_parallel(rule, want, pair):
    model, documents, is_first = make_model(rule), make_documents(LENGTHS), dist.get_rank() < 2
    wrapped = DistributedDataParallel(model)
    loss, logits = step(wrapped, documents[:1] if is_first else documents[1:], pair, "contiguous")
    (loss * dist.get_world_size()).backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    own = want["logits"][: LENGTHS[0]] if is_first else want["logits"][LENGTHS[0] :]
    assert_agree({"loss": summed(loss, None), "logits": logits, **gradients}, want | {"logits": own})


def check_attributes(group):
    names = [*(each.name for each in fields(FLACPContext)), "num_seqs", "is_cp_enabled"]
    rows = [0, 16], [0, 4, 8, 16], [0, 0, 3, 3, 4, 13, 16, 16], [0, 1, 15, 16], [0, 9, 40]
    for row, layout in product(rows, ("contiguous", "zigzag")):
        arguments = {"cu_seqlens": torch.tensor(row), "group": group, "conv1d_kernel_size": 4, "layout": layout}
        ours, theirs = build_cp_context(**arguments).copy_for_backward(), get_cp_cu_seqlens(**arguments)
        assert repr([getattr(ours, name) for name in names]) == repr([getattr(theirs, name) for name in names])


def check_reuse(group):
    cu_seqlens = torch.tensor([0, 3, 8])
    context = build_cp_context(cu_seqlens, group)
    assert build_cp_context(cu_seqlens.clone() if group.rank() else cu_seqlens, group) is context
    cu_seqlens.numpy()[-1] = 12  # PyTorch does not see this write.
    assert build_cp_context(cu_seqlens, group).cu_seqlens[-1] == 6
    with torch.inference_mode():
        assert not build_cp_context(torch.tensor([0, 14]), group).cu_seqlens.is_inference()


def check_the_calls_of_verl(group):
    """It exchanges the convolution's halo itself, guided by the context. `causal_conv1d` must give the same."""
    comm, row, rank = import_module("fla.ops.cp.comm"), [0, 8, 31, 40], group.rank()
    cu_seqlens = torch.tensor(row)
    context = build_cp_context(cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens, group=group, conv1d_kernel_size=4)
    torch.manual_seed(0)
    x, weight = torch.randn(1, 40, 48, requires_grad=True), torch.randn(48, 4)
    g, beta, incoming = -0.01 * torch.rand(1, 40, 1), torch.rand(1, 40, 1), torch.randn(1, 40, 1, 16)

    def heads(y):
        return silu(y).view(1, -1, 3, 1, 16).unbind(2)

    q, k, v = heads(oracle.causal_conv(x[0], weight, row)[0])
    output, _ = oracle.delta_rule(oracle.l2norm(q), oracle.l2norm(k), v, g, beta, cu_seqlens=row)
    want = {"output": output, "dx": torch.autograd.grad(output, x, incoming)[0]}
    x, g, beta, incoming = (own_part(each, group) for each in (x, g, beta, incoming))

    def recurrence(y, *inputs):
        options = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": True}
        output, _ = chunk_gated_delta_rule(*heads(y), g=g, beta=beta, **options, cp_context=context)
        return output, *torch.autograd.grad(output, inputs, incoming)

    want = {name: own_part(each, group) for name, each in want.items()}
    output, dx = recurrence(causal_conv1d(x, weight, cp_context=context)[0], x)
    assert_agree({"output": output, "dx": dx}, want)

    assert context.pre_num_conv_tokens == (0, 2, 12, 22)[rank]
    halo = comm.conv_cp_send_recv_fwd(x[:, -3:].detach().contiguous(), context.group).requires_grad_()
    valid = torch.arange(context.conv1d_kernel_size - 1, 0, -1) <= context.pre_num_conv_tokens
    extended = torch.cat([halo * valid[:, None], x], 1)
    y = oracle.causal_conv(extended[0], weight, [0, *(context.cu_seqlens_cpu[1:] + 3).tolist()])[0][3:]
    output, dx, dhalo = recurrence(y.float(), x, halo)
    dx[:, -3:] += comm.conv_cp_send_recv_bwd(dhalo, context.group)
    assert_agree({"output": output, "dx": dx}, want)


def check_refusals(pair):
    cu_seqlens, rank = torch.tensor([0, 8]), pair.rank()
    for options, message in (
        ({"cu_seqlens": torch.tensor([0, 7])}, "cu_seqlens must end at a positive multiple of 2, got 7"),
        ({"cu_seqlens": torch.tensor([0, 6]), "layout": "zigzag"}, "cu_seqlens must end at .* of 4, got 6"),
        ({"cu_seqlens": torch.tensor([0, 20 + rank])}, "cu_seqlens must be the same on every rank"),
        ({"cu_seqlens": [0, 8]}, "cu_seqlens must be a tensor"),
        ({"layout": "per_document"}, "layout must be 'contiguous' or 'zigzag', got 'per_document'"),
        ({"use_tf32x3_affine_chain": False}, "use_tf32x3_affine_chain must be True, got False"),
        ({"method": "p2p"}, "keywords must be those of its signature, got method"),
    ):
        with pytest.raises((ValueError, TypeError), match=f"build_cp_context: {message}"):
            build_cp_context(**{"cu_seqlens": cu_seqlens, "group": pair} | options)

    context, x, g = build_cp_context(cu_seqlens, pair), torch.ones(1, 4, 1, 8), torch.zeros(1, 4, 1)
    convolution = THEIRS["ShortConvolution"](8, 2)
    recurrent = THEIRS["fused_recurrent_gated_delta_rule"]
    for function, arguments, name, value in (
        (chunk_gated_delta_rule, (x, x, x, g, g), "initial_state", torch.zeros(1, 1, 8, 8)),
        (chunk_gated_delta_rule, (x, x, x, g, g), "use_graph", True),
        (recurrent, (x, x, x, g, None, None, g), "output_final_state", True),
        (lambda *a, **k: recurrent(*a, beta=g, **k), (x, x, x, g), "gk", x),
        (convolution, (x[:, :, 0],), "output_final_state", True),
    ):
        # Only one rank is at fault, and the other must not wait for it.
        with pytest.raises((ValueError, TypeError) if rank else RuntimeError, match=name if rank else "rank 1"):
            function(*arguments, cu_seqlens=context, **{name: value} if rank else {})


def check_that_one_token_a_rank_is_no_decoding_step(pair):
    convolution, x, rank = THEIRS["ShortConvolution"](8, 2), torch.arange(16.0).view(2, 8), pair.rank()
    with torch.no_grad():
        convolution.weight.fill_(0.1)
        y, _ = convolution(x[None, None, rank], cp_context=build_cp_context(torch.tensor([0, 2]), pair))
    assert_agree({"y": y[0, 0]}, {"y": silu(0.1 * x[: rank + 1].sum(0))})


def main(rank, rendezvous, stock):
    dist.init_process_group("gloo", f"file://{rendezvous}", timedelta(seconds=120), 4, rank)
    pair, _ = dist.new_subgroups(2)
    deltarelay.fla.enable()
    for rule in ("gdn", "kda"):
        check_split(rule, stock[rule], pair, "contiguous" if rank < 2 else "zigzag")
        check_split(rule, stock[rule], dist.group.WORLD, "zigzag")
        check_data_parallel(rule, stock[rule], pair)
    for group in (pair, dist.group.WORLD):
        check_attributes(group)
    check_reuse(pair)
    check_the_calls_of_verl(dist.group.WORLD)
    check_refusals(pair)
    check_that_one_token_a_rank_is_no_decoding_step(pair)
    dist.barrier()
