// Lays out the Hopper kernels' memory, and launches them in order.
#include "cuda/delta_rule/passes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/backend.h"
#include "cuda/delta_rule/families.h"
#include "cuda/delta_rule/hopper/kernels.h"

namespace deltarelay::cuda::hopper {
namespace {

/// Stands packed copies in for the tensors that the copy engine cannot address.
class Repacker {
 public:
  explicit Repacker(Arena& arena) : arena_(&arena) {}

  TensorView input(const TensorView& view) {
    return usable(view) ? view : inputs_.emplace_back(packed(view), view).first;
  }
  TensorView output(const TensorView& view) {
    return usable(view) ? view : outputs_.emplace_back(view, packed(view)).second;
  }

  void copy_inputs(void* stream) const { copy(inputs_, stream); }
  void copy_outputs(void* stream) const { copy(outputs_, stream); }

 private:
  using Copies = std::vector<std::pair<TensorView, TensorView>>;

  static bool usable(const TensorView& view) {
    if (!view.present() || view.elements() == 0) return true;
    constexpr std::int64_t kMaxStride = std::int64_t{1} << 39;
    for (int dim = 0; dim < view.dims; ++dim) {
      if (view.shape[dim] > 1 && (view.strides[dim] <= 0 || view.strides[dim] >= kMaxStride)) return false;
    }
    constexpr std::int64_t kMaxTokenStride = std::int64_t{1} << 30;
    const TokenTensor tensor = token_tensor(view);
    return tensor.vectorized && tensor.token_stride < kMaxTokenStride;
  }

  static void copy(const Copies& copies, void* stream) {
    for (const auto& [destination, source] : copies) tensor_kernels().copy(destination, source, {.stream = stream});
  }

  TensorView packed(const TensorView& view) {
    return arena_->take_tensor(view.dtype, view.device, {view.shape[0], view.shape[1], view.shape[2], view.shape[3]});
  }

  Arena* arena_;
  Copies inputs_;
  Copies outputs_;
};

TensorMap map_of(const TokenTensor& tensor, const Problem& problem) {
  if (tensor.heads == 0 || problem.tokens == 0) return {};
  // A dimension of size 1 has no stride, but the driver wants one.
  const std::uint64_t element = element_bytes(tensor.dtype);
  const auto bytes = [&](std::int64_t stride) { return (stride == 0 ? kHeadDim : stride) * element; };
  const auto rows = static_cast<std::uint64_t>(problem.schedule.row_tokens);
  return make_tensor_map(
      {.data = tensor.data,
       .dtype = tensor.dtype,
       .shape = {kHeadDim * element / 2, rows, static_cast<std::uint64_t>(tensor.heads), problem.tokens / rows},
       .stride_bytes = {bytes(tensor.token_stride), bytes(tensor.head_stride), bytes(tensor.batch_stride)}});
}

Problem with_ranges(const DeltaRuleProblem& source) {
  Problem problem = device_problem(source);
  problem.schedule.set_ranges(
      choose_ranges(problem, problem.value_heads, device_properties(source.k.device.index).multiprocessors));
  return problem;
}

/// A head that never fades has to summarise whole ranges. Cut into parts, those spread over the multiprocessors that
/// the other heads leave idle. A part is long enough for most heads to fade within it.
int summary_parts(const Problem& problem, const DeltaRuleProblem& source) {
  constexpr int kPartChunks = 40;
  constexpr int kMostParts = 4;
  const ChunkSchedule& schedule = problem.schedule;
  if (!source.allow_fade || !schedule.cuts_documents()) return 1;
  return std::clamp(schedule.slots / schedule.ranges / kPartChunks, 1, kMostParts);
}

Saved take_saved(const DeltaRuleProblem& problem, Arena& arena) {
  const auto tokens = static_cast<std::size_t>(problem.batch * problem.tokens);
  const auto heads = static_cast<std::size_t>(problem.value_heads);
  return {.states = arena.take<std::uint16_t>(tokens / kChunk * heads * kHeadDim * kHeadDim),
          .triangles = arena.take<std::uint16_t>(tokens * heads * 2 * kChunk),
          .tokens = arena.take<SavedToken>(tokens * heads)};
}

struct Pass {
  Repacker repacker;
  Problem problem;
  TokenTensor grad_output;
  FoldArguments fold;
  PeakArguments peaks;
  Saved saved;
  int parts = 1;
  bool summarized = false;  ///< Whether the ranges' summaries stand ready.

  Pass(DeltaRuleProblem source, const TensorView& source_grad_output, Arena& arena) : repacker(arena) {
    for (TensorView* view : {&source.q, &source.k, &source.v}) *view = repacker.input(*view);
    if (source.decay_per_channel) source.g = repacker.input(source.g);
    grad_output = token_tensor(repacker.input(source_grad_output));
    problem = with_ranges(source);
    parts = summary_parts(problem, source);
  }

  void summarize(const ScanArguments& common, void* stream) const {
    ScanArguments scan = common;
    scan.problem = fold.problem;
    const std::size_t flags = static_cast<std::size_t>(scan.summaries.offset.count) * problem.value_heads * kFadeFlags;
    if (scan.summaries.parts > 1) fill_zero(scan.summaries.fades, flags, stream);
    (scan.summaries.flow == Flow::forward ? summarize_states : summarize_gradients)(scan, stream);
  }

  /// Starts the pass with its copies and its summaries, and returns the arguments of a scan in its direction.
  ScanArguments start(void* stream) const {
    repacker.copy_inputs(stream);
    find_peaks(peaks, stream);
    const bool forward = fold.summaries.flow == Flow::forward;
    const ScanArguments scan{.q = map_of(problem.q, problem),
                             .k = map_of(problem.k, problem),
                             .g = problem.decay_per_channel ? map_of(problem.g, problem) : TensorMap{},
                             .values = map_of(forward ? problem.v : grad_output, problem),
                             .problem = problem,
                             .boundaries = fold.boundaries,
                             .summaries = fold.summaries,
                             .saved = saved,
                             .peaks = peaks.peaks};
    if (fold.summaries.whole_documents || problem.schedule.cuts_documents()) {
      if (!summarized) summarize(scan, stream);
      fold_summaries(fold, stream);
    }
    return scan;
  }

  void run(void* stream) const { start(stream); }
};

struct ForwardPass : Pass {
  using Pass::Pass;
  TokenTensor output;

  void run(void* stream) const {
    ScanArguments scan = start(stream);
    scan.output = {map_of(output, problem), output};

    scan_outputs(scan, stream);
    repacker.copy_outputs(stream);
  }
};

struct BackwardPass : Pass {
  using Pass::Pass;
  StateTensor initial_state;
  Gradients gradients;
  ParameterArguments parameters;
  int* progress = nullptr;

  [[nodiscard]] std::size_t blocks() const {
    return static_cast<std::size_t>(problem.schedule.ranges) * problem.value_heads;
  }

  void run(void* stream) const {
    if (problem.group > 1) fill_zero(progress, blocks() * sizeof(int), stream);
    clear_shares(gradients, parameters, stream);
    const ScanArguments scan = start(stream);
    const BackwardArguments arguments{.q = scan.q,
                                      .k = scan.k,
                                      .g = scan.g,
                                      .v = map_of(problem.v, problem),
                                      .grad_output = scan.values,
                                      .grad_q = map_of(gradients.q, problem),
                                      .grad_k = map_of(gradients.k, problem),
                                      .grad_v = map_of(gradients.v, problem),
                                      .problem = problem,
                                      .boundaries = fold.boundaries,
                                      .initial_state = initial_state,
                                      .saved = saved,
                                      .gradients = gradients,
                                      .progress = progress,
                                      .peaks = peaks.peaks};
    (problem.decay_per_channel ? backward_kda : backward_gdn)(arguments, stream);
    sum_parameter_shares(parameters, stream);
    repacker.copy_outputs(stream);
  }
};

struct Family {
  static std::size_t saved_bytes(const DeltaRuleProblem& problem) {
    Arena arena;
    take_saved(problem, arena);
    return arena.bytes();
  }

  static std::size_t range_summary_bytes(const DeltaRuleProblem& problem) {
    const Problem cut = with_ranges(problem);
    return cuda::range_summary_bytes(cut, problem, summary_parts(cut, problem));
  }

  static ForwardPass plan(const DeltaRuleForwardParams& params, Arena& arena) {
    ForwardPass pass(params.problem, {}, arena);
    pass.fold = plan_scan(pass.problem, params.problem, Flow::forward, params.initial_state, params.final_state, arena,
                          params.range_summaries, pass.parts);
    pass.summarized = params.range_summaries.bytes > 0;
    pass.peaks = plan_peaks(pass.problem, params.problem.k.dtype, params.initial_state, arena);
    pass.output = token_tensor(pass.repacker.output(params.output));
    Arena saved_arena(params.save_for_backward ? params.saved : Buffer{});
    pass.saved = take_saved(params.problem, saved_arena);
    return pass;
  }

  static BackwardPass plan(DeltaRuleBackwardParams params, Arena& arena) {
    BackwardPass pass(params.problem, params.grad_output, arena);
    pass.fold = plan_scan(pass.problem, params.problem, Flow::backward, params.grad_final_state,
                          params.grad_initial_state, arena, params.range_summaries, pass.parts);
    pass.summarized = params.range_summaries.bytes > 0;
    pass.peaks = plan_peaks(pass.problem, params.problem.k.dtype, params.initial_state, arena, pass.grad_output,
                            params.grad_final_state);
    pass.initial_state = state_tensor(params.initial_state);
    Arena saved_arena(params.saved);
    pass.saved = take_saved(params.problem, saved_arena);
    for (TensorView* view : {&params.grad_q, &params.grad_k, &params.grad_v}) *view = pass.repacker.output(*view);
    if (params.problem.decay_per_channel) params.grad_g = pass.repacker.output(params.grad_g);
    pass.gradients =
        plan_gradients(params, pass.problem.schedule.ranges, params.problem.decay_channels(), arena, pass.parameters);
    pass.progress = arena.take<int>(pass.blocks());
    return pass;
  }

  static Pass plan(const StateSummaryParams& params, Arena& arena) {
    Pass pass(params.problem, {}, arena);
    pass.fold = plan_summary(pass.problem, params.problem, Flow::forward, params.state, params.transition, arena,
                             params.shared, pass.parts);
    return pass;
  }

  static Pass plan(const GradientSummaryParams& params, Arena& arena) {
    Pass pass(params.problem, params.grad_output, arena);
    pass.fold = plan_summary(pass.problem, params.problem, Flow::backward, params.gradient, {}, arena, params.shared,
                             pass.parts);
    Arena saved_arena(params.shared.saved);
    pass.saved = take_saved(params.problem, saved_arena);
    return pass;
  }
};

}  // namespace

bool supports(const DeltaRuleProblem& problem) {
  return problem.k.dtype != DType::float32 && problem.key_dim == kHeadDim && problem.value_dim == kHeadDim &&
         problem.value_heads <= kMaxGroup * problem.key_heads && device_properties(problem.k.device.index).major == 9;
}

const DeltaRuleKernels& kernels() {
  static const FamilyKernels<Planned<Family>> instance;
  return instance;
}

}  // namespace deltarelay::cuda::hopper
