"""The recurrent layers' input projections, taken together, against the same modules called one by one."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

pytest.importorskip("transformers")

from deltarelay.hf._projections import project


def make_groups(device):
    torch.manual_seed(0)
    widths = [[24, 24, 200], [3], [130], [5]]
    return [[nn.Linear(16, width, bias=False, device=device) for width in group] for group in widths]


def one_by_one(x, *groups):
    return [torch.cat([layer(x) for layer in group], -1) for group in groups]


def results(function, x, groups):
    outputs = function(x, *groups)
    leaves = [each for each in (x, *(layer.weight for group in groups for layer in group)) if each.requires_grad]
    return outputs, torch.autograd.grad(sum(output.float().square().sum() for output in outputs), leaves)


@pytest.mark.parametrize("frozen", ["nothing", "input", "weights"])
@pytest.mark.parametrize("tokens", [7, 0])
def test_results_and_gradients(device, frozen, tokens):
    groups, x = make_groups(device), torch.randn(tokens, 2, 16, device=device).transpose(0, 1)
    x.requires_grad_(frozen != "input")
    for layer in (layer for group in groups for layer in group):
        layer.requires_grad_(frozen != "weights")
    got = results(project, x, groups)
    assert got[0][0].grad_fn.name() == "_ProductsBackward"
    torch.testing.assert_close(got, results(one_by_one, x, groups), rtol=1e-4, atol=1e-4)


def test_under_autocast(device):
    groups, x = make_groups(device), torch.randn(2, 7, 16, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        got, want = results(project, x, groups), results(one_by_one, x, groups)
    torch.testing.assert_close(got, want, rtol=2e-2, atol=0.2)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda _, __, output: 2 * output),
        lambda layer: layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0]),
        lambda layer: layer.register_full_backward_hook(lambda _, gradients, __: (2 * gradients[0],)),
        lambda layer: setattr(layer, "__class__", Doubling),
        lambda layer: setattr(layer, "forward", lambda x: 2 * x @ layer.weight.T),
        lambda layer: setattr(layer, "forward", nn.Linear(16, 3, bias=False).forward),
        lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(3))),
    ],
)
def test_a_layer_that_does_more_is_called(change):
    groups, x = make_groups("cpu"), torch.randn(2, 7, 16, requires_grad=True)
    change(groups[1][0])
    groups[1][0].weight.requires_grad_(False)
    torch.testing.assert_close(results(project, x, groups), results(one_by_one, x, groups))


def test_a_hook_may_go_between_a_checkpoints_two_passes():
    groups, x = make_groups("cpu"), torch.randn(2, 7, 16, requires_grad=True)

    def checkpointed(*arguments):
        with groups[1][0].register_forward_hook(lambda *_: None):
            return checkpoint(project, *arguments, use_reentrant=False)

    torch.testing.assert_close(results(checkpointed, x, groups), results(one_by_one, x, groups))


def test_only_the_backward_under_autocast():
    groups, x = make_groups("cpu"), torch.randn(2, 7, 16, requires_grad=True)
    losses = [sum(each.sum() for each in function(x, *groups)) for function in (project, one_by_one)]
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.autograd.grad(losses[0], x)
    torch.testing.assert_close(got, torch.autograd.grad(losses[1], x))
