"""Trains tiny models with the real trainers, stock and split, on ranks that are processes.

    trainer_runs.py DEVICE FOLDER RANKSxCP_SIZE[,RUN...] ...

A CP_SIZE of 0 is the stock trainer on the stock model, with a row for each document. The first rank of each launch
saves every run's gradients, logs and predictions in FOLDER.
"""

import os
import sys
from pathlib import Path

import datasets
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from deltarelay import hf
from hf_models import VOCABULARY, collated, make_documents, make_model, make_vision_model, packed, padded, with_pictures

LENGTHS = (70, 3, 2, 37, 43, 10, 77, 78)  # They fill four rows of 80.
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.05,
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "bf16": False,
    "dataloader_pin_memory": False,
    "include_num_input_tokens_seen": "non_padding",
}
CONFIGS = {
    transformers.Seq2SeqTrainer: transformers.Seq2SeqTrainingArguments,
    trl.SFTTrainer: trl.SFTConfig,
    trl.DPOTrainer: trl.DPOConfig,
}


class Record(transformers.TrainerCallback):
    def __init__(self):
        self.found = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        for name, parameter in model.named_parameters():
            if (x := parameter.grad) is not None:
                whole = x.full_tensor() if isinstance(x, DTensor) else x
                self.found[f"{state.global_step} {name}"] = whole.to("cpu", copy=True)

    def on_log(self, args, state, control, logs, **_):
        for name, value in logs.items():
            if not name.endswith(("time", "second")):
                self.found[f"{state.global_step} {name}"] = torch.tensor(value, dtype=torch.float64)


def rows(examples):
    batch = padded([torch.tensor(each["input_ids"]) for each in examples], "right")
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def texts(lengths=LENGTHS):
    return datasets.Dataset.from_dict({"input_ids": [each.tolist() for each in make_documents(lengths)]})


def tokenizer():
    words = tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0")
    parser = tokenizers.Tokenizer(words)
    parser.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=parser, eos_token="w0", pad_token="w0")


def lora():
    return peft.LoraConfig(target_modules=["in_proj_qkv", "k_proj"], init_lora_weights=False, task_type="CAUSAL_LM")


class Launch:
    """Each public method is one run, and returns what must be the same with and without a split."""

    def __init__(self, device, folder, cp_size):
        self._device, self._folder, self._cp_size = device, folder, cp_size
        self._replicas = int(os.environ["WORLD_SIZE"]) // max(cp_size, 1)

    def _trainer(self, kind, model, arguments=(), **others):
        config = CONFIGS.get(kind, transformers.TrainingArguments)
        arguments = config(self._folder, **ARGUMENTS | {"use_cpu": self._device == "cpu"} | dict(arguments))
        own = (
            {"data_collator": rows}
            if config.__module__.startswith("transformers")
            else {"processing_class": tokenizer()}
        )
        others = {"train_dataset": texts(), "callbacks": [record := Record()]} | own | others
        if self._cp_size:
            kind, others = hf.context_parallel(kind), others | {"cp_size": self._cp_size}
        trainer, tokens = kind(model, args=arguments, **others), []
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.found, trainer.tokens = record.found, tokens
        head = next(each for name, each in trainer.model.named_modules() if name.endswith("layers.0"))
        head.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[:2].numel()))
        return trainer

    def _train(self, *given, **others):
        trainer = self._trainer(*given, **others)
        trainer.train()
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        return trainer.found

    def _in_slices(self, model):
        return hf.enable(model, low_memory=True, slice_tokens=16) if self._cp_size else model

    def all_documents_in_one_step(self):
        arguments = {"gradient_accumulation_steps": 4 // self._replicas, "max_steps": 1}
        trainer = self._trainer(transformers.Trainer, make_model("Qwen3_5"), arguments)
        trainer.train()
        if self._cp_size > 1:
            dist.all_reduce(tokens := torch.tensor(sum(trainer.tokens), device=trainer.args.device))
            assert tokens == sum(LENGTHS)  # Each went through one rank.
        return trainer.found

    def evaluation_and_predictions(self):
        def metrics(prediction):
            return {"accuracy": (prediction.predictions.argmax(2)[:, :-1] == prediction.label_ids[:, 1:]).mean()}

        data = texts((9, 9, 9, 9, 9))
        trainer = self._trainer(
            transformers.Trainer, self._in_slices(make_model("KimiLinear")), compute_metrics=metrics
        )
        trainer.evaluate(data)
        objects = trainer.accelerator.gather_for_metrics(["text"])
        logits = torch.from_numpy(trainer.predict(data).predictions)
        return trainer.found | {"logits": logits, "objects": torch.tensor(len(objects))}

    def flattened_with_lora_in_slices(self):
        torch.manual_seed(0)
        model = self._in_slices(peft.get_peft_model(make_model("Qwen3_5"), lora()))
        collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True) if self._cp_size else rows
        options = {"cp_options": {"layout": "zigzag"}} if self._cp_size else {}
        found = self._train(transformers.Trainer, model, data_collator=collator, eval_dataset=texts(), **options)
        return {name: x for name, x in found.items() if "flos" not in name}  # Those count the padding.

    def label_smoothing(self):
        arguments = {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 2}
        return self._train(transformers.Trainer, make_model("Qwen3_5"), arguments, eval_dataset=texts())

    def a_loss_of_the_callers(self):
        class Penalising(transformers.Trainer):
            def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
                result = model(**inputs)
                peaks = result.logits.logsumexp(2) * inputs["attention_mask"]
                return result.loss + peaks.square().mean() + self.model.lm_head.weight.square().sum()

        return self._train(Penalising, make_model("Qwen3_5"))

    def a_step_of_the_callers_that_counts_labels(self):
        class Counting(transformers.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                labels = inputs["labels"][:, 1:].ne(-100).sum()
                assert self.accelerator.reduce(labels) == self.accelerator.gather(labels).sum() == num_items_in_batch
                loss = model(**inputs, num_items_in_batch=num_items_in_batch).loss * self.accelerator.num_processes
                self.accelerator.backward(loss)
                return loss.detach()

        return self._train(Counting, make_model("Qwen3_5"))

    def evaluating_first(self):
        """On several ranks the stock trainer would then train without DDP."""
        trainer = self._trainer(transformers.Trainer, make_model("Qwen3_5"))
        if self._cp_size:
            trainer.evaluate(texts())
            trainer.found.clear()
        trainer.train()
        return trainer.found

    def the_size_of_neftunes_noise(self):
        model, sizes = make_model("Qwen3_5"), []
        model.model.embed_tokens.register_forward_hook(
            lambda self, _, x: sizes.append(self.neftune_noise_alpha / x.shape[1] ** 0.5)
        )
        self._train(transformers.Trainer, model, {"neftune_noise_alpha": 5.0})
        return {"sizes": torch.tensor(sizes)}

    def generating(self):
        trainer = self._trainer(transformers.Seq2SeqTrainer, make_model("Qwen3_5"), {"predict_with_generate": True})
        trainer.processing_class = tokenizer()
        return {"tokens": torch.from_numpy(trainer.predict(texts((9, 9)), max_length=12).predictions)}

    def a_loss_function(self):
        def loss(result, labels, num_items_in_batch):
            peaks = result.logits.logsumexp(2) * (labels >= 0)
            return peaks.sum() / num_items_in_batch + peaks.max()

        return self._train(transformers.Trainer, make_model("Qwen3_5"), compute_loss_func=loss)

    def a_mean_for_each_replica(self):
        return self._train(transformers.Trainer, make_model("Qwen3_5"), {"average_tokens_across_devices": False})

    def the_routers_loss(self):
        model = make_model("Qwen3_5Moe")
        model.config.output_router_logits, model.router_aux_loss_coef = True, 0.5
        return self._train(transformers.Trainer, model, {"ddp_find_unused_parameters": True})

    def images(self):
        data = [with_pictures(length, (1, 4, 8), 2, (2, 4, 2), 1) for length in LENGTHS]
        arguments = {"remove_unused_columns": False}
        return self._train(
            transformers.Trainer, make_vision_model(), arguments, train_dataset=data, data_collator=collated
        )

    def a_stream_and_a_collator_that_draws(self):
        def collator(examples):
            batch = rows(examples)
            return batch | {"labels": batch["labels"].masked_fill(torch.rand(batch["labels"].shape) < 0.3, -100)}

        arguments = {"dataloader_num_workers": 1, "accelerator_config": {"dispatch_batches": False}}
        data = texts().to_iterable_dataset()
        return self._train(
            transformers.Trainer, make_model("Qwen3_5"), arguments, train_dataset=data, data_collator=collator
        )

    def a_batch_too_short_to_split(self):
        arguments = {"per_device_eval_batch_size": 1}
        trainer = self._trainer(transformers.Trainer, make_model("Qwen3_5"), arguments)
        return {"logits": torch.from_numpy(trainer.predict(texts((1, 1, 1))).predictions)}

    def resuming(self):
        arguments = {"per_device_train_batch_size": 1, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        whole = self._train(transformers.Trainer, make_model("Qwen3_5"), arguments)
        trainer = self._trainer(transformers.Trainer, make_model("Qwen3_5"), arguments)
        trainer.train(f"{self._folder}/checkpoint-2")
        for name in ("2 lm_head.weight", "3 loss", "3 num_input_tokens_seen"):
            torch.testing.assert_close(trainer.found[name], whole[name])
        return trainer.found

    def sft_packing(self):
        """One step holds all documents, since packing changes their order."""
        examples = 4 if self._cp_size else 8
        arguments = {"packing": bool(self._cp_size), "max_length": 80, "include_num_input_tokens_seen": "no"}
        arguments["per_device_train_batch_size"] = examples // self._replicas
        found = self._train(trl.SFTTrainer, self._in_slices(make_model("Qwen3_5")), arguments)
        return {name: x for name, x in found.items() if "flos" not in name}

    def sft_padding_with_lora(self):
        arguments = {"gradient_accumulation_steps": 2, "loss_type": "dft"}
        return self._train(trl.SFTTrainer, make_model("Qwen3_5"), arguments, peft_config=lora(), eval_dataset=texts())

    def sft_label_smoothing(self):
        arguments = {"label_smoothing_factor": 0.1, "gradient_checkpointing": False}
        return self._train(trl.SFTTrainer, make_model("Qwen3_5"), arguments)

    def sft_the_routers_loss(self):
        arguments = {"router_aux_loss_coef": 0.5, "ddp_find_unused_parameters": True, "gradient_accumulation_steps": 2}
        return self._train(trl.SFTTrainer, make_model("Qwen3_5Moe"), arguments)

    def dpo(self):
        words = [" ".join(f"w{each}" for each in document[:12].clamp_min(1)) for document in make_documents(LENGTHS)]
        answers = [f" {each}" for each in words]
        data = datasets.Dataset.from_dict({"prompt": words, "chosen": answers[::-1], "rejected": answers})
        reference = make_model("Qwen3_5")
        reference.lm_head.weight.data *= 0.9
        return self._train(trl.DPOTrainer, make_model("Qwen3_5"), train_dataset=data, ref_model=reference)

    def _ten_steps_in_bfloat16(self):
        arguments = {"packing": True, "max_length": 80, "per_device_train_batch_size": 4, "max_steps": 10, "bf16": True}
        return self._train(trl.SFTTrainer, make_model("Qwen3_5"), arguments)

    def sft_under_fsdp(self):
        """The stock side stays on DDP."""
        arguments = {"gradient_accumulation_steps": 2}
        if self._cp_size > 1:
            arguments |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
        trainer = self._trainer(trl.SFTTrainer, self._in_slices(make_model("Qwen3_5")), arguments, eval_dataset=texts())
        if self._cp_size > 1 and self._device == "cpu":  # accelerate takes up the plugin only on accelerators.
            state = AcceleratorState()
            state.distributed_type, trainer.is_fsdp_enabled = DistributedType.FSDP, True
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**trainer.args.fsdp_plugin_args)
        trainer.train()
        trainer.evaluate()
        assert self._cp_size < 2 or isinstance(trainer.model.model.layers[0].mlp.up_proj.weight, DTensor)
        return trainer.found


RUNS = [name for name in vars(Launch) if not name.startswith("_")]


def check_a_mesh(device, shape):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("dp", "cp"))
    for given in (mesh, mesh["cp"]):
        shard = hf.shard_batch(hf.enable(make_model("Qwen3_5"), group=given), packed(make_documents([12])))
        assert shard["position_ids"][0, 0] == 12 // shape[1] * mesh.get_local_rank("cp")


def check_refusals(launch):
    prompted = peft.get_peft_model(
        make_model("Qwen3_5"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for model, arguments, message in (
        (prompted, {}, "an adapter must not add tokens"),
        (make_model("Qwen3_5"), {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches must be off"),
        (make_model("Qwen3_5"), {"train_sampling_strategy": "batch_rebalance"}, "must not deal to every rank"),
    ):
        with pytest.raises(ValueError, match=message):
            launch._trainer(transformers.Trainer, model, arguments)


def run_rank(rank, ranks, cp_size, port, device, folder, runs):
    # NCCL takes several ranks on one GPU if it believes that they are on different hosts.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"rank{rank}")
    os.environ["WORLD_SIZE"] = str(ranks)
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
        os.environ["LOCAL_RANK"] = str(rank if device == "cpu" else 0)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    name = f"{ranks}x{cp_size}"
    launch = Launch(device, str(folder / name), cp_size)
    found = {run: getattr(launch, run)() for run in runs}
    if cp_size > 1:
        check_a_mesh(device, (ranks // cp_size, cp_size))
        check_refusals(launch)
    if rank == 0:
        torch.save(found, folder / f"{name}.pt")


def main(device, folder, *launches):
    """On the CPU the ranks are forks, so that all launches share the frameworks' imports."""
    method = "fork" if device == "cpu" else "spawn"
    for launch in launches:
        name, *runs = launch.split(",")
        ranks, cp_size = map(int, name.split("x"))
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        arguments = ranks, cp_size, store.port, device, Path(folder), runs or RUNS
        torch.multiprocessing.start_processes(run_rank, arguments, ranks, start_method=method)


if __name__ == "__main__":
    main(*sys.argv[1:])
