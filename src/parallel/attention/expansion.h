// Makes keys and values of the compact ones that have reached a worker, and takes their gradients back.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "launch/launcher.h"
#include "plan/layout.h"

namespace deltarelay::parallel {

/// Keys and values, or their gradients.
using Pair = std::array<TensorView, 2>;

/// Its memory serves one set of keys after another. Compact tensors are contiguous [rows, 1, C], in the workspace.
class Expansion {
 public:
  /// For up to `rows` keys of `heads`. A backward gives the type in which the kernels write gradients.
  Expansion(const LatentKeys& keys, const TensorView& q, std::int64_t rows, Range heads, std::optional<DType> gradients,
            Launcher& launcher)
      : keys_(keys), launcher_(launcher), memory_{.first_head = heads.begin} {
    memory_.k = launcher.take(q.dtype, {rows, heads.size(), q.shape[2]});
    memory_.v = launcher.take(q.dtype, {rows, heads.size(), keys.value_size});
    if (!gradients) return;
    memory_.grad_k = launcher.take(*gradients, {rows, heads.size(), q.shape[2]});
    memory_.grad_v = launcher.take(*gradients, {rows, heads.size(), keys.value_size});
  }

  Pair expand(const TensorView& latent) {
    rows_ = memory_;
    rows_.latent = latent.select(1, 0);
    for (TensorView* view : {&rows_.k, &rows_.v, &rows_.grad_k, &rows_.grad_v}) {
      if (view->present()) *view = view->slice(0, 0, latent.shape[0]);
    }
    call(keys_.expand);
    return {rows_.k, rows_.v};
  }

  /// Where the gradients of the last expansion go.
  [[nodiscard]] Pair gradients() const { return {rows_.grad_k, rows_.grad_v}; }

  void contract(const TensorView& grad_latent) {
    rows_.grad_latent = grad_latent.select(1, 0);
    call(keys_.contract);
  }

 private:
  void call(const std::function<void(const LatentRows&)>& function) const {
    if (launcher_.live() && rows_.latent.shape[0] > 0) function(rows_);
  }

  const LatentKeys& keys_;
  Launcher& launcher_;
  LatentRows memory_;
  LatentRows rows_;
};

}  // namespace deltarelay::parallel
