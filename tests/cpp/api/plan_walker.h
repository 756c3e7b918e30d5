// Runs every rank's plans on 2 x 2 integer matrices. Those do not commute and are exact, so a wrong order, a missing
// transpose or a lost term always shows.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <random>
#include <stdexcept>
#include <utility>
#include <vector>

#include "plan/delta_rule/plan.h"
#include "plan/delta_rule/plan_builder.h"

namespace deltarelay::parallel {

using Matrix = std::array<std::uint64_t, 4>;

inline Matrix transposed(const Matrix& a) { return {a[0], a[2], a[1], a[3]}; }

inline Matrix affine(const Matrix& a, const Matrix& x, const Matrix& b) {
  return {a[0] * x[0] + a[1] * x[2] + b[0], a[0] * x[1] + a[1] * x[3] + b[1], a[2] * x[0] + a[3] * x[2] + b[2],
          a[2] * x[1] + a[3] * x[3] + b[3]};
}

struct PieceSummary {
  Matrix state;
  Matrix transition;
  Matrix gradient;
};

inline PieceSummary summary_of(const Link& link) {
  std::minstd_rand random(1 + link.rank + 2048 * link.piece);
  const auto matrix = [&] { return Matrix{random(), random(), random(), random()}; };
  return {matrix(), matrix(), matrix()};
}

/// Throws std::logic_error on a deadlock, a mismatched message, or a read of memory that nothing wrote.
class PlanWalker {
 public:
  explicit PlanWalker(std::vector<Plans> plans) : plans_(std::move(plans)), ranks_(plans_.size()) {}

  /// Returns the state that each piece starts from, by rank and piece.
  std::map<std::pair<int, std::int64_t>, Matrix> walk(Direction direction) {
    direction_ = direction;
    for (int rank = 0; rank < size(); ++rank) {
      ranks_[rank].step = 0;
      ranks_[rank].scratch.assign(cells(plan(rank).scratch), {});
      if (direction == Direction::forward) ranks_[rank].saved.assign(cells(plans_[rank].saved), {});
    }
    for (bool moved = true; moved;) {
      moved = all_gather();
      for (int rank = 0; rank < size(); ++rank) {
        while (current(rank) != nullptr && advance(rank)) moved = true;
      }
    }

    std::map<std::pair<int, std::int64_t>, Matrix> entries;
    for (int rank = 0; rank < size(); ++rank) {
      require(current(rank) == nullptr, "deadlock");
      for (const Entry& entry : plan(rank).entries) entries[{rank, entry.piece}] = read(rank, entry.state);
      count_unread(ranks_[rank].scratch);
      if (direction == Direction::forward) continue;
      for (const Entry& entry : plans_[rank].saved_entries)
        saved_entries[{rank, entry.piece}] = read(rank, entry.state);
      count_unread(ranks_[rank].saved);
    }
    return entries;
  }

  std::map<std::pair<int, std::int64_t>, Matrix> saved_entries;
  std::int64_t messages = 0;
  std::int64_t transitions_sent = 0;
  std::int64_t unread = 0;  ///< Values that were computed, received or saved for nothing.

 private:
  struct Cell {
    Matrix value{};
    bool written = false;
    bool is_state = false;
    bool read = false;
  };

  struct Rank {
    std::size_t step = 0;
    std::vector<Cell> scratch;
    std::vector<Cell> saved;
    std::map<int, std::size_t> sent;  ///< By peer, the messages of the current exchange that have arrived.
    std::map<int, std::size_t> received;
  };

  static void require(bool condition, const char* otherwise) {
    if (!condition) throw std::logic_error(otherwise);
  }
  static std::int64_t cells(Extent extent) { return extent.states + extent.transitions; }
  [[nodiscard]] int size() const { return static_cast<int>(plans_.size()); }

  [[nodiscard]] const Plan& plan(int rank) const {
    return direction_ == Direction::forward ? plans_[rank].forward : plans_[rank].backward;
  }

  [[nodiscard]] const Step* current(int rank) const {
    const std::vector<Step>& steps = plan(rank).steps;
    return ranks_.at(rank).step < steps.size() ? &steps[ranks_[rank].step] : nullptr;
  }

  Cell& cell(int rank, const Region& region, std::int64_t index = 0) {
    return (region.storage == Storage::saved ? ranks_[rank].saved : ranks_[rank].scratch)
        .at(cells(region.offset) + index);
  }

  Matrix read(int rank, const Region& region, bool transpose = false) {
    require(region.storage == Storage::scratch || direction_ == Direction::backward, "a forward reads saved memory");
    Cell& source = cell(rank, region);
    require(source.written && cells(region.size) == 1 && source.is_state == (region.size == kState), "bad read");
    source.read = true;
    return transpose ? transposed(source.value) : source.value;
  }

  void write(int rank, const Region& region, const Matrix& value) {
    require(region.storage == Storage::scratch || direction_ == Direction::forward, "a backward writes saved memory");
    Cell& destination = cell(rank, region);
    unread += destination.written && !destination.read ? 1 : 0;
    destination = {value, true, region.size == kState, false};
  }

  void count_unread(const std::vector<Cell>& memory) {
    unread += std::ranges::count_if(memory, [](const Cell& each) { return each.written && !each.read; });
  }

  bool advance(int rank) {
    const Step& step = *current(rank);
    if (std::holds_alternative<AllGather>(step)) return false;
    if (const auto* exchange = std::get_if<Exchange>(&step)) {
      const bool moved = receive(rank, *exchange);
      if (total(ranks_[rank].sent) < exchange->sends.size()) return moved;
      if (total(ranks_[rank].received) < exchange->receives.size()) return moved;
      ranks_[rank].sent.clear();
      ranks_[rank].received.clear();
    } else if (const auto* summarize = std::get_if<Summarize>(&step)) {
      const PieceSummary summary = summary_of({rank, summarize->piece});
      write(rank, summarize->state, direction_ == Direction::forward ? summary.state : summary.gradient);
      if (summarize->transition && direction_ == Direction::forward) {
        write(rank, *summarize->transition, summary.transition);
      }
    } else if (const auto* copy = std::get_if<Copy>(&step)) {
      write(rank, copy->result, read(rank, copy->source, copy->transposed));
    } else {
      const auto& [result, matrix, transpose, operand, offset] = std::get<Compose>(step);
      require(&cell(rank, result) != &cell(rank, operand), "a result overlaps its operand");
      write(rank, result,
            affine(matrix ? read(rank, *matrix, transpose) : Matrix{1, 0, 0, 1}, read(rank, operand),
                   offset ? read(rank, *offset) : Matrix{}));
    }
    ++ranks_[rank].step;
    return true;
  }

  static std::size_t total(const std::map<int, std::size_t>& counts) {
    std::size_t sum = 0;
    for (const auto& [peer, count] : counts) sum += count;
    return sum;
  }

  static const Transfer* nth(const std::vector<Transfer>& transfers, int peer, std::size_t index) {
    for (const Transfer& transfer : transfers) {
      if (transfer.peer == peer && index-- == 0) return &transfer;
    }
    return nullptr;
  }

  /// Nothing is buffered: a message moves only while both ranks are inside their exchange.
  bool receive(int rank, const Exchange& exchange) {
    bool moved = false;
    for (const Transfer& incoming : exchange.receives) {
      const int peer = incoming.peer;
      require(peer != rank, "a message to oneself");
      const auto* theirs = std::get_if<Exchange>(current(peer));
      if (theirs == nullptr || nth(exchange.receives, peer, ranks_[rank].received[peer]) != &incoming) continue;
      const Transfer* outgoing = nth(theirs->sends, rank, ranks_[peer].sent[rank]);
      if (outgoing == nullptr) continue;
      const Extent extent = incoming.region.size;
      require(outgoing->region.size == extent, "a send and its receive differ in size");
      for (std::int64_t index = 0; index < extent.states; ++index) {
        write(rank, incoming.region.state(index), read(peer, outgoing->region.state(index)));
      }
      for (std::int64_t index = 0; index < extent.transitions; ++index) {
        write(rank, incoming.region.transition(index), read(peer, outgoing->region.transition(index)));
      }
      ++ranks_[peer].sent[rank];
      ++ranks_[rank].received[peer];
      ++messages;
      transitions_sent += extent.transitions;
      moved = true;
    }
    return moved;
  }

  bool all_gather() {
    std::vector<AllGather> steps;
    for (int rank = 0; rank < size(); ++rank) {
      const auto* step = std::get_if<AllGather>(current(rank));
      if (step == nullptr) return false;
      steps.push_back(*step);
    }
    const Extent part = steps[0].contribution.size;
    for (int from = 0; from < size(); ++from) {
      require(steps[from].contribution.size == part && steps[from].gathered.size == size() * part, "unequal parts");
      for (std::int64_t index = 0; index < cells(part); ++index) {
        Cell& source = cell(from, steps[from].contribution, index);
        source.read = true;  // An all-gather also reaches ranks that have no use for it.
        for (int to = 0; to < size(); ++to) cell(to, steps[to].gathered, from * cells(part) + index) = source;
      }
      ++ranks_[from].step;
    }
    ++messages;
    transitions_sent += part.transitions;
    return true;
  }

  std::vector<Plans> plans_;
  std::vector<Rank> ranks_;
  Direction direction_ = Direction::forward;
};

}  // namespace deltarelay::parallel
