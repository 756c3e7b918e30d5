#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "deltarelay/communicator.h"
#include "deltarelay/export.h"
#include "deltarelay/tensor.h"

namespace deltarelay {

namespace parallel {
class ContextState;
}

struct ContextOptions {
  /// How states travel: "auto", "allgather", "p2p", "grouped_allgather_p2p" or "recursive_doubling".
  std::string method = "auto";
  int allgather_group_size = 1;       ///< For "grouped_allgather_p2p".
  std::string layout = "contiguous";  ///< Or "per_document", "zigzag" or "zigzag_row".
  /// For "contiguous": the tokens of each rank; by default as even as possible.
  /// Tokens past the last document are padding.
  std::vector<std::int64_t> shard_sizes;
  /// Groups of this many consecutive ranks split the heads, and the methods run across the groups. All ranks
  /// must then pass the same optional tensors to a call.
  int ulysses_degree = 1;
  std::int64_t num_decodes = 0;  ///< For "per_document": leading documents that every rank holds whole.
  /// Every call starts with an all-gather on the host, and throws RuntimeError on all ranks if their contexts, sizes,
  /// types or options differ, or if one of them has called `refuse_call`.
  bool check_calls = false;
  /// How softmax attention's keys travel: "auto", "allgather" or "ring".
  std::string attention_method = "auto";
  /// Without `check_calls`, the same comparison runs on the stream of the call, and the host does not wait for it.
  /// Where ranks differ, the call's results are NaN on all of them. The first call or context after that has happened
  /// throws RuntimeError.
  bool watch_calls = true;
};

/// The tokens, or the rows, from `begin` up to but not including `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  friend bool operator==(const Range&, const Range&) = default;
};

/// How packed documents are split over ranks. It never changes, and serves every layer of a step.
class DELTARELAY_API Context {
 public:
  /// Every rank builds its context from the same arguments, or all of them throw ValueError. `cu_seqlens` holds the
  /// global document boundaries: int32 or int64, on the host.
  Context(const TensorView& cu_seqlens, const std::shared_ptr<Communicator>& communicator,
          const ContextOptions& options = {});

  /// The tokens of all ranks, padding included.
  [[nodiscard]] std::int64_t tokens() const;
  /// The global tokens that this rank holds, in the order in which it holds them.
  [[nodiscard]] const std::vector<Range>& shard() const;
  /// The leading tokens of this rank that are copies of rank 0's decodes. They have no gradient here.
  [[nodiscard]] std::int64_t copied_tokens() const;
  /// As given, but with the method that "auto" chose.
  [[nodiscard]] const ContextOptions& options() const { return options_; }

  /// Takes the place of a call that has thrown ValueError or TypeError on this rank, or whose memory could not be had,
  /// so that the others throw instead of waiting. It does nothing without `check_calls`.
  void refuse_call() const;

 private:
  friend class parallel::ContextState;

  ContextOptions options_;
  std::shared_ptr<const parallel::ContextState> state_;
};

/// Joins every rank's tokens along `dim`, on every rank.
struct Gather {
  const Context* context = nullptr;
  TensorView local;
  int dim = 1;
  TensorView whole;
};

/// Gives every rank each document's final state, from the rank that wrote it.
struct ShareStates {
  const Context* context = nullptr;
  TensorView final_state;
  TensorView shared;
};

DELTARELAY_API std::size_t workspace_bytes(const Gather& call, int threads = 0);
DELTARELAY_API std::size_t workspace_bytes(const ShareStates& call, int threads = 0);

// Every rank of the context must make the call.
DELTARELAY_API void run(const Gather& call, const Execution& execution);
DELTARELAY_API void run(const ShareStates& call, const Execution& execution);

}  // namespace deltarelay
