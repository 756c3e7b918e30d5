#include "plan/delta_rule/planners.h"

namespace deltarelay::parallel {
namespace {

/// The runs of a chain's positions that lie within one group of ranks.
std::vector<Range> segments_of(const Chain& chain, int group_size) {
  std::vector<Range> segments;
  for (std::int64_t position = 0; position < std::ssize(chain); ++position) {
    if (position == 0 || chain[position].rank / group_size != chain[position - 1].rank / group_size) {
      segments.push_back({position, position});
    }
    ++segments.back().end;
  }
  return segments;
}

Extent summary_size(std::int64_t position) { return position == 0 ? kState : kState + kTransition; }

/// Receives the summaries of the segment's pieces before `position`, and composes them into one map. The map has no
/// transition in the chain's first segment, where its state is already the entry state.
Region fold_segment(const Chain& chain, Range segment, std::int64_t position, PlanBuilder& builder) {
  Region folded = builder.receive(0, chain[segment.begin].rank, summary_size(segment.begin));
  for (std::int64_t earlier = segment.begin + 1; earlier < position; ++earlier) {
    const Region next = builder.receive(0, chain[earlier].rank, summary_size(earlier));
    const Region result = builder.take(folded.size);
    builder.add(0, Compose{result.state(), next.transition(), false, folded.state(), next.state()});
    if (segment.begin > 0) builder.add(0, Compose{result.transition(), next.transition(), false, folded.transition()});
    folded = result;
  }
  return folded;
}

/// The state that a segment starts from. One message brings it to the segment's last piece, which hands it to the
/// others in the next round, so that only that one crosses the slow link between groups.
Region receive_incoming(const Chain& chain, Range segment, int index, std::int64_t position, PlanBuilder& builder) {
  if (position + 1 < segment.end) return builder.receive(index + 1, chain[segment.end - 1].rank, kState);
  return builder.receive(index, chain[segment.begin - 1].rank, kState);
}

/// Round 0 shares summaries within segments. In round s, the state that segment s starts from reaches it.
void plan_piece(const Chain& chain, const std::vector<Range>& segments, int index, std::int64_t position,
                PlanBuilder& builder) {
  const Range segment = segments[index];
  const bool last = position + 1 == std::ssize(chain);
  Region own;
  if (!last) {
    own = builder.take(summary_size(position));
    builder.summarize(chain[position].piece, own.state(),
                      position > 0 ? std::optional(own.transition()) : std::nullopt);
    for (std::int64_t later = position + 1; later < segment.end; ++later) builder.send(0, chain[later].rank, own);
  }

  const bool relays = position + 1 == segment.end;
  const int round = relays ? index : index + 1;
  const Region incoming = index > 0 ? receive_incoming(chain, segment, index, position, builder) : Region{};
  Region entry = incoming;
  if (position > segment.begin) {
    const Region folded = fold_segment(chain, segment, position, builder);
    entry = folded.state();
    if (index > 0) builder.add(round, Compose{entry, folded.transition(), false, incoming, entry});
  }
  if (position > 0) builder.enter(chain[position].piece, entry);

  if (!relays) return;
  if (!last) {
    if (position > 0) builder.add(round, Compose{own.state(), own.transition(), false, entry, own.state()});
    builder.send(round + 1, chain[segments[index + 1].end - 1].rank, own.state());
  }
  for (std::int64_t earlier = segment.begin; index > 0 && earlier < position; ++earlier) {
    builder.send(round + 1, chain[earlier].rank, incoming);
  }
}

}  // namespace

void plan_grouped(const Layout& layout, int group_size, PlanBuilder& builder) {
  for (const Chain& document : layout.chains) {
    const Chain chain = builder.oriented(document);
    const std::vector<Range> segments = segments_of(chain, group_size);
    for (int index = 0; index < std::ssize(segments); ++index) {
      for (std::int64_t position = segments[index].begin; position < segments[index].end; ++position) {
        if (builder.holds(chain[position])) plan_piece(chain, segments, index, position, builder);
      }
    }
  }
}

}  // namespace deltarelay::parallel
