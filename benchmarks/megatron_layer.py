"""Times Megatron-Core's GDN layer on a GPU, projections included, on deltarelay and on FLA.

python benchmarks/megatron_layer.py          # at Qwen3.5-9B's sizes, unpacked and packed
"""

import argparse
import importlib
import os
import sys

import torch
import torch.distributed as dist

import deltarelay
from deltarelay._cli.bench.timing import Timer
from mixer import HEADS, SIZE, WIDTH, measure, on_fla

DEVICE, HIDDEN, KEY_HEADS = "cuda", 4096, 16
# Megatron-Core 0.21 imports the first names, which FLA 0.6.2 does not have.
MOVED = {"fla.modules.convolution": "fla.modules.causal_conv1d", "fla.modules.l2norm": "fla.modules.norm.l2norm"}


def make_layers(with_fla):
    """They have the same weights, Megatron's own linear layers and PyTorch's norm."""
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
    from megatron.core.transformer import ModuleSpec, TransformerConfig

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=16,
        linear_num_key_heads=KEY_HEADS,
        linear_num_value_heads=HEADS,
        linear_key_head_dim=SIZE,
        linear_value_head_dim=SIZE,
        linear_conv_kernel_dim=WIDTH,
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        bf16=True,
        params_dtype=torch.bfloat16,
    )
    parts = tensor_parallel.ColumnParallelLinear, WrappedTorchNorm, tensor_parallel.RowParallelLinear
    stock = ModuleSpec(GatedDeltaNet, submodules=GatedDeltaNetSubmodules(*parts))
    specs = {"deltarelay": deltarelay.megatron.convert_spec(stock)} | ({"FLA": stock} if with_fla else {})
    groups = ProcessGroupCollection.use_mpu_process_groups()
    layers = {name: spec(config, layer_number=1, pg_collection=groups) for name, spec in specs.items()}
    # Megatron's own bias of 1 forgets within a token. These are the steps of `mixer.py`.
    layers["deltarelay"].dt_bias.data.copy_((1e-3 * 100 ** torch.rand(HEADS)).expm1().log())
    for layer in layers.values():
        layer.to(DEVICE, torch.bfloat16).load_state_dict(layers["deltarelay"].state_dict())
    return layers


def packing(tokens, documents):
    from megatron.core.packed_seq_params import PackedSeqParams

    boundaries = (torch.arange(documents + 1, device=DEVICE) * tokens // documents).int()
    return PackedSeqParams("thd", boundaries, boundaries)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--documents", type=int, default=8, help="of the packed row")
    parser.add_argument("--no-fla", action="store_true")
    parser.add_argument("--fla-replay", action="store_true", help="try only the recorded winners, where there are any")
    arguments = parser.parse_args()
    if not arguments.no_fla:
        on_fla("gdn", arguments.fla_replay)
        sys.modules.update({old: importlib.import_module(new) for old, new in MOVED.items()})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    layers, timer = make_layers(not arguments.no_fla), Timer(DEVICE, 30, 1)
    x = torch.randn(arguments.tokens, 1, HIDDEN, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    print(f"| {'row':8} | {'kernels':10} | forward |   both | kept MiB | differs by |")
    for row, params in {"unpacked": None, "packed": packing(arguments.tokens, arguments.documents)}.items():
        first = None
        for name, layer in layers.items():

            def call(layer=layer, params=params):
                return layer(x, None, packed_seq_params=params)[0]

            output, figures = measure(call, [x, *layer.parameters()], timer)
            first = output.float() if first is None else first
            print(f"| {row:8} | {name:10} | {figures} | {(output - first).norm() / first.norm():10.1e} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(main())
