// The kernels for sm_90a, K = V = 128 and 16-bit types. docs/cuda-kernels.md describes them.
#pragma once

#include "cuda/delta_rule/arguments.h"
#include "cuda/runtime.h"

namespace deltarelay::cuda::hopper {

inline constexpr int kHeadDim = 128;
/// Each value head adds its dq and dk to those before it in 16 bits. More would round too often.
inline constexpr int kMaxGroup = 8;

/// A tensor as the copy engine sees it, and as threads do for a chunk that is not whole.
struct MappedTensor {
  TensorMap map;
  TokenTensor tensor;
};

struct alignas(16) SavedToken {
  float beta;
  float query_norm;
  float key_norm;
  float log2_decay;  ///< GDN's G.
};

/// What the forward keeps. Matrices are images of swizzled tiles. All are null where there is no backward.
struct Saved {
  std::uint16_t* states = nullptr;     ///< [tokens / 64, HV, value half, key half, 64, 64]: transposed entry states.
  std::uint16_t* triangles = nullptr;  ///< [HV, 2, tokens, 64]: the rows of N, and of P.
  SavedToken* tokens = nullptr;        ///< [HV, tokens]
};

enum class ScanKind : std::uint8_t {
  outputs,
  state_summary,
  gradient_summary,
  saved_gradient_summary,  ///< With N, P and the tokens' scalars as the forward saved them.
};

struct ScanArguments {
  TensorMap q;
  TensorMap k;
  TensorMap g;       ///< KDA's.
  TensorMap values;  ///< V, or dO in a gradient summary.
  MappedTensor output;
  Problem problem;
  Boundaries boundaries;
  Summaries summaries;
  Saved saved;
  const Peaks* peaks = nullptr;
};

struct BackwardArguments {
  TensorMap q;
  TensorMap k;
  TensorMap g;  ///< KDA's.
  TensorMap v;
  TensorMap grad_output;
  TensorMap grad_q;
  TensorMap grad_k;
  TensorMap grad_v;
  Problem problem;
  Boundaries boundaries;
  StateTensor initial_state;
  Saved saved;
  Gradients gradients;
  int* progress = nullptr;  ///< [ranges, HV], zero at launch: the chunks whose dq and dk each block has added.
  const Peaks* peaks = nullptr;
};

void scan_outputs(const ScanArguments& arguments, void* stream);
void summarize_states(const ScanArguments& arguments, void* stream);
void summarize_gradients(const ScanArguments& arguments, void* stream);
void backward_gdn(const BackwardArguments& arguments, void* stream);
void backward_kda(const BackwardArguments& arguments, void* stream);

}  // namespace deltarelay::cuda::hopper
