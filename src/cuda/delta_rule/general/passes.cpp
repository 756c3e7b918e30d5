// Lays out the general kernels' memory, and launches them in order.
#include "cuda/delta_rule/passes.h"

#include "cuda/backend.h"
#include "cuda/delta_rule/families.h"
#include "cuda/delta_rule/fixed_cuts.h"
#include "cuda/delta_rule/general/kernels.h"
#include "cuda/delta_rule/prefill_pass.h"

namespace deltarelay::cuda::general {
namespace {

constexpr int kTileSize = 64;
constexpr int kBlocksPerMultiprocessor = 2;

int round_up(int size, int multiple) { return (size + multiple - 1) / multiple * multiple; }

/// [B, T, HV, width], with rows padded to whole vectors.
TokenTensor take_tokens(const DeltaRuleProblem& problem, int width, Arena& arena) {
  const TensorView view = arena.take_tensor(operand_type(problem.k.dtype, problem.key_dim), {},
                                            {problem.batch, problem.value_heads, problem.tokens, round_up(width, 8)});
  return token_tensor(view.transpose(1, 2));
}

/// For Z or Y.
TokenTensor take_solved(const DeltaRuleProblem& problem, Arena& arena) {
  TokenTensor tensor = take_tokens(problem, problem.value_dim, arena);
  if (has_planes(tensor.dtype)) {
    tensor.token_stride = 8;
    tensor.channel_stride = problem.tokens;
  }
  return tensor;
}

void* take_checkpoints(const DeltaRuleProblem& problem, Arena& arena) {
  return arena
      .take_tensor(operand_type(problem.k.dtype, problem.key_dim), {},
                   {problem.batch * problem.tokens / kChunk, problem.value_heads,
                    round_up(problem.value_dim, kTileSize), round_up(problem.key_dim, kTileSize)})
      .data;
}

struct Saved {
  void* states;
  TokenTensor solved;
  // Only GDN keeps these. KDA's backward must prepare its decayed tiles anyway.
  TokenTensor triangles;
  TokenTensor factors;

  Saved(const DeltaRuleProblem& problem, Arena& arena)
      : states(take_checkpoints(problem, arena)), solved(take_solved(problem, arena)) {
    if (problem.decay_per_channel) return;
    triangles = take_tokens(problem, kChunk, arena);
    factors = token_tensor(
        arena.take_tensor(DType::float32, {}, {problem.batch, problem.key_heads, problem.tokens, 2}).transpose(1, 2));
  }
};

Saved saved_in(const Buffer& buffer, const DeltaRuleProblem& problem) {
  Arena arena(buffer);
  return {problem, arena};
}

/// The arguments that every scan has. `saved` is null where there is no backward.
ScanArguments plan_common(const DeltaRuleProblem& source, const Buffer* saved, Arena& arena) {
  Problem problem = device_problem(source);
  set_ranges(problem, source,
             choose_ranges(problem, problem.value_heads * round_up(problem.value_dim, kTileSize) / kTileSize,
                           kBlocksPerMultiprocessor * device_properties(source.k.device.index).multiprocessors));
  Prepared prepared{.queries = problem.q, .keys = problem.k, .exit_keys = problem.k};
  if (source.decay_per_channel) {
    if (source.q.present()) prepared.queries = take_tokens(source, source.key_dim, arena);
    prepared.keys = take_tokens(source, source.key_dim, arena);
    prepared.exit_keys = take_tokens(source, source.key_dim, arena);
  }
  if (saved == nullptr || source.decay_per_channel) {
    prepared.triangles = take_tokens(source, kChunk, arena);
  } else {
    const Saved kept = saved_in(*saved, source);
    prepared.triangles = kept.triangles;
    prepared.factors = kept.factors;
  }
  const std::size_t records = static_cast<std::size_t>(problem.schedule.slots) * problem.value_heads;
  prepared.scalars = arena.take<float>(records * kChunkScalars);
  prepared.norms = arena.take<float>(records * 2 * kChunk);
  return {.problem = problem, .prepared = prepared};
}

/// A summary runs against its flow, so that it can stop where the state has faded.
void summarize(const ScanArguments& scan, const FoldArguments& fold, void* stream) {
  if (!fold.summaries.whole_documents && !scan.problem.schedule.cuts_documents()) return;
  const ScanArguments summary{.problem = scan.problem,
                              .prepared = scan.prepared,
                              .summaries = fold.summaries,
                              .summarize = true,
                              .grad_output = scan.grad_output};
  (fold.summaries.flow == Flow::forward ? scan_backward : scan_forward)(summary, stream);
  fold_summaries(fold, stream);
}

struct SummaryPass {
  ScanArguments scan;
  FoldArguments fold;
  PeakArguments peaks;
  FixedCuts cuts;
  int multiprocessors;
  bool is_prepared = false;  ///< By the forward.

  SummaryPass(const DeltaRuleProblem& source, Arena& arena, const Buffer* saved = nullptr, bool prefills = false)
      : scan(plan_common(source, saved, arena)),
        multiprocessors(device_properties(source.k.device.index).multiprocessors) {
    if (!prefills && source.batch_invariant)
      cuts = plan_fixed_cuts(scan.problem, scan.problem.schedule.ranges / 2, arena);
  }

  void run(void* stream) const {
    write_fixed_cuts(cuts, stream);
    find_peaks(peaks, stream);
    if (is_prepared) {
      restore_scalars(scan.problem, scan.prepared, stream);
    } else {
      prepare(scan.problem, scan.prepared, multiprocessors, stream);
    }
    summarize(scan, fold, stream);
  }
};

struct ForwardPass : SummaryPass {
  using SummaryPass::SummaryPass;
  void run(void* stream) const {
    SummaryPass::run(stream);
    (scan.pool.sequences == nullptr ? scan_forward : scan_prefill)(scan, stream);
  }
};

struct BackwardPass : SummaryPass {
  using SummaryPass::SummaryPass;
  GradientArguments gradients;
  ParameterArguments parameters;

  void run(void* stream) const {
    SummaryPass::run(stream);
    scan_backward(scan, stream);
    clear_shares(gradients.gradients, parameters, stream);
    (suits_head_gradients(scan.problem) ? head_gradients : chunk_gradients)(gradients, stream);
    if (!sums_heads(scan.problem)) gather_shares(gradients, stream);
    sum_parameter_shares(parameters, stream);
  }
};

struct Family {
  /// The ranges of a summary and of a scan need not agree.
  static std::size_t range_summary_bytes(const DeltaRuleProblem& /*problem*/) { return 0; }
  static CutStateSize cut_state_size(const DeltaRuleProblem& /*problem*/) { return {}; }
  static bool takes_norm(const DeltaRuleProblem& /*problem*/, const GatedNormInputs& /*norm*/) { return false; }

  static std::size_t saved_bytes(const DeltaRuleProblem& problem) {
    Arena arena;
    const Saved saved(problem, arena);
    return arena.bytes();
  }

  static ForwardPass plan(const DeltaRuleForwardParams& params, Arena& arena, bool prefills = false) {
    ForwardPass pass(params.problem, arena, params.save_for_backward ? &params.saved : nullptr, prefills);
    pass.fold =
        plan_scan(pass.scan.problem, params.problem, Flow::forward, params.initial_state, params.final_state, arena);
    pass.scan.boundaries = pass.fold.boundaries;
    pass.scan.output = token_tensor(params.output);
    pass.peaks = plan_peaks(pass.scan.problem, operand_type(pass.scan.problem), params.initial_state, arena);
    pass.scan.peaks = pass.peaks.peaks;
    if (params.save_for_backward) {
      const Saved saved = saved_in(params.saved, params.problem);
      pass.scan.checkpoints = saved.states;
      pass.scan.solved = saved.solved;
    }
    return pass;
  }

  static PrefillPass<ForwardPass> plan(const PrefillParams& params, Arena& arena) {
    ForwardPass forward =
        plan(DeltaRuleForwardParams{.problem = params.problem, .output = params.output}, arena, /*prefills=*/true);
    const PoolPass pool(params, forward.scan.problem.schedule, forward.fold, arena);
    forward.scan.pool = forward.peaks.pool = pool.plan();
    return {forward, pool};
  }

  static BackwardPass plan(const DeltaRuleBackwardParams& params, Arena& arena) {
    const DeltaRuleProblem& source = params.problem;
    BackwardPass pass(source, arena, &params.saved);
    pass.is_prepared = !source.decay_per_channel;
    ScanArguments& scan = pass.scan;
    pass.fold =
        plan_scan(scan.problem, source, Flow::backward, params.grad_final_state, params.grad_initial_state, arena);
    scan.boundaries = pass.fold.boundaries;
    scan.grad_output = token_tensor(params.grad_output);
    scan.output = token_tensor(params.grad_v);
    scan.solved = take_solved(source, arena);
    scan.checkpoints = take_checkpoints(source, arena);
    pass.peaks = plan_peaks(scan.problem, operand_type(scan.problem), params.initial_state, arena, scan.grad_output,
                            params.grad_final_state);
    scan.peaks = pass.peaks.peaks;

    const Saved saved = saved_in(params.saved, source);
    pass.gradients = {.problem = scan.problem,
                      .prepared = scan.prepared,
                      .initial_state = state_tensor(params.initial_state),
                      .grad_final_state = state_tensor(params.grad_final_state),
                      .states = saved.states,
                      .grad_states = scan.checkpoints,
                      .grad_output = scan.grad_output,
                      .solved = saved.solved,
                      .grad_solved = scan.solved,
                      .peaks = scan.peaks};
    if (source.decay_per_channel) {
      // Its decayed tiles are free once the scan has run.
      pass.gradients.query_shares = scan.prepared.queries;
      pass.gradients.key_shares = scan.prepared.keys;
    } else if (!sums_heads(scan.problem)) {
      pass.gradients.query_shares = take_tokens(source, source.key_dim, arena);
      pass.gradients.key_shares = take_tokens(source, source.key_dim, arena);
    }
    pass.gradients.gradients =
        plan_gradients(params, scan.problem.schedule.slots, source.key_dim, arena, pass.parameters);
    return pass;
  }

  static SummaryPass plan(const StateSummaryParams& params, Arena& arena) {
    SummaryPass pass(params.problem, arena);
    pass.fold = plan_summary(pass.scan.problem, params.problem, Flow::forward, params.state, params.transition, arena);
    return pass;
  }

  static SummaryPass plan(const GradientSummaryParams& params, Arena& arena) {
    SummaryPass pass(params.problem, arena);
    pass.scan.grad_output = token_tensor(params.grad_output);
    pass.fold = plan_summary(pass.scan.problem, params.problem, Flow::backward, params.gradient, {}, arena);
    return pass;
  }
};

}  // namespace

const DeltaRuleKernels& kernels() {
  static const FamilyKernels<Planned<Family>> instance;
  return instance;
}

}  // namespace deltarelay::cuda::general
