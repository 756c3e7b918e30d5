// Lays out the Hopper kernels' memory, and launches them in order.
#include "cuda/delta_rule/passes.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/backend.h"
#include "cuda/delta_rule/families.h"
#include "cuda/delta_rule/fixed_cuts.h"
#include "cuda/delta_rule/hopper/kernels.h"
#include "cuda/delta_rule/prefill_pass.h"

namespace deltarelay::cuda::hopper {
namespace {

/// Stands packed copies in for the tensors that TMA cannot address.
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

 private:
  using Copies = std::vector<std::pair<TensorView, TensorView>>;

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
       .shape = {tensor.width * element / 2, rows, static_cast<std::uint64_t>(tensor.heads), problem.tokens / rows},
       .stride_bytes = {bytes(tensor.token_stride), bytes(tensor.head_stride), bytes(tensor.batch_stride)}});
}

/// The lead, in turns, at which a chain of so many yields; or 0 where it is too short to repay that.
int quantum_of(int turns) {
  constexpr int kQuanta = 16;
  constexpr int kLeast = 6;
  return turns < 3 * kLeast ? 0 : std::max(kLeast, turns / kQuanta);
}

/// No chain yields while more blocks than this wait.
int most_waiting(int resident) { return resident / 2; }

int resident_blocks(const Problem& problem, const DeltaRuleProblem& source, Flow flow) {
  const int each = flow == Flow::backward && is_narrow(problem) ? backward_blocks(1) : 1;
  return each * device_properties(source.k.device.index).multiprocessors;
}

/// For a backward that `choose_ranges` would not cut. Its chunks take several times as long as a summary's, so a cut
/// pays sooner than in a forward.
int ranges_of_short_backward(const Problem& problem, int resident) {
  // Times count a summary's chunks.
  constexpr std::int64_t kCut = 12;
  constexpr int kMostRanges = 8;
  const std::int64_t chunk = problem.decay_per_channel ? 4 : 2;
  const int slots = problem.schedule.slots;
  if (problem.schedule.uncut) return 1;
  const int ranges = std::min({resident / panes_of(problem), slots / 2, kMostRanges});
  return (chunk + 1) * slots + kCut * ranges < chunk * slots * ranges ? ranges : 1;
}

/// Whether one range more than a wave holds is quicker. Its chains take turns on all multiprocessors.
bool gains_from_turns(const Problem& problem, Flow flow, int resident) {
  const int ranges = problem.schedule.ranges;
  // Times count chunks. The first cut brings a summary of the slowest head, and a backward's chunks take longer.
  const int summary = problem.schedule.cuts_documents() ? 0 : flow == Flow::forward ? 40 : 12;
  const std::int64_t chains = std::int64_t{ranges} * panes_of(problem);
  const std::int64_t waiting = chains + panes_of(problem) - resident;
  const int turns = problem.schedule.slots / ranges;
  if (waiting <= 0 || waiting > most_waiting(resident)) return false;
  if (quantum_of(problem.schedule.slots / (ranges + 1)) == 0) return false;
  return turns * (resident - chains) / resident > summary + quantum_of(turns);
}

/// Only chains that may `yield` take turns.
Problem with_ranges(const DeltaRuleProblem& source, Flow flow, bool yield = true) {
  Problem problem = device_problem(source);
  if (problem.schedule.documents == 0 || problem.value_heads == 0) return problem;
  const int resident = resident_blocks(problem, source, flow);
  int ranges = choose_ranges(problem, panes_of(problem), resident);
  if (ranges == 1 && flow == Flow::backward) ranges = ranges_of_short_backward(problem, resident);
  set_ranges(problem, source, ranges);
  if (yield && !source.batch_invariant && gains_from_turns(problem, flow, resident)) {
    set_ranges(problem, source, ranges + 1);
  }
  return problem;
}

/// A head that never fades has to summarise whole ranges. Cut into parts, those spread over the multiprocessors that
/// the other heads leave idle. A part is long enough for most heads to fade within it.
int summary_parts(const Problem& problem, const DeltaRuleProblem& source) {
  constexpr int kPartChunks = 40;
  constexpr int kMostParts = 4;
  const ChunkSchedule& schedule = problem.schedule;
  if (!source.allow_fade || source.batch_invariant || !schedule.cuts_documents()) return 1;
  return std::clamp(schedule.slots / schedule.ranges / kPartChunks, 1, kMostParts);
}

/// The most panes of a key head that may add up their dq and dk, of those that leave none over.
int gang_of(const Problem& problem) {
  int gang = kMostAdded;
  while ((problem.group << pane_bits(problem)) % gang != 0) --gang;
  return gang;
}

/// Of many waves only the last can be short of multiprocessors.
Preemption plan_preemption(const Problem& problem, int gang, int multiprocessors, Arena& arena) {
  constexpr int kMostWaves = 8;
  const std::int64_t chains = std::int64_t{problem.schedule.ranges} * panes_of(problem);
  const int turns = problem.schedule.slots / problem.schedule.ranges;
  const int quantum = quantum_of(turns);
  if (quantum == 0 || most_waiting(multiprocessors) < gang) return {};
  if (2 * chains <= multiprocessors || chains > std::int64_t{kMostWaves} * multiprocessors) return {};
  const int gangs = static_cast<int>(chains) / gang;
  const int spares = std::max(turns / quantum * multiprocessors / 6 / gang, 1);  // A sixth yield in each quantum.
  return {.queue = arena.take<QueueWord>(1),
          .records = arena.take<StintRecord>(gangs + spares),
          .gang = gang,
          .gangs = gangs,
          .spares = spares,
          .most_waiting = most_waiting(multiprocessors) / gang,
          .turns = turns,
          .quantum = quantum};
}

Saved take_saved(const DeltaRuleProblem& problem, Arena& arena) {
  const auto tokens = static_cast<std::size_t>(problem.batch * problem.tokens);
  const auto heads = static_cast<std::size_t>(problem.value_heads);
  const int tiles = tiles_of(problem.key_dim) * tiles_of(problem.value_dim);
  return {.states = arena.take<std::uint16_t>(tokens / kChunk * heads * tiles * kChunk * kChunk),
          .triangles = arena.take<std::uint16_t>(tokens * heads * 2 * kChunk),
          .tokens = arena.take<SavedToken>(tokens * heads)};
}

NormArguments norm_arguments(const GatedNormInputs& norm) {
  if (!norm.gate.present()) return {};
  return {{.tensor = token_tensor(norm.gate)}, head_tensor(norm.weight.unsqueeze(0)), norm.eps};
}

struct Pass {
  Repacker repacker;
  Problem problem;
  FixedCuts cuts;
  TokenTensor grad_output;
  FoldArguments fold;
  PeakArguments peaks;
  Saved saved;
  int parts = 1;
  bool summarized = false;  ///< Whether the ranges' summaries stand ready.
  bool folded = false;      ///< Whether the states at the cuts do.
  bool fades_cleared = false;

  Pass(DeltaRuleProblem source, Flow flow, const TensorView& source_grad_output, Arena& arena, bool prefills = false)
      : repacker(arena) {
    for (TensorView* view : {&source.q, &source.k, &source.v}) *view = repacker.input(*view);
    if (source.decay_per_channel) source.g = repacker.input(source.g);
    grad_output = token_tensor(repacker.input(source_grad_output));
    problem = with_ranges(source, flow, !prefills);
    if (!prefills && source.batch_invariant) cuts = plan_fixed_cuts(problem, problem.schedule.ranges / 2, arena);
    parts = summary_parts(problem, source);
  }

  void run(void* stream) const { start(stream); }

  /// The parts of a range watch each other's flags, which must start at zero.
  [[nodiscard]] std::size_t watched_fades() const {
    if (fold.summaries.parts == 1) return 0;
    return static_cast<std::size_t>(fold.summaries.offset.count) * problem.value_heads * kFadeFlags;
  }

  void summarize(const ScanArguments& common, void* stream) const {
    ScanArguments scan = common;
    scan.problem = fold.problem;
    if (!fades_cleared) fill_zero(scan.summaries.fades, watched_fades(), stream);
    (scan.summaries.flow == Flow::forward ? summarize_states : summarize_gradients)(scan, stream);
  }

  /// Starts the pass with its copies and its summaries, and returns the arguments of a scan in its direction.
  ScanArguments start(void* stream) const {
    repacker.copy_inputs(stream);
    write_fixed_cuts(cuts, stream);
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
    if (!folded && (fold.summaries.whole_documents || problem.schedule.cuts_documents())) {
      if (!summarized) summarize(scan, stream);
      fold_summaries(fold, stream, !summarized);
    }
    return scan;
  }
};

/// A pass whose chains write results for each token.
struct ScanPass : Pass {
  using Pass::Pass;
  Preemption preemption;
  int* progress = nullptr;
  Buffer counters;  ///< Those of the two above and the summaries' flags, which one fill clears.

  [[nodiscard]] std::size_t chains() const {
    return static_cast<std::size_t>(problem.schedule.ranges) * panes_of(problem);
  }

  /// The `gang` panes of a key head wait for one another.
  void plan_chains(const DeltaRuleProblem& source, int gang, Arena& arena) {
    const std::size_t before = arena.bytes();
    counters.data = arena.rest().data;
    preemption = plan_preemption(problem, gang, resident_blocks(problem, source, fold.summaries.flow), arena);
    if (gang > 1) progress = arena.take<int>(chains() + preemption.spare_blocks());
    fades_cleared = !summarized && watched_fades() > 0;
    if (fades_cleared) fold.summaries.fades = arena.take<Fade>(watched_fades());
    counters.bytes = arena.bytes() - before;
    preemption.parked =
        take_states(problem, preemption.spares > 0 ? problem.schedule.ranges : 0, problem.value_dim, arena);
  }

  ScanArguments start(void* stream) const {
    fill_zero(counters.data, counters.bytes, stream);
    return Pass::start(stream);
  }
};

struct ForwardPass : ScanPass {
  using ScanPass::ScanPass;
  TokenTensor output;
  NormArguments norm;
  PoolPlan pool;

  void run(void* stream) const {
    ScanArguments scan = start(stream);
    scan.output = {map_of(output, problem), output};
    scan.preemption = preemption;
    scan.norm = norm;
    scan.pool = pool;
    scan.norm.gate.map = map_of(norm.gate.tensor, problem);
    scan.follows_fold = !folded && problem.schedule.cuts_documents();
    scan_outputs(scan, stream);
    repacker.copy_outputs(stream);
  }
};

struct BackwardPass : ScanPass {
  using ScanPass::ScanPass;
  StateTensor initial_state;
  Gradients gradients;
  ParameterArguments parameters;
  int gang = 1;
  GateCarry* carries = nullptr;
  std::vector<HeadSumArguments> sums;

  /// Where the kernel writes a gradient that has `heads` parts in all, which are added up afterwards.
  TensorView in_parts(const TensorView& view, int heads, DType dtype, Arena& arena) {
    if (heads == view.shape[2]) return view;
    const std::int64_t width = view.dims > 3 ? view.shape[3] : 1;
    const TensorView parts = arena.take_tensor(dtype, view.device, {view.shape[0], view.shape[1], heads, width});
    sums.push_back({token_tensor(parts), token_tensor(view), problem.schedule.row_tokens, problem.tokens});
    return parts;
  }

  void run(void* stream) const {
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
                                      .gang = gang,
                                      .progress = progress,
                                      .peaks = peaks.peaks,
                                      .preemption = preemption,
                                      .carries = carries};
    (problem.decay_per_channel ? backward_kda : backward_gdn)(arguments, stream);
    for (const HeadSumArguments& sum : sums) sum_heads(sum, stream);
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
    const auto bytes = [&](Flow flow) {
      const Problem cut = with_ranges(problem, flow);
      return cuda::range_summary_bytes(cut, problem, summary_parts(cut, problem));
    };
    return std::max(bytes(Flow::forward), bytes(Flow::backward));
  }

  /// Those of one wave, which bounds their size whatever the tokens.
  static CutStateSize cut_state_size(const DeltaRuleProblem& problem) {
    const std::size_t state_bytes = sizeof(float) * problem.key_dim * problem.value_dim;
    const ChunkSchedule schedule = with_ranges(problem, Flow::forward).schedule;
    const std::size_t bytes = schedule.cuts_documents() ? state_bytes * schedule.ranges * problem.value_heads : 0;
    const std::size_t most = state_bytes * device_properties(problem.k.device.index).multiprocessors;
    return {bytes <= most ? bytes : 0, most};
  }

  static bool takes_norm(const DeltaRuleProblem& problem, const GatedNormInputs& norm) {
    return !problem.decay_per_channel && problem.value_dim == kHeadDim && norm.activation == NormActivation::silu &&
           Repacker::usable(norm.gate);
  }

  static ForwardPass plan(const DeltaRuleForwardParams& params, Arena& arena) {
    ForwardPass pass(params.problem, Flow::forward, {}, arena);
    pass.fold = plan_scan(pass.problem, params.problem, Flow::forward, params.initial_state, params.final_state, arena,
                          params.range_summaries, pass.parts);
    pass.summarized = params.range_summaries.bytes > 0;
    pass.peaks = plan_peaks(pass.problem, params.problem.k.dtype, params.initial_state, arena);
    pass.output = token_tensor(pass.repacker.output(params.output));
    pass.norm = norm_arguments(params.norm);
    if (params.cut_states.bytes > 0) {
      Arena kept(params.cut_states);
      pass.fold.boundaries.range_inflow =
          take_states(pass.problem, pass.problem.schedule.ranges, pass.problem.value_dim, kept);
      pass.folded = params.reads_cut_states;
    }
    pass.plan_chains(params.problem, 1, arena);
    Arena saved_arena(params.save_for_backward ? params.saved : Buffer{});
    pass.saved = take_saved(params.problem, saved_arena);
    return pass;
  }

  static PrefillPass<ForwardPass> plan(const PrefillParams& params, Arena& arena) {
    ForwardPass forward(params.problem, Flow::forward, {}, arena, /*prefills=*/true);
    forward.fold = plan_scan(forward.problem, params.problem, Flow::forward, {}, {}, arena, {}, forward.parts);
    forward.peaks = plan_peaks(forward.problem, params.problem.k.dtype, {}, arena);
    forward.output = token_tensor(forward.repacker.output(params.output));
    const PoolPass pool(params, forward.problem.schedule, forward.fold, arena);
    forward.pool = forward.peaks.pool = pool.plan();
    return {forward, pool};
  }

  static BackwardPass plan(DeltaRuleBackwardParams params, Arena& arena) {
    BackwardPass pass(params.problem, Flow::backward, params.grad_output, arena);
    pass.fold = plan_scan(pass.problem, params.problem, Flow::backward, params.grad_final_state,
                          params.grad_initial_state, arena, params.range_summaries, pass.parts);
    pass.summarized = params.range_summaries.bytes > 0;
    pass.peaks = plan_peaks(pass.problem, params.problem.k.dtype, params.initial_state, arena, pass.grad_output,
                            params.grad_final_state);
    pass.initial_state = state_tensor(params.initial_state);
    Arena saved_arena(params.saved);
    pass.saved = take_saved(params.problem, saved_arena);
    const int panes = panes_of(pass.problem);
    pass.gang = gang_of(pass.problem);
    for (TensorView* view : {&params.grad_q, &params.grad_k}) {
      *view = pass.in_parts(*view, panes / pass.gang, view->dtype, arena);
    }
    for (TensorView* view : {&params.grad_g, &params.grad_beta})
      *view = pass.in_parts(*view, panes, DType::float32, arena);
    for (TensorView* view : {&params.grad_q, &params.grad_k, &params.grad_v}) *view = pass.repacker.output(*view);
    if (params.problem.decay_per_channel) params.grad_g = pass.repacker.output(params.grad_g);
    pass.gradients = plan_gradients(params, pass.problem.schedule.ranges << pane_bits(pass.problem),
                                    params.problem.decay_channels(), arena, pass.parameters);
    pass.plan_chains(params.problem, pass.gang, arena);
    pass.carries = arena.take<GateCarry>(pass.preemption.spares > 0 ? pass.chains() * GateCarry::kLanes : 0);
    return pass;
  }

  static Pass plan(const StateSummaryParams& params, Arena& arena) {
    Pass pass(params.problem, Flow::forward, {}, arena);
    pass.fold = plan_summary(pass.problem, params.problem, Flow::forward, params.state, params.transition, arena,
                             params.shared, pass.parts);
    return pass;
  }

  static Pass plan(const GradientSummaryParams& params, Arena& arena) {
    Pass pass(params.problem, Flow::backward, params.grad_output, arena);
    pass.fold = plan_summary(pass.problem, params.problem, Flow::backward, params.gradient, {}, arena, params.shared,
                             pass.parts);
    Arena saved_arena(params.shared.saved);
    pass.saved = take_saved(params.problem, saved_arena);
    return pass;
  }
};

}  // namespace

bool supports(const DeltaRuleProblem& problem) {
  const bool keys_fit = problem.key_dim >= kChunk && problem.key_dim <= kHeadDim && problem.key_dim % 16 == 0;
  const bool values_fit = problem.value_dim >= kChunk && problem.value_dim % 16 == 0;
  return problem.k.dtype != DType::float32 && keys_fit && values_fit &&
         device_properties(problem.k.device.index).major == 9;
}

const DeltaRuleKernels& kernels() {
  static const FamilyKernels<Planned<Family>> instance;
  return instance;
}

}  // namespace deltarelay::cuda::hopper
