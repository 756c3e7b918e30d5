// The indexer's loss: its scores I and attention's weights p go to two planes, from which a block finishes each query.
#include <limits>

#include "cuda/device/group_reduce.cuh"
#include "cuda/sparse/walk.cuh"

namespace deltarelay::cuda::sparse {
namespace {

constexpr int kLossThreads = 256;

/// It keeps a NaN.
DELTARELAY_DEVICE float relu(float x) { return x < 0 ? 0 : x; }

/// Adds the step's blocks to the plane, summed over each query's heads and each group's `keys`.
template <class E>
DELTARELAY_DEVICE void add_step(const WalkArguments& arguments, const Walk<E, false>& walk, const Item& item, int first,
                                int keys) {
  const int members = arguments.own_members;
  const int first_query = walk.first_row() / members;
  const int queries = (walk.first_row() + kOwnRows - 1) / members - first_query + 1;
  const int columns = min(item.count - first, kTile);
  const int groups = (first % keys + columns - 1) / keys + 1;
  for (int index = thread_index(); index < queries * groups; index += kWalkThreads) {
    const int query = first_query + index / groups;
    const int start = index % groups * keys - first % keys;
    const Row& key = walk.streamed(max(start, 0));
    if ((key.mask >> query & 1) == 0) continue;
    const int top = query * members - walk.first_row();
    float sum = 0;
    for (int row = max(top, 0); row < min(top + members, kOwnRows); ++row) {
      for (int column = max(start, 0); column < min(start + keys, columns); ++column) sum += walk.shared(row, column);
    }
    // Only this block adds here, with barriers in between, so the order is fixed.
    atomicAdd(arguments.plane.row(item.token + query) + (key.token - item.key_begin) / arguments.group_size, sum);
  }
}

template <class E>
__global__ void __launch_bounds__(kWalkThreads, 3) head_sum_kernel(const __grid_constant__ WalkArguments arguments) {
  const bool of_attention = arguments.row_max.data != nullptr;
  const int keys = of_attention ? arguments.group_size : 1;
  for_each_task<E>(arguments.lists, arguments.chunks, [&](Item item, int chunk) {
    const auto cut = [&](int64_t index) {
      return static_cast<int>(item.count / keys * index / arguments.chunks) * keys;
    };
    item.begin += cut(chunk);
    item.count = cut(chunk + 1) - cut(chunk);
    for (int index = 0; item.count > 0 && index < arguments.key_heads.size() * arguments.parts; ++index) {
      Walk<E, false> walk(arguments, item, index);
      RowValues maxima = {};
      RowValues factors = {};
      for_each_block<2>([&](int half) {
        const Row& row = walk.own(half);
        if (row.mask == 0) return;
        if (of_attention) maxima[half] = read(arguments.row_max, row.token, row.head);
        factors[half] = of_attention ? inverse_or_zero(read(arguments.row_sum, row.token, row.head))
                                     : weight_of(arguments.weights, row.token, row.head);
      });
      walk.run(
          0, false,
          [&](float product, int half, const Row&, const RowConstants&) {
            const float score = product * arguments.scale;
            if (!of_attention) return relu(score) * factors[half];
            return factors[half] == 0 ? 0 : exp_approx(score - maxima[half]) * factors[half];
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
template <class E>
__global__ void __launch_bounds__(kWalkThreads, 2) indexer_kernel(const __grid_constant__ WalkArguments arguments) {
  const bool of_keys = arguments.sums[0].data != nullptr;
  for_each_task<E>(arguments.lists, arguments.parts, [&](const Item& item, int index) {
    Walk<E, false> walk(arguments, item, index);
    Strip result = {};
    RowValues grad_weights = {};
    walk.run(
        0, false,
        [&](float product, int half, const Row& streamed, const RowConstants&) {
          const Row query = of_keys ? Row{streamed} : Row{walk.own(half)};
          const int key = of_keys ? int{walk.own(half).token} : int{streamed.token};
          const float gradient = arguments.plane.row(query.token)[(key - item.key_begin) / arguments.group_size];
          grad_weights[half] += gradient * relu(product);
          return product <= 0 ? 0 : gradient * weight_of(arguments.weights, query.token, query.head);
        },
        [&](int) {
          DELTARELAY_NO_UNROLL
          for (int b = 0; b < kWalkWarps; ++b) walk.add_to(result, walk.shared(b), 0, b);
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
  launch_walk([]<class E>(E) { return head_sum_kernel<E>; }, arguments, multiprocessors, stream);
}

void compute_loss(const LossArguments& arguments, void* stream) {
  launch(loss_kernel, {arguments.choices.slice.size(), kLossThreads, sizeof(WarpResults)}, arguments, stream);
}

void indexer_gradients(const WalkArguments& arguments, int multiprocessors, void* stream) {
  launch_walk([]<class E>(E) { return indexer_kernel<E>; }, arguments, multiprocessors, stream);
}

}  // namespace deltarelay::cuda::sparse
