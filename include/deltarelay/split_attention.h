// Softmax attention of a context's documents on themselves. Every rank of the context must make the call.
//
// In `local`, all tensors hold this rank's tokens. The context's boundaries replace `cu_seqlens_q`, and there is neither
// a `cu_seqlens_k` nor a `mask`.
#pragma once

#include <cstddef>

#include "deltarelay/attention.h"
#include "deltarelay/context.h"
#include "deltarelay/export.h"

namespace deltarelay {

struct SplitAttentionForward {
  const Context* context = nullptr;  ///< If null, the call is `local` itself.
  AttentionForward local;
};

struct SplitAttentionBackward {
  const Context* context = nullptr;  ///< As in the forward.
  AttentionBackward local;
};

DELTARELAY_API std::array<std::int64_t, 3> output_shape(const SplitAttentionForward& call);

DELTARELAY_API std::size_t workspace_bytes(const SplitAttentionForward& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const SplitAttentionBackward& call, int threads = 0);

DELTARELAY_API void run(const SplitAttentionForward& call, const Execution& execution);
DELTARELAY_API void run(const SplitAttentionBackward& call, const Execution& execution);

}  // namespace deltarelay
