// Attention over the chosen keys. Its backward walks the lists of each side, so every sum has a fixed order.
#include "cuda/sparse/walk.cuh"

namespace deltarelay::cuda::sparse {
namespace {

constexpr int kRowThreads = 256;
constexpr int kRowWarps = kRowThreads / kWarp;

/// A running softmax over a thread's two rows. Every warp keeps the same one.
struct RunningSoftmax {
  RowValues maximum{kNoScore, kNoScore};
  RowValues sum{0, 0};  ///< This thread's share.

  /// Turns scores into weights. Returns the factors that restate earlier results.
  DELTARELAY_DEVICE RowValues weigh(Block (&scores)[2]) {
    RowValues shrink;
    for_each_block<2>([&](int half) {
      const auto score = [&](int i) -> float& { return scores[i / 4][2 * half + i % 2 + i / 2 % 2 * 4]; };
      float top = maximum[half];
      for_each_block<8>([&](int i) { top = fmaxf(top, score(i)); });
      top = fmaxf(top, shuffle_xor(top, 1));
      top = fmaxf(top, shuffle_xor(top, 2));
      const float reference = top == kNoScore ? 0 : top;
      shrink[half] = exp_approx(maximum[half] - reference);
      maximum[half] = top;
      sum[half] *= shrink[half];
      for_each_block<8>([&](int i) { sum[half] += score(i) = exp_approx(score(i) - reference); });
    });
    return shrink;
  }
};

template <class E, bool kFull>
__global__ void __launch_bounds__(kWalkThreads, 3) forward_kernel(const __grid_constant__ WalkArguments arguments) {
  for_each_task<E>(arguments.lists, arguments.key_heads.size() * arguments.parts, [&](const Item& item, int index) {
    Walk<E, kFull, true> walk(arguments, item, index);
    RunningSoftmax softmax;
    Strip output = {};
    walk.run(
        kNoScore, false, [&](const Block& products) { return products * arguments.scale; },
        [&](int) {
          Block weights[2] = {walk.shared(0), walk.shared(1)};
          const RowValues shrink = softmax.weigh(weights);
          for_each_block([&](int b) { output[b] = output[b] * shrink; });
          for_each_block<2>([&](int b) { walk.add_to(output, weights[b], 1, b, true); });
        });
    const RowValues sum = quad_sum(softmax.sum);
    walk.store(output, {inverse_or_zero(sum[0]), inverse_or_zero(sum[1])});
    for_each_block<2>([&](int half) {
      const Row& row = walk.own(half);
      if (row.mask == 0 || thread_index() >= kWarp || lane_index() % 4 != 0) return;
      write(softmax.maximum[half], arguments.row_max, row.token, row.head);
      write(sum[half], arguments.row_sum, row.token, row.head);
    });
  });
}

/// dS = P * (dP - rowsum(dO * O)). Then dQ = scale dS K; or, with everything transposed, dK = scale dS^T Q and
/// dV = P^T dO.
template <class E, bool kFull, Side kSide>
__global__ void __launch_bounds__(kWalkThreads, kSide == Side::keys ? 2 : 3)
    gradient_kernel(const __grid_constant__ WalkArguments arguments) {
  constexpr bool kOfKeys = kSide == Side::keys;
  for_each_task<E>(arguments.lists, arguments.key_heads.size() * arguments.parts, [&](const Item& item, int index) {
    Walk<E, kFull, true> walk(arguments, item, index);
    RowConstants own[2] = {};
    for_each_block<2>([&](int half) {
      const Row& row = walk.own(half);
      if (!kOfKeys && row.mask != 0)
        own[half] = arguments.constants[int64_t{row.token} * arguments.own[0].heads + row.head];
    });
    Strip first = {};
    Strip second = {};
    walk.run(
        0, kOfKeys,
        [&](const Block& products) {
          const auto query = [&](int e) { return kOfKeys ? walk.constants(e) : own[row_half(e)]; };
          if (walk.tensor() == 1) return make_block([&](int e) { return products[e] - query(e).dot; });
          return make_block([&](int e) {
            return exp_approx(products[e] * arguments.scale - query(e).row_max) * query(e).inverse_sum;
          });
        },
        [&](int) {
          for_each_block<2>([&](int b) {
            const Block weights = walk.shared(b);
            walk.add_to(first, weights * walk.shared(2 + b), 0, b);
            if constexpr (kOfKeys) walk.add_to(second, weights, 1, b);
          });
        });
    if constexpr (kOfKeys) {
      walk.add_to_sums(first, 0, arguments.scale);
      walk.add_to_sums(second, 1, 1);
    } else {
      walk.store(first, {arguments.scale, arguments.scale});
    }
  });
}

/// A warp for each query and head.
__global__ void __launch_bounds__(kRowThreads) constants_kernel(const __grid_constant__ ConstantArguments arguments) {
  const int query = block_index();
  for (int head = warp_index(); head < arguments.heads; head += kRowWarps) {
    float dot = 0;
    for (int column = lane_index(); column < arguments.output.width; column += kWarp)
      dot += read(arguments.output, query, head, column) * read(arguments.grad_output, query, head, column);
    dot = lane_sum(dot);
    if (lane_index() != 0) continue;
    arguments.constants[int64_t{query} * arguments.heads + head] = {
        read(arguments.row_max, query, head), inverse_or_zero(read(arguments.row_sum, query, head)), dot};
  }
}

/// A warp for each key.
__global__ void __launch_bounds__(kRowThreads) sums_kernel(const __grid_constant__ SumArguments arguments) {
  const Rows& sums = arguments.sums;
  const int key = block_index() * kRowWarps + warp_index();
  for (int head = 0; key < sums.tokens && head < sums.heads; ++head) {
    const float* const row = static_cast<const float*>(sums.data) + key * sums.token_stride + head * sums.head_stride;
    for (int column = lane_index(); column < arguments.result.width; column += kWarp)
      write(row[column], arguments.result, key, arguments.first_head + head, column);
  }
}

}  // namespace

void attend(const WalkArguments& arguments, int multiprocessors, void* stream) {
  launch_walk([]<class E, class Full>(E, Full) { return forward_kernel<E, Full::value>; }, arguments, multiprocessors,
              stream);
}

void attention_gradients(const WalkArguments& arguments, Side side, int multiprocessors, void* stream) {
  launch_walk(
      [&]<class E, class Full>(E, Full) {
        return side == Side::keys ? gradient_kernel<E, Full::value, Side::keys>
                                  : gradient_kernel<E, Full::value, Side::queries>;
      },
      arguments, multiprocessors, stream);
}

void compute_constants(const ConstantArguments& arguments, void* stream) {
  launch(constants_kernel, {arguments.queries, kRowThreads, 0}, arguments, stream);
}

void store_sums(const SumArguments& arguments, void* stream) {
  launch(sums_kernel, {(int64_t{arguments.sums.tokens} + kRowWarps - 1) / kRowWarps, kRowThreads, 0}, arguments,
         stream);
}

}  // namespace deltarelay::cuda::sparse
