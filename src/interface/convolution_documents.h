// Finds a convolution's documents. Tokens are counted through the batch. Whatever cu_seqlens holds, every token named
// here exists. The functions are constexpr so that kernels on a GPU can call them too.
#pragma once

#include <cstdint>

#include "core/integers.h"
#include "interface/convolution_kernels.h"

namespace deltarelay::convolution {

constexpr bool given(const TensorView& view) { return view.dims >= 0; }
constexpr std::int64_t smaller(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

struct Document {
  std::int64_t index = 0;
  std::int64_t row = 0;  ///< Of the batch.
  std::int64_t begin = 0;
  std::int64_t end = 0;

  /// Where a token's channels start in a tensor [B, T, D].
  [[nodiscard]] constexpr std::int64_t offset(const TensorView& tensor, std::int64_t token) const {
    return row * tensor.strides[0] + (token - row * tensor.shape[1]) * tensor.strides[1];
  }
  [[nodiscard]] constexpr float& in_state(const TensorView& state, std::int64_t channel, std::int64_t column) const {
    return static_cast<float*>(
        state.data)[index * state.strides[0] + channel * state.strides[1] + column * state.strides[2]];
  }
};

constexpr std::int64_t boundary(const ConvolutionProblem& problem, std::int64_t index) {
  return given(problem.cu_seqlens) ? integers_of(problem.cu_seqlens).boundary(index, problem.tokens)
                                   : index * problem.tokens;
}

constexpr Document document_at(const ConvolutionProblem& problem, std::int64_t index) {
  const std::int64_t begin = boundary(problem, index);
  const std::int64_t end = boundary(problem, index + 1);
  return {index, given(problem.cu_seqlens) ? 0 : index, begin, end < begin ? begin : end};
}

/// The tokens of one document from `begin` up to `end`, or tokens of none.
struct Segment {
  Document document;
  std::int64_t begin = 0;
  std::int64_t end = 0;
  bool padding = false;
};

/// Cuts a range of tokens at the document boundaries.
class Segments {
 public:
  constexpr Segments(const ConvolutionProblem& problem, std::int64_t begin, std::int64_t end)
      : problem_(problem), token_(begin), end_(end) {
    for (std::int64_t last = problem.documents; next_ < last;) {
      const std::int64_t middle = (next_ + last) / 2;
      if (boundary(problem, middle + 1) <= begin) {
        next_ = middle + 1;
      } else {
        last = middle;
      }
    }
  }

  [[nodiscard]] constexpr bool done() const { return token_ >= end_; }

  constexpr Segment next() {
    Segment segment{.begin = token_, .end = end_, .padding = true};
    for (; next_ < problem_.documents; ++next_) {
      const Document document = document_at(problem_, next_);
      if (document.end <= token_) continue;
      segment.padding = document.begin > token_;
      segment.end = smaller(end_, segment.padding ? document.begin : document.end);
      segment.document = document;
      break;
    }
    token_ = segment.end;
    return segment;
  }

 private:
  const ConvolutionProblem& problem_;
  std::int64_t token_;
  std::int64_t end_;
  std::int64_t next_ = 0;
};

/// The work is cut into tiles of tokens and strips of channels. Each tile leaves its share of the gradients of the
/// weight and the bias as float32 [tiles, W + 1, D], and the shares are summed in order.
struct Tiling {
  std::int64_t tile_tokens = 0;
  std::int64_t tiles = 0;
  std::int64_t strips = 0;

  static constexpr Tiling of(const ConvolutionProblem& problem, std::int64_t strip_channels, std::int64_t most_tasks,
                             std::int64_t fewest_tokens) {
    const std::int64_t tokens = problem.batch * problem.tokens;
    const std::int64_t strips = (problem.channels + strip_channels - 1) / strip_channels;
    const std::int64_t most_tiles = most_tasks > strips ? most_tasks / strips : 1;
    const std::int64_t even = (tokens + most_tiles - 1) / most_tiles;
    const std::int64_t tile_tokens = even > fewest_tokens ? even : fewest_tokens;
    return {tile_tokens, (tokens + tile_tokens - 1) / tile_tokens, strips};
  }

  [[nodiscard]] constexpr std::int64_t tasks() const { return tiles * strips; }
  [[nodiscard]] constexpr Segments segments(const ConvolutionProblem& problem, std::int64_t tile) const {
    return {problem, tile * tile_tokens, smaller((tile + 1) * tile_tokens, problem.batch * problem.tokens)};
  }
  [[nodiscard]] constexpr std::size_t share_bytes(const ConvolutionProblem& problem) const {
    return tiles * (problem.width + 1) * problem.channels * sizeof(float);
  }
};

}  // namespace deltarelay::convolution
