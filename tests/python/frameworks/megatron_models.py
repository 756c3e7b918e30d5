"""Tiny hybrid models of Megatron-Core, their batches, and the stock layers' results on each document alone."""

from contextlib import contextmanager
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.context_parallel import get_batches_on_this_cp_rank
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories
from megatron.core.models.common.embeddings import rope_utils, rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.gated_delta_net import common, gdn, kda
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import MLATransformerConfig, ModuleSpec, TransformerConfig, multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

import deltarelay
import oracle

VOCABULARY, LIMIT = 64, 2e-4
SETTINGS = {
    "hidden_size": 32,
    "ffn_hidden_size": 32,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "linear_num_key_heads": 2,  # Four ranks cannot divide them.
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "normalization": "RMSNorm",
    "activation_func": F.silu,
    "add_bias_linear": False,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "init_method_std": 0.2,
}
# The layers, in the symbols of a `HybridModel`, and the settings. The first is a `GPTModel`.
MODELS = {
    "gpt": (
        "GG*",
        {
            "experimental_attention_variant": "gdn",
            "linear_attention_freq": 3,
            "linear_num_value_heads": 4,
            "attention_output_gate": True,
            "layernorm_zero_centered_gamma": True,
        },
    ),
    "gdn": ("G*G", {"linear_value_head_dim": 8, "window_size": (20, 0), "softmax_scale": 0.5}),
    "kda": ("K*K", {}),
    "latent": (
        "K+K",
        {
            "multi_latent_attention": True,
            "num_query_groups": 4,
            "q_lora_rank": None,
            "kv_lora_rank": 16,
            "qk_head_dim": 16,
            "qk_pos_emb_head_dim": 8,
            "v_head_dim": 16,
            "rope_type": "rope",
            "kda_two_stage_gates": True,
            "kda_safe_gate": True,
            "kda_lower_bound": -2.0,
        },
    ),
}
# The documents' lengths. Those that are all equal are the rows of an unpacked batch.
BATCHES = {"packed": (70, 1, 2, 39), "repacked": (5, 11, 83, 13), "rows": (40, 40, 40), "short rows": (24, 24)}
STOCK, ERRORS = {}, []


def use_device(device, rank):
    """Megatron names CUDA wherever it allocates or draws."""
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        return
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda x, **_: x
    stand_ins = {"device": lambda *_: torch.device("cpu"), "tensor": lambda values, **_: torch.tensor(values)}
    rotary_pos_embedding.torch = rope_utils.torch = SimpleNamespace(**vars(torch) | stand_ins)
    torch.cuda.is_current_stream_capturing = lambda: False
    generator, random = torch.Generator(), tensor_parallel.random
    torch.cuda.get_rng_state = random._get_cuda_rng_state = lambda *_, **__: generator.get_state()
    random._set_cuda_rng_state = lambda state, **_: generator.set_state(state)


class OnTheCurrentDevice(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if options and options.get("device") == "cuda":
            options = options | {"device": torch.cuda.current_device()}
        return function(*arguments, **options or {})


def arrange(tp=1, cp=1):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, context_parallel_size=cp, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)


class Norm(torch.nn.RMSNorm):
    """Without TransformerEngine, Megatron has no norm that is centred on zero or takes sequence parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.offset = float(config.layernorm_zero_centered_gamma)
        self.weight.sequence_parallel, self.weight.is_rmsnorm_weight = config.sequence_parallel, True

    def forward(self, x):
        return F.rms_norm(x, self.normalized_shape, self.weight + self.offset, self.eps)


class ReplicatedLinear(torch.nn.Linear):
    """Nor a linear layer that every rank holds whole."""

    def __init__(self, inputs, outputs, config, **_):
        super().__init__(inputs, outputs, bias=False)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x), None


class LatentReference(DotProductAttention):
    """Nor a core attention that takes latent attention's arguments."""

    def __init__(self, config, k_channels=None, v_channels=None, **options):
        super().__init__(config, **options)
        self.hidden_size_per_partition = self.num_attention_heads_per_partition * config.v_head_dim


def replace_transformer_engine():
    """Latent attention compares with these two classes, which are None without it. Its linear layers also copy a slice,
    as NCCL needs."""
    multi_latent_attention._up_proj_input = lambda _, x: x.contiguous()
    vars(multi_latent_attention).update(QuantizedTensor=(), TELinear=ReplicatedLinear)


def layer_spec(symbol):
    spec = get_gpt_layer_local_spec(normalization="RMSNorm", multi_latent_attention=symbol == "+")
    parts = spec.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = Norm
    shared = {"in_proj": ColumnParallelLinear, "out_norm": Norm, "out_proj": RowParallelLinear}
    if symbol == "G":
        submodules = common.GatedDeltaNetSubmodules(**shared)
        parts.self_attention = ModuleSpec(gdn.GatedDeltaNet, {"conv_bias": True}, submodules)
    elif symbol == "K":
        shared |= dict.fromkeys(("beta_proj", "f_b_proj", "g_b_proj"), ColumnParallelLinear)
        submodules = kda.KimiDeltaAttentionSubmodules(**shared, f_a_proj=ReplicatedLinear, g_a_proj=ReplicatedLinear)
        parts.self_attention = ModuleSpec(kda.KimiDeltaAttention, submodules=submodules)
    elif symbol == "+":
        parts.self_attention.submodules.linear_kv_down_proj = ReplicatedLinear
    return spec


def make_config(name, **settings):
    """The constructor does not know KDA's settings, and ties context parallelism to heads and TransformerEngine."""
    settings = SETTINGS | MODELS[name][1] | settings
    later = {key: settings.pop(key) for key in list(settings) if key.startswith(("kda_", "dynamic_"))}
    later["context_parallel_size"] = parallel_state.get_context_parallel_world_size()
    tp = parallel_state.get_tensor_model_parallel_world_size()
    kind = MLATransformerConfig if name == "latent" else TransformerConfig
    config = kind(num_layers=len(MODELS[name][0]), tensor_model_parallel_size=tp, **settings)
    vars(config).update(later)
    return config


def build_model(name, config, ours):
    pattern, convert = MODELS[name][0], deltarelay.megatron.convert_spec if ours else lambda spec: spec
    options = {"vocab_size": VOCABULARY, "max_sequence_length": 256, "position_embedding_type": "rope"}
    if name == "gpt":
        model = GPTModel(config, convert(TransformerBlockSubmodules(list(map(layer_spec, pattern)), Norm)), **options)
    else:
        symbols = {"gdn_layer": "G", "kda_layer": "K", "attention_layer": "*", "mla_layer": "+"}
        parts = HybridStackSubmodules(**{key: layer_spec(each) for key, each in symbols.items()}, final_norm=Norm)
        if not ours:
            parts.mla_layer.submodules.self_attention.submodules.core_attention = LatentReference
        spec = convert(ModuleSpec(HybridStack, submodules=parts))
        model = HybridModel(config, spec, hybrid_layer_pattern=pattern, **options)
    return model.to(torch.cuda.current_device())


def make_model(name, **settings):
    """On deltarelay, with its share of the stock model's weights."""
    model = build_model(name, make_config(name, **settings), ours=True)
    for piece in pieces(model):
        piece.data.detach().copy_(STOCK[name]["weights"][piece.key][place_of(piece)])
    return model


def sharded_state(model):
    state = model.sharded_state_dict(metadata={"dp_cp_group": parallel_state.get_data_parallel_group(True)})
    apply_factories(state)
    return state


def pieces(model):
    return [each for each in nested_values(sharded_state(model)) if isinstance(each, ShardedTensor)]


def place_of(piece):
    """In the whole tensor, whose first axes may count the layers."""
    layers, begins = piece.global_offset[: piece.prepend_axis_num], piece.global_offset[piece.prepend_axis_num :]
    return (*layers, *(slice(begin, begin + size) for begin, size in zip(begins, piece.local_shape, strict=True)))


@contextmanager
def gradients_as_weights(model):
    """So that the sharded state says where each gradient lies. They are cleared afterwards."""
    weights = {parameter: parameter.data for parameter in model.parameters()}
    for parameter in weights:
        parameter.data, parameter.grad = parameter.grad, None
    yield
    for parameter, weight in weights.items():
        parameter.data = weight


def whole_tensors(model):
    tensors = {}
    for piece in pieces(model):
        tensors.setdefault(piece.key, torch.zeros(piece.global_shape))[place_of(piece)] = piece.data.detach()
    return tensors


def convolution(x, weight, bias, **_):
    output = oracle.causal_conv(x[0], weight, [0, x.shape[1]])[0]
    return F.silu(output if bias is None else output + bias).float()[None], None


def kda_rule(q, k, v, g, beta, A_log, dt_bias, lower_bound, use_qk_l2norm_in_kernel, **_):
    q, k = map(oracle.l2norm, (q, k)) if use_qk_l2norm_in_kernel else (q, k)
    return oracle.delta_rule(q, k, v, oracle.log_decay(g, A_log, dt_bias, lower_bound), beta)[0].float(), None


def gated_norm(x, gate, weight, bias, **options):
    return oracle.gated_rms_norm(x, gate, weight, **options).float()


@contextmanager
def stock_model(name):
    """The oracle stands where Megatron would call FLA. GDN's recurrence and attention are Megatron's own."""
    for_kda = {"chunk_kda": kda_rule, "rms_norm_gated": gated_norm, "causal_conv1d": convolution}
    with (
        mock.patch.multiple(common, HAVE_FLA=True, l2norm=lambda x: oracle.l2norm(x).float()),
        mock.patch.multiple(gdn, causal_conv1d=convolution),
        mock.patch.multiple(kda, create=True, HAVE_FLA=True, HAVE_FLA_KDA=True, **for_kda),
        OnTheCurrentDevice(),
    ):
        yield build_model(name, make_config(name, gdn_kernel_backend="torch"), ours=False)


def documents(batch):
    """Each has the rows: tokens, labels, and the tokens' places in the batch, from 1."""
    generator, total = torch.Generator().manual_seed(list(BATCHES).index(batch)), sum(BATCHES[batch])
    rows = torch.cat([torch.randint(VOCABULARY, (2, total), generator=generator), 1 + torch.arange(total)[None]])
    return rows.to(torch.cuda.current_device()).split(BATCHES[batch], 1)


def stock_results():
    arrange()
    torch.manual_seed(0)
    results = {}
    for name in MODELS:
        with stock_model(name) as model:
            for key, parameter in model.named_parameters():
                if key.endswith("dt_bias"):  # A state then lasts for about 50 tokens.
                    parameter.data.uniform_(-5, -3.5)
                elif parameter.dim() == 1 and "A_log" in key:
                    parameter.data.uniform_(-0.3, 0.3)
                elif parameter.dim() == 1:
                    parameter.data.uniform_(0.5, 1)
            results[name] = {"weights": whole_tensors(model)}
            for batch in BATCHES:
                losses = torch.cat([model(x[:1], None, None, labels=x[1:2])[0] for x in documents(batch)])
                losses.sum().backward()
                with gradients_as_weights(model):
                    results[name][batch] = losses.detach().cpu(), whole_tensors(model)
    return results


def cut(config, batch, pad_to=1, group=None):
    """This rank's share, by Megatron's own function. The loss mask carries the places, and is 0 in padding."""
    parts, fields = documents(batch), {}
    if len(set(BATCHES[batch])) == 1:
        rows = torch.stack(parts, 1)
    else:
        padded = [F.pad(x, (0, -x.shape[1] % pad_to)) for x in parts]
        rows = torch.cat(padded, 1)[:, None]

        def boundaries(parts):
            return rows.new_tensor([[0, *accumulate(x.shape[1] for x in parts)]]).int()

        fields = {"cu_seqlens": boundaries(parts), "max_seqlen": boundaries(padded).diff().max()[None]}
        fields["cu_seqlens_padded"] = boundaries(padded) if pad_to > 1 else None
    if group is not None:
        fields |= {"local_cp_size": torch.tensor([group.size()]), "dynamic_cp_group": group}
    return get_batches_on_this_cp_rank(
        dict(zip(("tokens", "labels", "loss_mask"), rows, strict=True)) | fields,
        config.linear_cp_layout,
        dynamic_cp=group is not None,
        cp_group=parallel_state.get_context_parallel_group(),
        additional_layouts=[config.attention_cp_layout],
        use_per_sequence_balancing=True,  # With this, it cuts each document without TransformerEngine.
        sequence_parallel=config.sequence_parallel,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        tp_cp_group=parallel_state.get_tensor_and_context_parallel_group(),
    )


def forward(model, share, packed_seq_params=None):
    """The losses of this rank's tokens that are not padding, and their places."""
    batch, others = share.get_batch(), {"cp_batch": share} if isinstance(model, HybridModel) else {}
    params = packed_seq_params or share.get_packed_seq_params()
    losses = model(batch["tokens"], None, None, labels=batch["labels"], packed_seq_params=params, **others)
    real = batch["loss_mask"] > 0
    return losses[real], batch["loss_mask"][real] - 1


def assert_close(got, want, label):
    ERRORS.append(oracle.relative_error(got, want))
    assert ERRORS[-1] < LIMIT, f"{label}: {ERRORS[-1]:.1e}"


def assert_stock(name, model, results, group=None):
    """Runs the backwards of `results`, {batch: its forward}, and compares every loss and gradient."""
    group = group or parallel_state.get_context_parallel_group()
    for batch, (losses, places) in results.items():
        losses.sum().backward()
        whole = losses.new_zeros(sum(BATCHES[batch])).index_add_(0, places, losses.detach())
        dist.all_reduce(whole, group=group)
        assert_close(whole, STOCK[name][batch][0], f"{name}, {batch}, losses")
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, group=group)
        if any(getattr(parameter, mark, False) for mark in ("sequence_parallel", "sum_gradients_across_tp_domain")):
            dist.all_reduce(parameter.grad, group=parallel_state.get_tensor_model_parallel_group())
    with gradients_as_weights(model):
        for piece in pieces(model):
            want = sum(STOCK[name][batch][1][piece.key] for batch in results)[place_of(piece)]
            assert_close(piece.data, want, f"{name}, {list(results)}, {piece.key}")


def check(name, *batches, pad_to=1, **settings):
    """All forwards come before the first backward."""
    model = make_model(name, **settings)
    assert_stock(name, model, {batch: forward(model, cut(model.config, batch, pad_to)) for batch in batches})


RECOMPUTATIONS = [
    {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    {"recompute_granularity": "selective", "recompute_modules": ["gdn", "core_attn"], "is_hybrid_model": True},
]


def checkpoints_are_megatrons():
    for name in MODELS:
        model = make_model(name)
        with stock_model(name) as stock:
            stock.load_state_dict(model.state_dict())
            assert list(model.state_dict()) == list(stock.state_dict()), name
            assert layout_of(model) == layout_of(stock), name
            for got, want in zip(pieces(model), pieces(stock), strict=True):
                assert torch.equal(got.data, want.data), got.key
            for got, want in zip(model.parameters(), stock.parameters(), strict=True):
                assert vars(got) == vars(want), name


def layout_of(model):
    return [each.without_data() for each in nested_values(sharded_state(model))]
