// The launches around a scan that prefills in place. This header needs no CUDA header.
#pragma once

#include <array>

#include "core/arena.h"
#include "cuda/delta_rule/prefill_plan.h"
#include "cuda/delta_rule/reductions.h"
#include "interface/prefill_params.h"

namespace deltarelay::cuda {

class PoolPass {
 public:
  /// Points the scan's schedule and its fold at what the plan will hold.
  PoolPass(const PrefillParams& params, ChunkSchedule& schedule, FoldArguments& fold, Arena& arena);

  [[nodiscard]] const PoolPlan& plan() const { return plan_; }

  /// Plans the call, and reads the first states that the scan will not read itself.
  void before_scan(void* stream) const;
  /// Serves the short sequences and the padding, and finishes the checkpoints within chunks.
  void after_scan(void* stream) const;

 private:
  [[nodiscard]] const TensorView& view(Held tensor) const { return views_.at(static_cast<int>(tensor)); }
  [[nodiscard]] bool stops_within_chunks() const;
  void branch(bool after_scan, void* stream) const;

  const PrefillParams& params_;
  PoolPlan plan_;
  std::array<TensorView, static_cast<int>(Held::cuts)> views_;
  ChunkSchedule parts_;  // The summaries' schedule.
  int ranges_;           // The scan's.
  int* part_cuts_ = nullptr;
  int* range_cuts_ = nullptr;
  int* opened_ = nullptr;  // For each range but the last, the slot that its opening comes from.
  std::int64_t* chunks_before_ = nullptr;
};

/// A family's forward without states, on a pool.
template <class Forward>
struct PrefillPass {
  Forward forward;
  PoolPass pool;

  void run(void* stream) const {
    pool.before_scan(stream);
    forward.run(stream);
    pool.after_scan(stream);
  }
};

}  // namespace deltarelay::cuda
