// The indexer's loss: its scores I and attention's weights p go to two planes, from which a block finishes each query.
#include <limits>

#include "cuda/device/group_reduce.cuh"
#include "cuda/sparse/walk.cuh"

namespace deltarelay::cuda::sparse {
namespace {

constexpr int kLossThreads = 256;

/// It keeps a NaN.
DELTARELAY_DEVICE float relu(float x) { return x < 0 ? 0 : x; }

/// Adds the step's blocks to the plane, summed over each query's heads and each group's `keys`. Four lanes share a sum.
template <class Walk>
DELTARELAY_DEVICE void add_step(const WalkArguments& arguments, const Walk& walk, const Item& item, int first,
                                Divisor keys) {
  const int members = arguments.own_members.value();
  const int first_query = arguments.own_members.quotient(walk.first_row());
  const int queries = arguments.own_members.quotient(walk.first_row() + kOwnRows - 1) - first_query + 1;
  const int columns = min(item.count - first, kTile);
  const int groups = keys.quotient(keys.remainder(first) + columns - 1) + 1;
  const int row_step = members >= 4 ? 4 : 1;
  const int column_step = 4 / row_step;
  const int lane = lane_index() % 4;
  for (int round = 0; round < queries * groups; round += kWalkThreads / 4) {
    const int index = round + thread_index() / 4;
    const int query = first_query + index / groups;
    const int start = index % groups * keys.value() - keys.remainder(first);
    const Row& key = walk.streamed(max(start, 0));
    const bool meets = index < queries * groups && (key.mask >> query & 1) != 0;
    const int top = query * members - walk.first_row();
    float sum = 0;
    DELTARELAY_NO_UNROLL
    for (int row = max(top, 0) + (row_step == 1 ? 0 : lane); meets && row < min(top + members, kOwnRows);
         row += row_step) {
      DELTARELAY_NO_UNROLL
      for (int column = max(start, 0) + (row_step == 1 ? lane : 0); column < min(start + keys.value(), columns);
           column += column_step)
        sum += walk.shared(row, column);
    }
    sum = quad_sum(sum);
    // Only this block adds here, with barriers in between, so the order is fixed.
    if (meets && lane == 0)
      atomicAdd(arguments.plane.row(item.token + query) + arguments.group_size.quotient(key.token - item.key_begin),
                sum);
  }
}

template <class E, bool kFull>
__global__ void __launch_bounds__(kWalkThreads, 3) head_sum_kernel(const __grid_constant__ WalkArguments arguments) {
  const bool of_attention = arguments.row_max.data != nullptr;
  const Divisor keys = of_attention ? arguments.group_size : Divisor();
  for_each_task<E>(arguments.lists, arguments.chunks, [&](Item item, int chunk) {
    const auto cut = [&](int64_t index) {
      return static_cast<int>(keys.quotient(item.count) * index / arguments.chunks) * keys.value();
    };
    item.begin += cut(chunk);
    item.count = cut(chunk + 1) - cut(chunk);
    for (int index = 0; item.count > 0 && index < arguments.key_heads.size() * arguments.parts; ++index) {
      Walk<E, kFull, false> walk(arguments, item, index);
      RowValues maxima = {};
      RowValues factors = {};
      for_each_block<2>([&](int half) {
        const Row& row = walk.own(half);
        if (row.mask == 0) return;

        factors[half] = of_attention ? inverse_or_zero(read(arguments.row_sum, row.token, row.head))
                                     : weight_of(arguments.weights, row.token, row.head);
        // A head without a sum has no weights.
        if (of_attention) maxima[half] = factors[half] == 0 ? -kNoScore : read(arguments.row_max, row.token, row.head);
      });
      walk.run(
          0, false,
          [&](const Block& products) {
            const Block scores = products * arguments.scale;
            if (!of_attention) return make_block([&](int e) { return relu(scores[e]); }) * factors;
            return make_block([&](int e) { return exp_approx(scores[e] - maxima[row_half(e)]); }) * factors;
          },
          [&](int first) { add_step(arguments, walk, item, first, keys); });
    }
  });
}

/// A block for each query.
__global__ void __launch_bounds__(kLossThreads) loss_kernel(const __grid_constant__ LossArguments arguments) {
  const Choices& choices = arguments.choices;
  const int query = choices.slice.begin + block_index();
  const Place place = choices.places[query];
  const auto for_each_group = [&](auto visit) {
    for (int slot = thread_index(); slot < choices.slots(place); slot += kLossThreads) {
      const int group = choices.group(query, place, slot);
      if (group != kNoGroup) visit(arguments.scores.row(query)[group], arguments.masses.row(query)[group]);
    }
  };

  if (arguments.grad_loss.data != nullptr) {
    const float top = read(arguments.statistics, query, 0);
    const float sum = read(arguments.statistics, query, 1);
    const float total = read(arguments.statistics, query, 2);
    const float factor = read(arguments.grad_loss, query);
    return for_each_group([&](float& score, float mass) {
      score = total == 0 ? 0 : factor * (exp_approx(score - top) / sum - mass / total);
    });
  }

  float top = kNoScore;
  float total = 0;
  for_each_group([&](float score, float mass) {
    top = fmaxf(top, score);
    total += mass;
  });
  top = group_reduce(top, kLossThreads, [](float a, float b) { return fmaxf(a, b); });
  total = group_sum(total, kLossThreads);
  float sum = 0;
  float loss = 0;
  for_each_group([&](float score, float mass) {
    sum += exp_approx(score - top);
    const float target = mass / total;
    loss += target < std::numeric_limits<float>::min() ? 0 : target * (logf(target) - (score - top));
  });
  sum = group_sum(sum, kLossThreads);
  loss = group_sum(loss, kLossThreads);
  if (thread_index() != 0) return;
  write(total == 0 ? 0 : loss + logf(sum), arguments.loss, query);
  write(top, arguments.statistics, query, 0);
  write(sum, arguments.statistics, query, 1);
  write(total, arguments.statistics, query, 2);
}

/// With D = dI * weights where q.k > 0: dq = scale D k; or, with everything transposed, dk = scale D^T q.
template <class E, bool kFull>
__global__ void __launch_bounds__(kWalkThreads, 2) indexer_kernel(const __grid_constant__ WalkArguments arguments) {
  const bool of_keys = arguments.sums[0].data != nullptr;
  for_each_task<E>(arguments.lists, arguments.parts, [&](const Item& item, int index) {
    Walk<E, kFull, false> walk(arguments, item, index);
    Strip result = {};
    RowValues grad_weights = {};
    walk.run(
        0, false,
        [&](const Block& products) {
          // Where two rows do not meet, this stands for both.
          const Row first{arguments.plane.first_query, 0, 0};
          const auto query = [&](int e) {
            const Row row = of_keys ? Row{walk.streamed(walk.column_of(e))} : Row{walk.own(row_half(e))};
            return walk.meets(e) ? Row{row} : Row{first};
          };
          Block gradients = make_block([&](int e) {
            const int key = of_keys ? int{walk.own(row_half(e)).token} : int{walk.streamed(walk.column_of(e)).token};
            const int group = arguments.group_size.quotient(walk.meets(e) ? key - item.key_begin : 0);
            return arguments.plane.row(query(e).token)[group];
          });
          for_each_block<8>(
              [&](int e) { grad_weights[row_half(e)] += walk.meets(e) ? gradients[e] * relu(products[e]) : 0; });
          if (arguments.weights.data != nullptr)
            gradients =
                gradients * make_block([&](int e) { return read(arguments.weights, query(e).token, query(e).head); });
          return make_block([&](int e) { return products[e] <= 0 ? 0 : gradients[e]; });
        },
        [&](int) {
          const auto add = [&](int b) { walk.add_to(result, walk.shared(b), 0, b); };
          if constexpr (kFull) {
            for_each_block<kWalkWarps>(add);
          } else {
            DELTARELAY_NO_UNROLL
            for (int b = 0; b < kWalkWarps; ++b) add(b);
          }
        });
    if (of_keys) return walk.add_to_sums(result, 0, arguments.scale);
    walk.store(result, {arguments.scale, arguments.scale});
    if (arguments.grad_weights.data == nullptr) return;
    __syncthreads();
    walk.share({grad_weights[0], grad_weights[1]});
    __syncthreads();
    const Block shares = walk.shared(0) + walk.shared(1) + walk.shared(2) + walk.shared(3);
    for_each_block<2>([&](int half) {
      const float sum = quad_sum(shares[half]) * arguments.scale;
      const Row& row = walk.own(half);
      if (row.mask != 0 && thread_index() < kWarp && lane_index() % 4 == 0)
        write(sum, arguments.grad_weights, row.token, row.head);
    });
  });
}

}  // namespace

void sum_over_heads(const WalkArguments& arguments, int multiprocessors, void* stream) {
  launch_walk([]<class E, class Full>(E, Full) { return head_sum_kernel<E, Full::value>; }, arguments, multiprocessors,
              stream);
}

void compute_loss(const LossArguments& arguments, void* stream) {
  launch(loss_kernel, {arguments.choices.slice.size(), kLossThreads, sizeof(WarpResults)}, arguments, stream);
}

void indexer_gradients(const WalkArguments& arguments, int multiprocessors, void* stream) {
  launch_walk([]<class E, class Full>(E, Full) { return indexer_kernel<E, Full::value>; }, arguments, multiprocessors,
              stream);
}

}  // namespace deltarelay::cuda::sparse
