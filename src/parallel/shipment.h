// Moves rows of attention's tensors along routes, between holders and workers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "launch/launcher.h"
#include "parallel/placement.h"
#include "plan/routes.h"

namespace deltarelay::parallel {

/// For each member of a group, the runs of a tensor's heads that it works on. Members may share key heads.
using HeadShares = std::vector<std::vector<Range>>;

/// Compact keys are wider than a kernel's head. `visit` gets a function that cuts a tensor like `model` to a width that
/// fits.
template <class Visit>
void for_each_column_block(const TensorView& model, const Visit& visit) {
  for (std::int64_t begin = 0; begin < model.shape[2]; begin += kMaxAttentionDim) {
    const std::int64_t end = std::min(begin + kMaxAttentionDim, model.shape[2]);
    visit([=](const TensorView& view) { return view.slice(2, begin, end); });
  }
}

/// One exchange, with the copies before and after it. Describing it runs nothing. All tensors are [rows, heads, ...].
class Shipment {
 public:
  /// Messages are staged in `arena`, on the device of the tensors.
  Shipment(const Placement& placement, Arena& arena, Launcher& launcher)
      : placement_(placement), arena_(arena), launcher_(launcher) {}

  /// Contiguous memory for this worker's part of a tensor like `held`.
  static TensorView take_working(const Route& route, const HeadShares& heads, const TensorView& held, Arena& arena) {
    const TensorView model = resized(resized(held, 0, route.working_rows), 1, total_size(heads.front()));
    return arena.take_like(model);
  }

  void to_workers(const Route& route, const HeadShares& heads, const TensorView& held, const TensorView& working);
  /// With `add`, both tensors are float32, and the holder sums what comes in the order of the route.
  void to_holders(const Route& route, const HeadShares& heads, const TensorView& held, const TensorView& working,
                  bool add = false);

  /// Runs the exchange, and beside it `meanwhile`, which must not touch what it writes.
  void run(const std::function<void()>& meanwhile = {});

 private:
  /// Some rows and heads of a tensor.
  struct Selection {
    TensorView tensor;
    std::vector<Range> rows;
    std::vector<Range> heads;
  };
  struct Delivery {
    Selection destination;
    Selection source;
    bool add = false;
  };

  static Selection all_heads(const TensorView& tensor, std::vector<Range> rows) {
    return {tensor, std::move(rows), {{0, tensor.shape[1]}}};
  }
  Selection take_packed(const TensorView& working, const Parcel& parcel);
  /// The worker's end of a message: its own rows where they lie together, else a copy.
  void add_worker_message(const Parcel& parcel, const TensorView& working, bool sent);
  [[nodiscard]] Selection own_rows(const Route& route, const TensorView& working) const;
  void deliver(const Delivery& delivery) const;

  const Placement& placement_;
  Arena& arena_;
  Launcher& launcher_;
  std::vector<Message> sends_;
  std::vector<Message> receives_;
  std::vector<Delivery> before_;
  std::vector<Delivery> beside_;
  std::vector<Delivery> after_;
};

}  // namespace deltarelay::parallel
