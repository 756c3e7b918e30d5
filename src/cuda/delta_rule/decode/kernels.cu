#include "cuda/delta_rule/decode/kernels.h"

#include "cuda/delta_rule/affine.cuh"
#include "cuda/delta_rule/decode/step.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda {
namespace decode {
namespace {

/// A gather or a scatter.
template <class T>
__global__ void __launch_bounds__(kThreads) move_kernel(const __grid_constant__ SlotArguments arguments) {
  const Place<T> place(arguments);
  const Sequence& sequence = place.sequence;
  const bool scatter = arguments.output.heads > 0;
  if (scatter && sequence.padding) return place.zero_outputs(arguments.output);
  StateTile<T> state(place.head, place.strip);
  state.load(arguments.source, scatter ? sequence.index : sequence.first_slot);
  state.store(arguments.destination, scatter ? sequence.last_slot : sequence.index);
}

__global__ void __launch_bounds__(kThreads) cut_kernel(const __grid_constant__ CutParams params) {
  const int64_t piece = static_cast<int64_t>(block_index()) * kThreads + thread_index();
  if (piece >= params.boundaries.shape[0]) return;
  static_cast<int64_t*>(params.boundaries.data)[piece] = params.sequences.piece_boundary(piece);
}

struct FoldArguments {
  Sequences sequences;
  StateTensor first_states;
  StateTensor transitions;
  StateTensor states;
  StateTensor pool;
  int heads;
  int strips;
};

__global__ void __launch_bounds__(kAffineThreads) fold_kernel(const __grid_constant__ FoldArguments arguments) {
  const Sequences& sequences = arguments.sequences;
  const int column = block_index() % arguments.strips * kBlock;
  const int head = block_index() / arguments.strips % arguments.heads;
  const int index = block_index() / arguments.strips / arguments.heads;
  const Sequence sequence = sequences[index];
  const auto stops = static_cast<int>(sequences.stops(sequence));
  const auto first_piece = static_cast<int>(sequences.first_piece(index));
  Block state = load_strip(matrix_of(arguments.first_states, index, head), column);
  for (int stop = 0; stop < stops; ++stop) {
    Block next = load_strip(matrix_of(arguments.states, first_piece + stop, head), column);
    next = affine_map(matrix_of(arguments.transitions, first_piece + stop, head), state, next);
    state = next;
    store_strip(matrix_of(arguments.pool, static_cast<int>(sequences.stop_slot(sequence, stop)), head), column, state);
  }
}

Vectors vectors_of(const TensorView& states) {
  const int inner = keys_are_inner(states) ? 2 : 3;
  uint64_t bits = reinterpret_cast<uintptr_t>(states.data) / sizeof(float) | states.shape[inner];
  for (int dim = 0; dim < states.dims; ++dim) bits |= dim != inner && states.shape[dim] > 1 ? states.strides[dim] : 0;
  if (states.strides[inner] != 1 || bits % kSide != 0) return Vectors::none;
  return inner == 2 ? Vectors::keys : Vectors::values;
}

/// What a kernel on slots reads and writes. Each of the three tensors may be absent.
struct Transfer {
  const Sequences& sequences;
  const TensorView& source;
  const TensorView& destination;
  const TensorView& output;

  /// Calls `function(tiling, arguments, blocks for each sequence)`.
  template <class Function>
  void with_tiling(int64_t heads, int64_t keys, int64_t values, Function function) const {
    const auto call = [&]<class T>(T tiling) {
      const SlotArguments arguments{.sequences = sequences,
                                    .source = state_tensor(source),
                                    .destination = state_tensor(destination),
                                    .output = token_tensor(output),
                                    .heads = static_cast<int>(heads),
                                    .strips = static_cast<int>((values + T::kValues - 1) / T::kValues)};
      function(tiling, arguments, heads * arguments.strips);
    };
    Vectors vectors = source.present() ? vectors_of(source) : Vectors::values;
    if (destination.present()) {
      vectors = !source.present() || vectors == vectors_of(destination) ? vectors_of(destination) : Vectors::none;
    }
    if (vectors == Vectors::none) return call(Tiling<kMaxHeadDim, Vectors::none>{});
    if (vectors == Vectors::keys) {
      return keys <= kThreads ? call(Tiling<kThreads, Vectors::keys>{}) : call(Tiling<kMaxHeadDim, Vectors::keys>{});
    }
    return keys <= kThreads ? call(Tiling<kThreads, Vectors::values>{}) : call(Tiling<kMaxHeadDim, Vectors::values>{});
  }

  void move(void* stream) const {
    const DeviceGuard guard(source.device.index);
    with_tiling(source.shape[1], source.shape[2], source.shape[3],
                [&]<class T>(T /*tiling*/, const SlotArguments& arguments, int64_t blocks) {
                  launch(move_kernel<T>, {sequences.count * blocks, kThreads, 0}, arguments, stream);
                });
  }
};

class Kernels final : public DecodeKernels {
 public:
  [[nodiscard]] std::size_t workspace_bytes(const DecodeParams& /*params*/, int /*threads*/) const override {
    return 0;
  }

  void run(const DecodeParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.output.device.index);
    const Problem problem = device_problem(params.problem);
    Transfer{params.sequences, params.source, params.destination, params.output}.with_tiling(
        problem.value_heads, problem.key_dim, problem.value_dim,
        [&]<class T>(T /*tiling*/, const SlotArguments& slots, int64_t blocks) {
          launch(step_kernel<T>, {params.sequences.count_with_tail() * blocks, kThreads, sizeof(StepMemory<T>)},
                 StepArguments{problem, slots}, execution.stream);
        });
  }

  void run(const GatherParams& params, const Execution& execution) const override {
    Transfer{params.sequences, params.pool, params.rows, {}}.move(execution.stream);
  }

  void run(const ScatterParams& params, const Execution& execution) const override {
    Transfer{params.sequences, params.rows, params.pool, params.output}.move(execution.stream);
  }

  void run(const CutParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.boundaries.device.index);
    launch(cut_kernel, {(params.boundaries.shape[0] + kThreads - 1) / kThreads, kThreads, 0}, params, execution.stream);
  }

  void run(const FoldParams& params, const Execution& execution) const override {
    const DeviceGuard guard(params.pool.device.index);
    const FoldArguments arguments{.sequences = params.sequences,
                                  .first_states = state_tensor(params.first_states),
                                  .transitions = state_tensor(params.transitions),
                                  .states = state_tensor(params.states),
                                  .pool = state_tensor(params.pool),
                                  .heads = static_cast<int>(params.pool.shape[1]),
                                  .strips = static_cast<int>((params.pool.shape[3] + kBlock - 1) / kBlock)};
    launch(fold_kernel,
           {params.sequences.count * arguments.heads * arguments.strips, affine_threads(arguments.pool.rows),
            sizeof(AffineMemory)},
           arguments, execution.stream);
  }
};

}  // namespace
}  // namespace decode

const DecodeKernels& decode_kernels() {
  static const decode::Kernels kernels;
  return kernels;
}

}  // namespace deltarelay::cuda
