"""Times hybrid models of transformers with random weights: of every four layers, three recurrent and one of attention.

python benchmarks/models.py train      # on a GPU: a step at Qwen3.5-9B's sizes, beside FLA under Liger
python benchmarks/models.py layer      # on a GPU: one of its recurrent layers
python benchmarks/models.py prefill    # on the CPU: a prompt, against stock transformers
"""

import argparse
import importlib
import inspect
import statistics
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import transformers

import deltarelay
import mixer
from deltarelay._cli.bench.timing import Timer

QWEN_9B = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16, "num_key_value_heads": 4}
VOCABULARY = 248320
SMALL = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}
PREFILL_MODELS = {
    "Qwen3_5": SMALL | {"num_key_value_heads": 2, "linear_num_value_heads": 16},
    "KimiLinear": SMALL | {"num_key_value_heads": 8, "linear_num_heads": 8, "mlp_layer_types": ["dense"] * 4},
}
# Liger cannot be undone, so its rows come last.
ROWS = ("enable", "low_memory", "enable+liger", "low_memory+liger", "fla+liger")


def make_model(family, sizes, vocabulary, device, dtype, layers=4):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    kinds = ["full_attention" if layer % 4 == 3 else "linear_attention" for layer in range(layers)]
    no_tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = model_class.config_class(
        **sizes, **no_tokens, num_hidden_layers=layers, layer_types=kinds, vocab_size=vocabulary
    )
    torch.manual_seed(0)
    with torch.device(device):
        return model_class._from_config(config, dtype=dtype)


@contextmanager
def on_deltarelay(model, **options):
    try:
        yield deltarelay.hf.enable(model, **options)
    finally:
        deltarelay.hf.disable(model)


def on_fla(model, mix):
    """The recurrent layers take FLA's convolution, recurrence and norm. Attention stays PyTorch's."""

    def forward(layer, hidden_states, **_):
        qkv, g, beta, gate = (
            part(hidden_states) for part in (layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b, layer.in_proj_z)
        )
        weights = {"conv_weight": layer.conv1d.weight.squeeze(1), "norm_weight": layer.norm.weight}
        rates = {"A_log": layer.A_log, "dt_bias": layer.dt_bias}
        output = mix(
            qkv, g, beta, gate.view(*beta.shape, -1), **weights, **rates, key_heads=layer.num_k_heads, activation="silu"
        )[0]
        return layer.out_proj(output.flatten(2))

    return mock.patch.object(
        type(next(each for each in model.modules() if hasattr(each, "conv1d"))), "forward", forward
    )


def on_fallbacks(model):
    """The PyTorch code of transformers, even where other kernels are installed."""
    source, stack = sys.modules[type(model).__module__], ExitStack()
    for name in ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"):
        if hasattr(source, name):
            stack.enter_context(mock.patch.object(source, name, inspect.unwrap(getattr(source, name))))
    return stack


def train(arguments):
    stock = make_model("Qwen3_5", QWEN_9B, VOCABULARY, "cuda", torch.bfloat16, arguments.layers).train()
    stock.gradient_checkpointing_enable(offload=arguments.offload)
    model = stock
    if arguments.lora:
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(
            stock, peft.LoraConfig(r=16, target_modules="all-linear"), autocast_adapter_dtype=False
        )
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.grad = torch.zeros_like(parameter)
    slices = {} if arguments.slice_tokens is None else {"slice_tokens": arguments.slice_tokens}
    switches = {
        "enable": partial(on_deltarelay, stock),
        "low_memory": partial(on_deltarelay, stock, low_memory=True, **slices),
    }
    if "fla+liger" in arguments.rows:
        switches["fla"] = partial(on_fla, stock, mixer.on_fla("gdn", arguments.fla_replay))

    def step(row, tokens):
        """Milliseconds, peak MiB, the loss and the gradients' norm; None if memory runs out."""
        model.zero_grad(set_to_none=False)
        input_ids = torch.randint(VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(0)).cuda()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        try:
            with switches[row.removesuffix("+liger")]():
                loss = model(input_ids=input_ids, labels=input_ids, use_cache=False).loss
                loss.backward()
                torch.cuda.synchronize()
        except torch.OutOfMemoryError:
            return None
        figures = 1e3 * (time.perf_counter() - start), (torch.cuda.max_memory_allocated() - before) / 2**20
        norms = [each.grad.norm(dtype=torch.float32) for each in model.parameters() if each.requires_grad]
        return *figures, loss.item(), torch.stack(norms).norm().item()

    print(
        f"{arguments.layers} layers, one document, bfloat16, checkpointed, no optimiser; median of {arguments.repeats}."
    )
    print("Peak memory is beyond the weights and their gradients.\n")
    print(f"| {'tokens':>7} | {'kernels':16} | step ms | peak MiB | KiB a token |    loss | gradient norm |")
    for with_liger in (False, True):
        rows = [row for row in arguments.rows if row.endswith("+liger") == with_liger]
        if with_liger and rows:
            importlib.import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3_5(model=stock)
        for tokens in arguments.tokens or [131072]:
            for row in rows:  # A peer compiles for each length.
                step(row, tokens if row != "low_memory" and arguments.repeats > 1 else min(tokens, 16384))
            # The card's clock drifts, so the rows take turns.
            rounds = [[step(row, tokens) for row in rows] for _ in range(arguments.repeats)]
            for row, *runs in zip(rows, *rounds, strict=True):
                figures = "out of memory"
                if None not in runs:
                    ms, mib, loss, norm = map(statistics.median, zip(*runs, strict=True))
                    figures = f"{ms:7.0f} | {mib:8.0f} | {1024 * mib / tokens:11.1f} | {loss:7.4f} | {norm:13.4f}"
                print(f"| {tokens:7} | {row:16} | {figures} |", flush=True)


def layer(arguments):
    (tokens,) = arguments.tokens or [32768]
    model = deltarelay.hf.enable(make_model("Qwen3_5", QWEN_9B, 256, "cuda", torch.bfloat16))
    part = model.model.layers[0].linear_attn
    x = torch.randn(1, tokens, QWEN_9B["hidden_size"], device="cuda", dtype=torch.bfloat16, requires_grad=True)
    _, figures = mixer.measure(partial(part, x), [x, *part.parameters()], Timer("cuda", 30, 1))
    print(f"|  tokens | forward |   both | kept MiB |\n| {tokens:7} | {figures} |")


def timed_prefill(model, input_ids, clock):
    """The last logits, and milliseconds: of the whole call, and within the recurrent layers."""
    marks = []
    with ExitStack() as hooks:
        for layer in (each for each in model.modules() if hasattr(each, "conv1d")):
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_: marks.append(-clock())))
            hooks.enter_context(layer.register_forward_hook(lambda *_: marks.append(clock())))
        start = clock()
        logits = model(input_ids, logits_to_keep=1).logits
        return logits, 1e3 * (clock() - start), 1e3 * sum(marks)


@torch.inference_mode()
def prefill(arguments):
    (tokens,), clock = arguments.tokens or [2048], time.process_time if arguments.processor_time else time.perf_counter
    input_ids = torch.randint(32768, (1, tokens))
    print(f"{tokens} tokens, width {SMALL['hidden_size']}, float32, {torch.get_num_threads()} threads; medians of 3.\n")
    print("| model      | part             | stock ms | deltarelay ms | speed-up | logits differ by |")
    for family, sizes in PREFILL_MODELS.items():
        model = make_model(family, sizes, 32768, "cpu", torch.float32).eval()
        stock, ours = [], []
        for switched, runs in [(on_fallbacks, stock), (on_deltarelay, ours)] * 3:
            with switched(model):
                runs.append(timed_prefill(model, input_ids, clock))
        difference = (ours[0][0] - stock[0][0]).norm() / stock[0][0].norm()
        for column, part in enumerate(("whole model", "recurrent layers"), 1):
            before, after = (statistics.median(run[column] for run in runs) for runs in (stock, ours))
            figures = f"{before:8.0f} | {after:13.0f} | {before / after:8.2f} | {difference:16.1e}"
            print(f"| {family:10} | {part:16} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    tasks = {"train": train, "layer": layer, "prefill": prefill}
    add = parser.add_argument
    add("task", choices=tasks)
    add("--tokens", type=int, nargs="+", help="default: 131,072 to train, 32,768 for a layer, 2,048 to prefill")
    add("--rows", nargs="+", choices=ROWS, default=ROWS[1:], help="to train; `enable` alone builds all the logits")
    add("--layers", type=int, default=4, help="to train; Qwen3.5-9B has 32")
    add("--repeats", type=int, default=3)
    add("--lora", action="store_true", help="train adapters of rank 16 on every linear layer, with PEFT")
    add("--offload", action="store_true", help="keep the checkpoints on the host")
    add("--slice-tokens", type=int)
    add("--fla-replay", action="store_true", help="try only FLA's recorded winners, where there are any")
    add("--processor-time", action="store_true", help="for prefill on a busy machine, with one thread")
    arguments = parser.parse_args()
    print(f"transformers {transformers.__version__}, torch {torch.__version__}")
    return tasks[arguments.task](arguments)


if __name__ == "__main__":
    sys.exit(main())
