from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ._transport import Transport

version: str
most_tokens: int

class CudaDeviceInfo:
    name: str
    major: int
    minor: int
    multiprocessors: int
    memory_bytes: int

class SystemInfo:
    cpu_instruction_sets: list[str]
    cpu_instruction_set: str
    has_cuda: bool
    cuda_devices: list[CudaDeviceInfo]
    cuda_error: str

class SavedSize:
    per_token: int
    fixed: int

class Communicator:
    rank: int

class Context:
    tokens: int
    shard: list[tuple[int, int]]
    copied_tokens: int
    method: str
    splits_heads: bool
    differs_from_zigzag_row: bool
    compared_calls: int
    def __init__(self, cu_seqlens: Tensor, communicator: Communicator, options: dict[str, Any]) -> None: ...
    def name_forward(self, place: int) -> None: ...
    def refuse_call(self) -> None: ...
    def gather(self, local: Tensor, dim: int) -> Tensor: ...
    def share_states(self, final_state: Tensor) -> Tensor: ...

class Wire:
    latency_seconds: float
    bytes_per_second: float

class Costs:
    value_heads: int
    key_dim: int
    value_dim: int
    ranks_per_node: int
    inside_node: Wire
    between_nodes: Wire

class Activity:
    sender: int
    receiver: int
    begin_seconds: float
    end_seconds: float

class PassForecast:
    rounds: int
    total_bytes: int
    memory_bytes: int
    seconds: float
    activities: list[Activity]

class Forecast:
    method: str
    is_automatic: bool
    forward: PassForecast
    backward: PassForecast

class AttentionForecast:
    method: str
    is_automatic: bool
    held_areas: list[int]
    areas: list[int]
    area_in_step: int
    rounds: int
    forward_bytes: int
    backward_bytes: int
    key_bytes: int
    forward_seconds: float
    backward_seconds: float
    waiting_seconds: float

class SparsePassForecast:
    name: str
    held_areas: list[int]
    areas: list[int]
    rounds: int
    bytes: int
    key_bytes: int
    kernel_seconds: float
    transfer_seconds: float

class StepPart:
    name: str
    seconds: float

class StepForecast:
    parts: list[StepPart]
    seconds: float
    slowest: StepPart
    parameters: float
    product_flop: float

def attention_forecast(
    boundaries: Sequence[int],
    ranks: int,
    layout: str,
    method: str,
    degree: int,
    sizes: Sequence[int],
    window: int | None,
    costs: Costs = ...,
    latent: Sequence[int] | None = None,
) -> AttentionForecast: ...
def sparse_forecast(
    boundaries: Sequence[int], ranks: int, layout: str, sizes: Sequence[int], costs: Costs
) -> list[SparsePassForecast]: ...
def step_forecast(
    boundaries: Sequence[int],
    ranks: int,
    layout: str,
    degree: int,
    settings: dict[str, str],
    checkpointing: str,
    frozen: bool,
    costs: Costs,
) -> StepForecast: ...
def forecast(
    boundaries: Sequence[int], ranks: int, layout: str, method: str, group_size: int, degree: int, costs: Costs
) -> Forecast: ...
def system_info() -> SystemInfo: ...
def transport_communicator(transport: Transport) -> Communicator: ...
def thread_communicators(ranks: int, timeout_seconds: int) -> list[Communicator]: ...
def forward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    output_final_state: bool,
    save: bool,
    saved_size: int | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
def saved_bytes(tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None) -> int: ...
def saved_size(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> SavedSize: ...
def check_values(op: str, tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None) -> None: ...
def backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    saved: Tensor,
    grad_output: Tensor,
    grad_final_state: Tensor | None,
    with_initial_state: bool,
) -> tuple[Tensor | None, ...]: ...
def decode(
    tensors: tuple[Any, ...], options: tuple[Any, ...], slots: tuple[Any, ...], output_final_state: bool
) -> tuple[Tensor, Tensor | None]: ...
def prefill(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None, slots: tuple[Any, ...]
) -> Tensor | None: ...
def chunk_transitions(
    tensors: tuple[Any, ...], options: tuple[Any, ...], chunk_size: int
) -> tuple[Tensor, list[int]]: ...
def state_summary(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Tensor, Tensor]: ...
def state_gradient_summary(tensors: tuple[Any, ...], options: tuple[Any, ...], grad_output: Tensor) -> Tensor: ...
def attention_forward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None
) -> tuple[Tensor, Tensor, Tensor]: ...
def attention_backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    result: tuple[Any, ...],
    grad_output: Tensor,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]: ...
def select_keys(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None
) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
def sparse_attention_forward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None
) -> tuple[Tensor, Tensor, Tensor]: ...

sparse_attention_backward = attention_backward

def indexer_loss_forward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None
) -> tuple[Tensor, Tensor]: ...
def indexer_loss_backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    statistics: Tensor,
    grad_loss: Tensor,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor | None]: ...
def latent_attention_forward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context, expand: Callable[..., None]
) -> tuple[Tensor, Tensor, Tensor]: ...
def latent_attention_backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context,
    expand: Callable[..., None],
    contract: Callable[..., None],
    result: tuple[Any, ...],
    grad_output: Tensor,
    deterministic: bool,
) -> tuple[Tensor, Tensor]: ...
def attention_merge(first: tuple[Any, ...], second: tuple[Any, ...], wide: bool) -> tuple[Tensor, Tensor, Tensor]: ...
def convolution_forward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None, output_final_state: bool, save: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
def convolution_saved_bytes(tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context) -> int: ...
def convolution_update(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None, slots: tuple[Any, ...]
) -> Tensor | None: ...
def convolution_prefill(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None, slots: tuple[Any, ...]
) -> Tensor | None: ...
def convolution_backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    saved: Tensor | None,
    grad_output: Tensor,
    grad_final_state: Tensor | None,
    with_residual: bool,
) -> tuple[Tensor | None, ...]: ...
def mixer_forward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    output_final_state: bool,
    save: bool,
    saved_size: int | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]: ...
def mixer_backward(
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    context: Context | None,
    saved: Tensor,
    grad_output: Tensor,
    grad_final_state: Tensor | None,
    grad_final_conv_state: Tensor | None,
) -> tuple[Tensor | None, ...]: ...
def mixer_step(
    tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None, slots: tuple[Any, ...]
) -> Tensor | None: ...
def mixer_saved_bytes(tensors: tuple[Any, ...], options: tuple[Any, ...], context: Context | None) -> int: ...
def mixer_saved_size(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> SavedSize: ...
def norm_forward(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Tensor: ...
def norm_backward(
    tensors: tuple[Any, ...], options: tuple[Any, ...], grad_output: Tensor, with_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None]: ...
def logprobs_forward(tensors: tuple[Any, ...]) -> tuple[Tensor, Tensor]: ...
def logprobs_backward(tensors: tuple[Any, ...], logsumexp: Tensor, grad_output: Tensor, overwrite: bool) -> Tensor: ...
