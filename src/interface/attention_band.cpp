#include "interface/attention_band.h"

namespace deltarelay {

std::vector<Band> covering_bands(const AttentionProblem& problem, Side side) {
  std::vector<Band> given;
  for (const AttentionSegment& segment : problem.segments) {
    if (segment.queries > 0 && segment.keys > 0) given.push_back(Band::of(segment, side));
  }
  std::ranges::sort(given, {}, &Band::row_begin);

  std::vector<Band> bands;
  int covered = 0;
  const auto cover_up_to = [&](int row) {
    if (row > covered) bands.push_back({.row_begin = covered, .rows = row - covered});
  };
  for (const Band& band : given) {
    cover_up_to(band.row_begin);
    bands.push_back(band);
    covered = band.row_begin + band.rows;
  }
  cover_up_to(static_cast<int>((side == Side::queries ? problem.q : problem.k).shape[0]));
  return bands;
}

}  // namespace deltarelay
