// Composes the summaries of a document's pieces.
#include "cuda/delta_rule/affine.cuh"
#include "cuda/delta_rule/cuts.cuh"
#include "cuda/delta_rule/reductions.h"
#include "cuda/device/launch.cuh"

namespace deltarelay::cuda {
namespace {

/// One head's summaries, as the links of chains. Where what came before has faded, a link starts a chain of its own, so
/// that chains run side by side.
struct Links {
  const FoldArguments& arguments;
  int head;

  [[nodiscard]] DELTARELAY_DEVICE Fade fade(int index) const {
    const Problem& problem = arguments.problem;
    const Fade* parts = fades_of(arguments.summaries, problem, index, head);
    Fade least = Fade::whole;
    DELTARELAY_UNROLL
    for (int part = 0; part < kFadeFlags; ++part) {
      const Fade own = parts[min(part, (problem.key_dim - 1) / kTile)];
      least = own < least ? own : least;
    }
    return least;
  }
  [[nodiscard]] DELTARELAY_DEVICE Matrix offset(int index) const {
    return matrix_of(arguments.summaries.offset, index, head);
  }
  [[nodiscard]] DELTARELAY_DEVICE Matrix transition(int index) const {
    return matrix_of(arguments.summaries.transition, index, head);
  }
};

__host__ __device__ int strips_of(int columns) { return (columns + kBlock - 1) / kBlock; }

/// Whether the scan has another cut after the range that a part belongs to.
DELTARELAY_DEVICE bool leads_to_cut(const FoldArguments& arguments, int part) {
  const int beyond = part + step_of(arguments.summaries.flow) * arguments.summaries.parts;
  return beyond >= 0 && beyond < arguments.problem.schedule.ranges;
}

/// The links of one document from the part `first` to the part `last`.
struct Chain {
  int document = -1;  ///< Negative where there is no chain.
  int first = 0;
  int last = 0;
  bool continues = false;  ///< Whether the document has links before these.
  bool faded = false;      ///< Whether the first link has, so that nothing flows through it.
  bool closes = false;     ///< Whether the document ends with the last.

  [[nodiscard]] DELTARELAY_DEVICE bool exists() const { return document >= 0; }
};

/// Extends a chain until another starts, or nothing needs more of it. A warp probes 32 links at once.
DELTARELAY_DEVICE void extend(Chain& chain, const Links& links) {
  const ChunkSchedule& schedule = links.arguments.problem.schedule;
  const Summaries& summaries = links.arguments.summaries;
  const int step = step_of(summaries.flow);
  const Slots slots = slots_of(schedule, chain.document);
  const auto closes = [&](int part) { return closes_within(schedule, slots, part, summaries.flow); };
  const auto belongs = [&](int part) {
    if (part < 0 || part >= schedule.ranges || closes(part - step)) return false;
    if (!summaries.whole_documents && (closes(part) || !leads_to_cut(links.arguments, part))) return false;
    return !starts_chain(links.fade(part - step), links.fade(closes(part) ? schedule.ranges + part : part));
  };
  DELTARELAY_NO_UNROLL
  for (int count = kWarp; count == kWarp; chain.last += step * count) {
    const uint32_t lanes = __ballot_sync(kAllLanes, belongs(chain.last + step * (lane_index() + 1)));
    count = __popc(lanes & ~(lanes + 1));
  }
  chain.closes = closes(chain.last);
}

/// The chain that starts at a link, if one does.
DELTARELAY_DEVICE Chain chain_from(const Links& links, int link) {
  const ChunkSchedule& schedule = links.arguments.problem.schedule;
  const Summaries& summaries = links.arguments.summaries;
  const Flow flow = summaries.flow;
  const int part = link % schedule.ranges;
  const Range own(schedule, part);
  const Piece piece = link < schedule.ranges ? own.leaving(flow) : own.entering(flow);
  if (!piece.present || piece.closes(flow) != (link >= schedule.ranges)) return {};
  if (summaries.only_document >= 0 && piece.document != summaries.only_document) return {};
  const int before = part - step_of(flow);
  const bool continues = !piece.opens(flow) && before >= 0 && before < schedule.ranges;
  const Fade fade = links.fade(link);
  if (continues && !starts_chain(links.fade(before), fade)) return {};
  return {piece.document, part, part, continues, fade == Fade::whole, piece.closes(flow)};
}

/// Of a single document only the last chain matters. This looks for its start from the document's end back.
DELTARELAY_DEVICE Chain last_chain_of_document(const Links& links) {
  const ChunkSchedule& schedule = links.arguments.problem.schedule;
  const Summaries& summaries = links.arguments.summaries;
  const bool forward = summaries.flow == Flow::forward;
  const Slots slots = slots_of(schedule, summaries.only_document);
  const auto range_at = [&](int step) { return forward ? step : schedule.ranges - 1 - step; };
  int last = schedule.ranges - 1;
  while (last > 0 && closes_within(schedule, slots, range_at(last - 1), summaries.flow)) --last;
  Chain chain;
  DELTARELAY_NO_UNROLL
  for (int step = last; step >= 0 && !chain.exists(); --step) {
    chain = chain_from(links, range_at(step) + (step == last ? schedule.ranges : 0));
    if (closes_within(schedule, slots, range_at(step), forward ? Flow::backward : Flow::forward)) break;
  }
  return chain;
}

/// The last chain that starts within one of the scan's ranges. The earlier ones end before its cut.
DELTARELAY_DEVICE Chain last_chain_before(const Links& links, int link_at_cut) {
  const Summaries& summaries = links.arguments.summaries;
  Chain chain;
  DELTARELAY_NO_UNROLL
  for (int i = 0; i < summaries.parts && !chain.exists(); ++i) {
    chain = chain_from(links, link_at_cut - step_of(summaries.flow) * i);
  }
  return chain;
}

/// Composes a chain, on one strip of the columns of [offset | transition]. With `kOnePanel`, the head's sizes are
/// multiples of 16 and a transition is one panel, whose blocks are replaced by the next link's as they are used.
template <bool kOnePanel>
DELTARELAY_DEVICE void follow(const Chain& chain, const Links& links, bool of_transition, int column) {
  const FoldArguments& arguments = links.arguments;
  const Summaries& summaries = arguments.summaries;
  const int ranges = arguments.problem.schedule.ranges;
  const int step = step_of(summaries.flow);
  const auto link_of = [&](int part) { return chain.closes && part == chain.last ? ranges + part : part; };

  // What flows into the first link: nothing, the document's own state, or the offset of the link before.
  const int own_row = arguments.inflow_by_range ? chain.first / summaries.parts : chain.document;
  const Matrix inflow = chain.continues ? links.offset(chain.first - step)
                                        : matrix_of(arguments.boundaries.document_inflow, own_row, links.head);
  const bool flows_in = !chain.faded && inflow.present() && !of_transition;
  const Matrix first = flows_in                         ? inflow
                       : !of_transition                 ? links.offset(link_of(chain.first))
                       : chain.faded || chain.continues ? Matrix{}
                                                        : links.transition(link_of(chain.first));
  Block carry = load_strip(first, column);

  const auto transition_at = [&](int part) {
    return part == chain.last + step ? Matrix{} : links.transition(link_of(part));
  };
  Panel panel;
  if (kOnePanel) panel.load_vectors(transition_at(chain.first + (flows_in ? 0 : step)));
  int range = chain.first / summaries.parts;
  DELTARELAY_NO_UNROLL
  for (int part = chain.first; part != chain.last + step; part += step) {
    if (part != chain.first || flows_in) {
      const Block offset = of_transition ? Block{} : load_strip<kOnePanel>(links.offset(link_of(part)), column);
      if constexpr (kOnePanel) {
        const int size = arguments.problem.key_dim;
        const auto load_next = panel.block_loader(transition_at(part + step));
        share_operand(carry, size);
        carry = {};
        panel.multiply_add(carry, 0, size, [&](int b) {
          load_next(b);
          __syncwarp();  // The assembler would move the loads to the end.
        });
        carry = carry + offset;
      } else {
        carry = affine_map(transition_at(part), carry, offset);
      }
    }
    if (link_of(part) != part_at_cut(summaries, range)) continue;
    range += step;
    const Matrix at_cut = matrix_of(arguments.boundaries.range_inflow, range, links.head);
    if (at_cut.present()) store_strip<kOnePanel>(at_cut, column, carry);
  }
  if (!chain.closes) return;
  const StateTensor& results = of_transition ? summaries.document_transition : summaries.document_offset;
  store_strip(matrix_of(results, chain.document, links.head), column, carry);
}

/// Between two packed matrices. The whole block calls this, and a head of 128 x 128 takes one trip to memory.
DELTARELAY_DEVICE void copy_packed(const Matrix& to, const Matrix& from) {
  constexpr int kBatch = 64;
  const int count = from.rows * from.columns;
  DELTARELAY_NO_UNROLL
  for (int first = thread_index() / kWarp * kWarp * kBatch + lane_index(); first < count;
       first += kBatch * static_cast<int>(blockDim.x)) {
    float held[kBatch];
    for_each_block<kBatch>([&](int i) { held[i] = i * kWarp < count - first ? from.data[first + i * kWarp] : 0; });
    for_each_block<kBatch>([&](int i) {
      if (i * kWarp < count - first) to.data[first + i * kWarp] = held[i];
    });
  }
}

/// The usual case: the link before a cut has faded, so its offset flows in, and the one after has too or leads to no
/// cut. One strip's block copies it all, so that the others soon make room for the chains that remain.
DELTARELAY_DEVICE bool passes_cut_at_once(const Links& links, int link, int column) {
  const FoldArguments& arguments = links.arguments;
  const int next = link + step_of(arguments.summaries.flow);
  const Fade fades[] = {links.fade(link), links.fade(leads_to_cut(arguments, next) ? next : link)};
  if (fades[0] != Fade::whole || fades[1] != Fade::whole) return false;
  if (column == 0)
    copy_packed(matrix_of(arguments.boundaries.range_inflow, next / arguments.summaries.parts, links.head),
                links.offset(link));
  return true;
}

/// A block takes one strip of one chain.
template <bool kOnePanel>
__global__ void __launch_bounds__(kAffineThreads) fold_kernel(const __grid_constant__ FoldArguments arguments) {
  const Problem& problem = arguments.problem;
  allow_next_kernel();  // A scan loads and prepares its first chunks meanwhile.
  const int offset_strips = strips_of(problem.value_dim);
  const int strips = offset_strips + strips_of(arguments.summaries.document_transition.columns);
  const int strip = block_index() % strips;
  const bool of_transition = strip >= offset_strips;
  const Links links{arguments, block_index() / strips % problem.value_heads};
  const int column = (of_transition ? strip - offset_strips : strip) * kBlock;
  const Summaries& summaries = arguments.summaries;
  // The longest chains start where the flow does. The first blocks start soonest, and each on its own multiprocessor.
  const int index = block_index() / strips / problem.value_heads;
  const int ranges = summaries.needed_ranges(problem.schedule);
  const bool reversed = summaries.flow == Flow::backward && index < ranges;
  const int nearest = part_at_cut(summaries, needed_range(summaries, reversed ? ranges - 1 - index : index));
  const bool needed = is_asked_for(summaries, problem.schedule, nearest);
  if (needed || block_index() == 0) wait_for_previous_kernel();  // The fold must not end before the summaries.
  if (!needed) return;
  if (!summaries.whole_documents && passes_cut_at_once(links, nearest, column)) return;
  Chain chain = summaries.only_document >= 0 ? last_chain_of_document(links) : last_chain_before(links, nearest);
  if (!chain.exists()) return;
  if (!chain.closes) extend(chain, links);
  follow<kOnePanel>(chain, links, of_transition, column);
}

}  // namespace

void fold_summaries(const FoldArguments& arguments, void* stream, bool follows_summaries) {
  const Problem& problem = arguments.problem;
  if (!problem.schedule.cuts_documents()) return;
  const Summaries& summaries = arguments.summaries;
  const int64_t ranges = summaries.needed_ranges(problem.schedule);
  const int64_t links = summaries.only_document >= 0 ? 1 : summaries.whole_documents ? 2 * ranges : ranges;
  const int strips = strips_of(problem.value_dim) + strips_of(summaries.document_transition.columns);
  const bool one_panel =
      problem.key_dim <= kPanelColumns && problem.key_dim % kBlock == 0 && problem.value_dim % kBlock == 0;
  launch(
      one_panel ? fold_kernel<true> : fold_kernel<false>,
      {links * problem.value_heads * strips, affine_threads(problem.key_dim), sizeof(AffineMemory), follows_summaries},
      arguments, stream);
}

}  // namespace deltarelay::cuda
