#include "cuda/delta_rule/passes.h"

#include <algorithm>

#include "cuda/backend.h"

namespace deltarelay::cuda {
namespace {

constexpr int kMaxWaves = 4;
constexpr int kLaunches = 4;  ///< The time of a cut's launches, in chunks.

Summaries take_summaries(const Problem& problem, const DeltaRuleProblem& source, Flow flow, int per_range,
                         Arena& arena) {
  const int count = problem.schedule.cuts_documents() ? per_range * problem.schedule.ranges : 0;
  Summaries summaries{.flow = flow, .fade_threshold = source.allow_fade ? source.fade_threshold() : 0};
  summaries.offset = take_states(problem, count, problem.value_dim, arena);
  summaries.transition = take_states(problem, count, problem.key_dim, arena);
  summaries.fades = arena.take<Fade>(static_cast<std::size_t>(count) * problem.value_heads * kFadeFlags);
  return summaries;
}

Problem in_parts(Problem problem, int parts) {
  problem.schedule.set_ranges(problem.schedule.ranges * parts);
  return problem;
}

}  // namespace

StateTensor take_states(const Problem& problem, int count, int columns, Arena& arena) {
  return state_tensor(arena.take_tensor(DType::float32, {}, {count, problem.value_heads, problem.key_dim, columns}));
}

int choose_ranges(const Problem& problem, int blocks_per_range, int resident_blocks) {
  // Times count chunks. A cut costs two more launches, and a summary that runs until the state has faded.
  constexpr int kBlockStart = 2;
  constexpr int kTypicalHorizon = 12;
  constexpr int kLinksPerChunk = 32;  // Many heads' summaries take longer to store and to fold.
  const ChunkSchedule& schedule = problem.schedule;
  if (blocks_per_range == 0 || schedule.documents == 0) return 1;
  if (schedule.uncut) return std::clamp(kMaxWaves * resident_blocks / blocks_per_range, 1, schedule.documents);
  const int horizon = std::min(kTypicalHorizon, schedule.slots / schedule.documents);
  const auto time = [&](std::int64_t ranges) {
    const std::int64_t waves = (ranges * blocks_per_range + resident_blocks - 1) / resident_blocks;
    const std::int64_t length = (schedule.slots + ranges - 1) / ranges;
    const std::int64_t summary = ranges == 1 ? 0 : kBlockStart + std::min<std::int64_t>(horizon, length);
    const std::int64_t links = std::min<std::int64_t>(ranges * problem.value_heads / kLinksPerChunk, kLaunches);
    return waves * (kBlockStart + length + summary) + (ranges == 1 ? 0 : kLaunches + links);
  };
  int best = 1;
  for (int waves = 1; waves <= kMaxWaves; ++waves) {
    // Short ranges would lengthen the fold of a head that never fades.
    const int ranges = std::min(waves * resident_blocks / blocks_per_range, schedule.slots / kLaunches);
    if (ranges > 1 && time(ranges) < time(best)) best = ranges;
  }
  return best;
}

void set_ranges(Problem& problem, const DeltaRuleProblem& source, int ranges) {
  problem.schedule.set_ranges(ranges);
  problem.schedule.uncut = source.batch_invariant || (!source.cu_seqlens.present() && source.batch % ranges == 0);
}

std::size_t range_summary_bytes(const Problem& problem, const DeltaRuleProblem& source, int parts) {
  Arena arena;
  take_summaries(in_parts(problem, parts), source, Flow::forward, 2, arena);
  return arena.bytes();
}

std::size_t most_cut_bytes(const DeltaRuleProblem& source) {
  Problem problem = device_problem(source);
  const int blocks = 2 * kMaxWaves * device_properties(source.k.device.index).multiprocessors;
  problem.schedule.uncut = false;
  problem.schedule.set_ranges(std::max(1, std::min(blocks / problem.value_heads, problem.schedule.slots / kLaunches)));
  Arena arena;
  plan_scan(problem, source, Flow::forward, {}, {}, arena, {}, 2);
  // A prefill's openings, and its three tables.
  take_states(problem, problem.schedule.ranges, problem.value_dim, arena);
  for (int table = 0; table < 3; ++table) arena.take<int>(std::size_t{4} * problem.schedule.ranges + 1);
  return arena.bytes();
}

FoldArguments plan_scan(const Problem& problem, const DeltaRuleProblem& source, Flow flow, const StateRows& inflow,
                        const StateRows& outflow, Arena& arena, const Buffer& ready, int parts) {
  Arena ready_arena(ready);
  FoldArguments fold{.problem = in_parts(problem, parts)};
  fold.summaries = ready.bytes > 0 ? take_summaries(fold.problem, source, flow, 2, ready_arena)
                                   : take_summaries(fold.problem, source, flow, 1, arena);
  fold.summaries.parts = parts;
  const int ranges = problem.schedule.cuts_documents() ? problem.schedule.ranges : 0;
  fold.boundaries = {.document_inflow = state_tensor(inflow),
                     .range_inflow = take_states(problem, ranges, problem.value_dim, arena),
                     .document_outflow = state_tensor(outflow)};
  return fold;
}

FoldArguments plan_summary(const Problem& problem, const DeltaRuleProblem& source, Flow flow, const TensorView& offset,
                           const TensorView& transition, Arena& arena, const SharedSummary& shared, int parts) {
  const bool only = shared.ranges.bytes > 0;
  if (!only) parts = 1;
  Arena shared_arena(shared.ranges);
  FoldArguments fold{.problem = in_parts(problem, parts)};
  fold.summaries = take_summaries(fold.problem, source, flow, 2, only ? shared_arena : arena);
  fold.summaries.parts = parts;
  fold.summaries.only_document = only ? static_cast<int>(shared.document) : -1;
  fold.summaries.whole_documents = true;
  fold.summaries.document_offset = state_tensor(offset, shared.document);
  fold.summaries.document_transition = state_tensor(transition, shared.document);
  return fold;
}

PeakArguments plan_peaks(const Problem& problem, DType operands, const StateRows& initial_state, Arena& arena,
                         const TokenTensor& grad_output, const StateRows& grad_final_state) {
  if (operands != DType::float16) return {};
  return {.problem = problem,
          .initial_state = state_tensor(initial_state),
          .grad_output = grad_output,
          .grad_final_state = state_tensor(grad_final_state),
          .peaks = arena.take<Peaks>(static_cast<std::size_t>(problem.schedule.documents) * problem.value_heads)};
}

Gradients plan_gradients(const DeltaRuleBackwardParams& params, int shares, int channels, Arena& arena,
                         ParameterArguments& parameters) {
  Gradients gradients{.q = token_tensor(params.grad_q),
                      .k = token_tensor(params.grad_k),
                      .v = token_tensor(params.grad_v),
                      .g = token_tensor(params.grad_g),
                      .beta = token_tensor(params.grad_beta)};
  parameters = {};
  if (!params.grad_a_log.present() && !params.grad_dt_bias.present()) return gradients;
  const std::size_t count = static_cast<std::size_t>(shares) * params.problem.value_heads * channels;
  gradients.a_log_shares = arena.take<float>(2 * count);
  gradients.dt_bias_shares = gradients.a_log_shares == nullptr ? nullptr : gradients.a_log_shares + count;
  parameters = {.a_log_shares = gradients.a_log_shares,
                .dt_bias_shares = gradients.dt_bias_shares,
                .shares = shares,
                .heads = params.problem.value_heads,
                .channels = channels,
                .bias_per_channel = params.problem.decay_per_channel,
                .grad_a_log = head_tensor(params.grad_a_log),
                .grad_dt_bias = head_tensor(params.grad_dt_bias)};
  return gradients;
}

}  // namespace deltarelay::cuda
