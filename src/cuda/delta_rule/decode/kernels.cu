#include "cuda/delta_rule/decode/kernels.h"

#include <cstdlib>

#include "cuda/backend.h"
#include "cuda/delta_rule/affine.cuh"
#include "cuda/delta_rule/decode/step.cuh"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda {
namespace decode {
namespace {

struct MoveArguments {
  Strips grid;
  RequestTable requests;
  States source;
  States destination;
  TokenTensor output;  ///< Only in a scatter.
  bool scatter = false;
};

/// A gather or a scatter.
template <class T>
__global__ void __launch_bounds__(kThreads) move_kernel(const __grid_constant__ MoveArguments arguments) {
  const Place<T> place(arguments.grid);
  const Request request = arguments.requests[place.index];
  const States &source = arguments.source, &destination = arguments.destination;
  const bool scatter = arguments.scatter;
  if (scatter && request.padding) return place.zero_outputs(arguments.output, request);
  StateTile<T> state = place.tile();
  state.request(source, source.head(scatter ? request.index : request.first_slot, place.head));
  state.widen(source.dtype);
  state.store(destination, destination.head(scatter ? request.last_slot : request.index, place.head));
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

/// Calls `function` with the tiling for so many keys, where a thread takes a square's side of columns.
template <class Function>
void with_tiling(Vectors vectors, int keys, Function function) {
  if (vectors == Vectors::none) return function(Tiling<kMaxHeadDim, 1, Vectors::none>{});
  if (vectors == Vectors::values) {
    return keys <= kThreads ? function(Tiling<kThreads, kSide, Vectors::values>{})
                            : function(Tiling<kMaxHeadDim, kSide, Vectors::values>{});
  }
  keys <= kThreads ? function(Tiling<kThreads, kSide, Vectors::keys>{})
                   : function(Tiling<kMaxHeadDim, kSide, Vectors::keys>{});
}

template <class T>
Strips strips_of(int64_t heads, int values, int group = 1) {
  return {Divisor((values + kStripValues<T> - 1) / kStripValues<T>), Divisor(heads), Divisor(group)};
}

int64_t blocks_of(const Strips& grid, int64_t sequences) { return sequences * grid.heads.value() * grid.strips.value(); }

void move(const Sequences& sequences, const TensorView& pool, const TensorView& rows, const TensorView& output,
          bool scatter, void* stream) {
  const TensorView& model = rows.present() ? rows : output;
  if (model.elements() == 0) return;
  const DeviceGuard guard(model.device.index);
  MoveArguments arguments{.requests = {sequences, {}},
                          .source = States::of(scatter ? rows : pool),
                          .destination = States::of(scatter ? pool : rows),
                          .output = token_tensor(output),
                          .scatter = scatter};
  with_tiling(common_vectors(arguments.source, arguments.destination), arguments.source.keys, [&]<class T>(T) {
    arguments.grid = strips_of<T>(model.shape[rows.present() ? 1 : 2], static_cast<int>(model.shape[3]));
    launch(move_kernel<T>, {blocks_of(arguments.grid, sequences.count), kThreads}, arguments, stream);
  });
}

void step(const DecodeParams& params, void* stream) {
  const DeviceGuard guard(params.output.device.index);
  const SlotOptions& options = params.options;
  StepArguments arguments{
      .requests = {params.sequences, options},
      .source = States::of(params.source),
      .destination = States::of(options.drafts > 0 ? options.stop_states : params.destination, options.draft_stride),
      .output = token_tensor(params.output),
      .dt_bias = head_rows(params.problem.dt_bias),
      .problem = device_problem(params.problem)};
  const Problem& problem = arguments.problem;
  const int multiprocessors = device_properties(params.output.device.index).multiprocessors;
  const auto run = [&]<class T>(T) {
    arguments.grid = strips_of<T>(problem.value_heads, problem.value_dim, problem.group);
    arguments.early_blocks = std::getenv("TUNE_NOPRE") ? 0 : kStepBlocks<T> * multiprocessors;
    arguments.trigger = !std::getenv("TUNE_NOTRIG");
    const Grid grid{.blocks = blocks_of(arguments.grid, params.sequences.count_with_tail()),
                    .threads = kThreads,
                    .shared_bytes = StepMemory<T>::bytes(options.draft_parents.present()),
                    .overlaps = !std::getenv("TUNE_NOPDL")};
    launch(step_kernel<T>, grid, arguments, stream);
  };
  const bool stateless = arguments.source.data == nullptr && arguments.destination.data == nullptr;
  const Vectors vectors = stateless ? Vectors::keys : common_vectors(arguments.source, arguments.destination);
  // Few sequences wait for one thread's instructions, and many for memory.
  using Narrow = Tiling<kThreads, 1, Vectors::keys>;
  int columns = blocks_of(strips_of<Narrow>(problem.value_heads, problem.value_dim), params.sequences.count) <= 4 * multiprocessors ? 1 : 4;
  if (const char* tune = std::getenv("TUNE_STEP")) columns = std::atoi(tune);  // TUNE
  if (vectors == Vectors::keys && problem.key_dim <= kThreads && columns == 1) return run(Narrow{});
  if (vectors == Vectors::keys && problem.key_dim <= kThreads && columns == 2) return run(Tiling<kThreads, 2, Vectors::keys>{});
  with_tiling(vectors, problem.key_dim, run);
}

class Kernels final : public DecodeKernels {
 public:
  [[nodiscard]] std::size_t workspace_bytes(const DecodeParams& /*params*/, int /*threads*/) const override {
    return 0;
  }

  void run(const DecodeParams& params, const Execution& execution) const override {
    step(params, execution.stream);
  }

  void run(const GatherParams& params, const Execution& execution) const override {
    move(params.sequences, params.pool, params.rows, {}, false, execution.stream);
  }

  void run(const ScatterParams& params, const Execution& execution) const override {
    move(params.sequences, params.pool, params.rows, params.output, true, execution.stream);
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
