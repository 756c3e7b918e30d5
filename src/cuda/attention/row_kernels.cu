// The kernels that treat each row alone: the backward's constants and last step, and the merge of two results.
#include "cuda/attention/fragments.cuh"
#include "cuda/attention/results.cuh"
#include "cuda/attention/score_gradients.cuh"
#include "cuda/attention/shares.cuh"
#include "cuda/device/dispatch.cuh"

namespace deltarelay::cuda::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kRowLanes = kThreads / kConstantRows;

DELTARELAY_DEVICE Block load_eight(const Rows& rows, int64_t token, int head, int column) {
  if (rows.dtype == DType::float32)
    return widen(*reinterpret_cast<const Operand<float>*>(row_of<float>(rows, token, head) + column));
  const uint4 bits = *reinterpret_cast<const uint4*>(row_of<uint16_t>(rows, token, head) + column);
  return rows.dtype == DType::bfloat16 ? widen(Operand<Bfloat16>{bits.x, bits.y, bits.z, bits.w})
                                       : widen(Operand<Float16>{bits.x, bits.y, bits.z, bits.w});
}

/// The squared length of a row that `kRowLanes` lanes share, or 0 if that is not finite.
DELTARELAY_DEVICE float squared_length(const Rows& rows, bool present, int64_t token, int head) {
  RowValues sums = {};
  for (int column = thread_index() % kRowLanes * 8; present && column < rows.width; column += 8 * kRowLanes) {
    const Block x = load_eight(rows, token, head, column);
    add_row_products(sums, x, x);
  }
  const float sum = lane_sum<1, kRowLanes>(sums[0] + sums[1]);
  return sum < kInfinity ? sum : 0;
}

/// A block for each tile of queries and head. Those of a band and key head share out its rows of V.
__global__ void __launch_bounds__(kThreads) peaks_kernel(const __grid_constant__ ConstantArguments arguments) {
  const int heads = arguments.output.heads;
  const int group = heads / arguments.values.heads;
  const int head = block_index() % heads;
  const auto [band, first_row, query_slot] = arguments.tiles[block_index() / heads];
  if (band.rows == 0 || band.columns == 0) return;
  const int own = thread_index() / kRowLanes;
  const int token = band.row_begin + first_row + own;
  Peaks& peaks = arguments.peaks[static_cast<int64_t>(query_slot) * heads + head / group];
  raise_peak(peaks.gradients, squared_length(arguments.grad_output, first_row + own >= 0, token, head));
  float peak = squared_length(arguments.output, first_row + own >= 0, token, head);
  const int64_t shift = missing(band.rows, kConstantRows);
  for (int64_t first = (first_row + shift) * group + head % group * kConstantRows; first < band.columns;
       first += (band.rows + shift) * group) {
    const int64_t key = first + own;
    peak = fmaxf(peak, squared_length(arguments.values, key < band.columns, band.column_begin + key, head / group));
  }
  raise_peak(peaks.values, peak);
}

/// A block for each tile and head.
template <bool kWithGains>
__global__ void __launch_bounds__(kThreads) constants_kernel(const __grid_constant__ ConstantArguments arguments) {
  const int head = block_index() % arguments.output.heads;
  const WorkTile tile = arguments.tiles[block_index() / arguments.output.heads];
  if (tile.band.rows == 0 || tile.band.columns == 0) return;
  const int row = thread_index() / kRowLanes;
  const int token = tile.band.row_begin + tile.first_row + row;
  const float sum = tile.first_row + row < 0 ? 0 : arguments.row_sum.at(token, head);
  float dot = 0;
  for (int column = thread_index() % kRowLanes * 8; sum != 0 && column < arguments.output.width;
       column += 8 * kRowLanes) {
    const Block terms =
        load_eight(arguments.output, token, head, column) * load_eight(arguments.grad_output, token, head, column);
    dot += ((terms[0] + terms[1]) + (terms[2] + terms[3])) + ((terms[4] + terms[5]) + (terms[6] + terms[7]));
  }
  dot = lane_sum<1, kRowLanes>(dot);
  if (thread_index() % kRowLanes != 0) return;
  RowConstants& constants = arguments.constants[block_index()];
  constants.log2_sum[row] = sum == 0 ? kInfinity : fmaf(arguments.row_max.at(token, head), kLog2E, log2f(sum));
  constants.dot[row] = dot;
  if constexpr (kWithGains) {
    const int heads = arguments.output.heads;
    constants.log2_sum[row] -= kLog2WeightGain;
    constants.dot[row] *=
        Gains::of<Float16>(arguments.peaks, heads, tile, head, heads / arguments.values.heads).differences;
  }
}

struct SumArguments {
  PassArguments pass;
  Side side;
  int which;
  Sums sums;
};

/// A block for each share.
template <class E>
__global__ void __launch_bounds__(kWarpgroup) sums_kernel(const __grid_constant__ SumArguments arguments) {
  const auto& [pass, side, which, sums] = arguments;
  const int strip = block_index() % sums.strips;
  const int half = block_index() / sums.strips % sums.halves;
  const int head = block_index() / (sums.strips * sums.halves) % sums.heads;
  const WorkTile tile = pass.schedule.tiles[block_index() / (sums.strips * sums.halves * sums.heads)];
  if (tile.band.rows == 0) return;
  Strip values = {};
  if (!tile.blocks(sums.halves * kTile, kTile).empty()) read_share(values, sums.shares[block_index()]);
  float factor = which == 0 ? pass.scale : 1;
  if (!kIsBfloat16<E> && pass.peaks != nullptr) {
    factor *=
        Gains::of<Float16>(pass.peaks, pass.heads, tile, head, side == Side::queries ? pass.group : 1).undo(which);
  }
  store_result<E>(pass, which, tile.band, tile.first_row + half * kTile + warp_index() * kBlock, head, strip * kTile,
                  values, {factor, factor});
}

/// A warp for each token and head.
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ AttentionMerge arguments) {
  const auto& [first, second, merged] = arguments;
  const int64_t index = int64_t{block_index()} * (kThreads / kWarp) + thread_index() / kWarp;
  const int64_t token = index / first.output.shape[1];
  const int64_t head = index % first.output.shape[1];
  if (token >= first.output.shape[0]) return;
  const auto offset = [&](const TensorView& view) { return token * view.strides[0] + head * view.strides[1]; };
  const auto statistic = [&](const TensorView& view) -> float& { return static_cast<float*>(view.data)[offset(view)]; };

  const float maximum = fmaxf(statistic(first.row_max), statistic(second.row_max));
  const auto weight = [&](const AttentionResult& part) {
    return maximum == -kInfinity ? 0 : statistic(part.row_sum) * expf(statistic(part.row_max) - maximum);
  };
  const float weights[2] = {weight(first), weight(second)};
  const float sum = weights[0] + weights[1];
  const float shares[2] = {sum == 0 ? 0 : weights[0] / sum, sum == 0 ? 0 : weights[1] / sum};
  __syncwarp();  // The merge may be in place.
  if (lane_index() == 0) {
    statistic(merged.row_max) = maximum;
    statistic(merged.row_sum) = sum;
  }

  // All loads come before the first store, so that they are in flight together.
  constexpr int kPerLane = kMaxAttentionDim / kWarp;
  const auto element = [&](const TensorView& view, int column) {
    return load_float(view.data, view.dtype, offset(view) + column * view.strides[2]);
  };
  float values[kPerLane] = {};
  DELTARELAY_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    const int column = i * kWarp + lane_index();
    if (column >= first.output.shape[2]) break;
    values[i] = shares[0] * element(first.output, column) + shares[1] * element(second.output, column);
  }
  DELTARELAY_UNROLL
  for (int i = 0; i < kPerLane; ++i) {
    const int column = i * kWarp + lane_index();
    if (column >= first.output.shape[2]) break;
    store_float(merged.output.data, merged.output.dtype, offset(merged.output) + column * merged.output.strides[2],
                values[i]);
  }
}

}  // namespace

void compute_constants(const ConstantArguments& arguments, void* stream) {
  const Grid grid{int64_t{arguments.slots} * arguments.output.heads, kThreads, 0};
  if (arguments.peaks == nullptr) return launch(constants_kernel<false>, grid, arguments, stream);
  fill_zero(arguments.peaks, grid.blocks * sizeof(Peaks), stream);
  launch(peaks_kernel, grid, arguments, stream);
  launch(constants_kernel<true>, grid, arguments, stream);
}

void store_sums(const PassArguments& pass, Side side, int which, const Sums& sums, void* stream) {
  with_element_type(pass.results[which].dtype, [&]<class E>(E) {
    launch(sums_kernel<E>, {sums.index(pass.schedule.slots, 0, 0, 0), kWarpgroup, 0},
           SumArguments{pass, side, which, sums}, stream);
  });
}

void merge(const AttentionMerge& arguments, void* stream) {
  constexpr int kRows = kThreads / kWarp;
  launch(merge_kernel, {(arguments.first.row_max.elements() + kRows - 1) / kRows, kThreads, 0}, arguments, stream);
}

}  // namespace deltarelay::cuda::attention
