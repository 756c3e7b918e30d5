#pragma once

#include <utility>
#include <vector>

#include "launch/launcher.h"
#include "ops/documents.h"

namespace deltarelay {

/// Restates tensors [B, T, ...] as the kernels take them, through the workspace where their strides leave no choice.
class Staging {
 public:
  /// With `dense_channels`, the last stride becomes 1.
  Staging(const Documents& documents, Launcher& launcher, bool dense_channels = false)
      : documents_(documents), launcher_(launcher), dense_channels_(dense_channels) {}

  void input(TensorView& view) { view = joined(fits(view) ? view : copy_of(view)); }

  /// The tokens that are copies of another rank's count there, and have no gradient here.
  void incoming_gradient(TensorView& view) {
    if (documents_.copied_tokens == 0) return input(view);
    view = copy_of(view);
    launcher_.zero(view.slice(1, 0, documents_.copied_tokens));
  }

  void output(TensorView& view) {
    view = joined(fits(view) ? view : outputs_.emplace_back(view, launcher_.take_like(view)).second);
  }

  /// Hands the outputs to the caller's tensors.
  void finish() const {
    for (const auto& [view, staged] : outputs_) launcher_.copy(view, staged);
  }

 private:
  [[nodiscard]] bool must_join(const TensorView& view) const {
    return view.present() && view.shape[0] != documents_.batch;
  }

  [[nodiscard]] bool fits(const TensorView& view) const {
    if (view.elements() == 0) return true;
    if (dense_channels_ && view.shape[view.dims - 1] > 1 && view.strides[view.dims - 1] != 1) return false;
    return !must_join(view) || view.strides[0] == view.shape[1] * view.strides[1];
  }

  /// The rows of a batch back to back, where the kernels take them as one.
  [[nodiscard]] TensorView joined(const TensorView& view) const {
    return must_join(view) ? resized(resized(view, 0, 1), 1, documents_.tokens) : view;
  }

  TensorView copy_of(const TensorView& view) {
    const TensorView staged = launcher_.take_like(view);
    launcher_.copy(staged, view);
    return staged;
  }

  const Documents& documents_;
  Launcher& launcher_;
  bool dense_channels_;
  std::vector<std::pair<TensorView, TensorView>> outputs_;
};

}  // namespace deltarelay
