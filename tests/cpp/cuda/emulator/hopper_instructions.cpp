// The sm_90a instructions, as the PTX manual defines them. Loads poison their destination when they start and land when
// someone waits; stores read their source when someone waits; a product fails if its operands in shared memory change
// before that. Operands in registers are read at the start: a variable that is assigned again may get other registers
// on a GPU.
#include "cuda/device/hopper_instructions.cuh"

#include <array>
#include <cstring>
#include <map>
#include <vector>

#include "cuda/device/numbers.cuh"
#include "cuda/device/wgmma.cuh"

namespace deltarelay::cuda {
namespace {

struct BarrierState {
  int threads = 0;
  int missing_threads = 0;
  int missing_bytes = 0;
  int phase = 0;
  std::vector<std::function<int()>> loads;

  void settle() {
    if (missing_threads != 0 || missing_bytes != 0) return;
    ++phase;
    missing_threads = threads;
  }
};

BarrierState& state_of(const PhaseBarrier* barrier) {
  static std::map<const PhaseBarrier*, BarrierState> states;
  return states[barrier];
}

uint16_t& swizzled(uint32_t address) {
  return *reinterpret_cast<uint16_t*>(emulator::shared_memory() + (address ^ ((address >> 3) & 0x70)));
}

float value_of(uint16_t bits, bool bfloat16) { return bfloat16 ? to_float(Bfloat16{bits}) : to_float(Float16{bits}); }

TiledTensor tensor_of(const TensorMap& map) {
  TiledTensor tensor;
  std::memcpy(static_cast<void*>(&tensor), map.opaque, sizeof tensor);
  return tensor;
}

/// Calls `visit(shared, global, bfloat16)` for each element of a tile. `global` is null outside the tensor.
template <class Visitor>
auto tile_walk(const TensorMap& map, TileCoordinates at, const void* tile, Visitor visit) {
  const TiledTensor tensor = tensor_of(map);
  const int elements = 64 * static_cast<int>(tensor.tile_rows);
  const uint32_t address = shared_address(tile);
  if (address % 1024 != 0) emulator::fail("a tile is misaligned");
  return [=] {
    for (int i = 0; i < elements; ++i) {
      const std::array<int64_t, 4> index = {at.column + i % 64, at.row + i / 64, at.head, at.batch};
      bool inside = true;
      int64_t offset = 2 * index[0];
      for (int dim = 0; dim < 4; ++dim) inside = inside && static_cast<uint64_t>(index[dim]) < tensor.shape[dim];
      for (int dim = 1; dim < 4; ++dim) offset += index[dim] * static_cast<int64_t>(tensor.stride_bytes[dim - 1]);
      visit(swizzled(address + 2 * i), inside ? static_cast<uint16_t*>(tensor.data) + offset / 2 : nullptr,
            tensor.dtype == DType::bfloat16);
    }
    return 2 * elements;
  };
}

/// [place of the sum][row] of the operands that a warp reads from shared memory.
struct SharedOperands {
  std::array<std::array<uint16_t, 16>, 16> a{};
  std::array<std::array<uint16_t, 64>, 16> b{};

  SharedOperands(const WarpgroupProduct& product, int warp) {
    const auto element = [](uint32_t descriptor, bool transposed, int row, int k) {
      return swizzled(16 * descriptor + (transposed ? 128 * k + 2 * row : 128 * row + 2 * k));
    };
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < product.width; ++row) b[k][row] = element(product.b, product.transpose_b, row, k);
      for (int row = 0; product.registers == nullptr && row < 16; ++row) {
        a[k][row] = element(product.a, product.transpose_a, 16 * warp + row, k);
      }
    }
  }

  bool operator==(const SharedOperands&) const = default;
};

struct ProductRecord {
  WarpgroupProduct product;
  std::array<float, 32> sums;
};

int warp_in_group() { return thread_index() / kWarp % 4; }

void multiply_all(void* const* records) {
  const auto record = [&](int lane) -> ProductRecord& { return *static_cast<ProductRecord*>(records[lane]); };
  const WarpgroupProduct& product = record(0).product;
  const SharedOperands operands(product, warp_in_group());
  float b[16][64];
  for (int i = 0; i < 16 * 64; ++i) b[i / 64][i % 64] = value_of(operands.b[i / 64][i % 64], product.bfloat16);
  for (int row = 0; row < 16; ++row) {
    float sums[64] = {};
    for (int k = 0; k < 16; ++k) {
      const uint32_t* held = record(row % 8 * 4 + k % 8 / 2).product.registers;
      const uint16_t bits = held == nullptr ? operands.a[k][row] : held[row / 8 + k / 8 * 2] >> (k % 2 * 16);
      const float a = value_of(bits, product.bfloat16);
      for (int column = 0; column < 64; ++column) sums[column] += a * b[k][column];
    }
    for (int column = 0; column < 64; ++column) {
      record(row % 8 * 4 + column % 8 / 2).sums[column / 8 * 4 + row / 8 * 2 + column % 2] = sums[column];
    }
  }
}

}  // namespace

void PhaseBarrier::initialize(int threads) { state_of(this) = {.threads = threads, .missing_threads = threads}; }

void PhaseBarrier::arrive_expecting(int bytes) {
  BarrierState& own = state_of(this);
  if (own.missing_threads == 0) emulator::fail("too many threads arrived at a barrier");
  own.missing_bytes += bytes;
  --own.missing_threads;
  own.settle();
  emulator::wait_until([] { return true; });
}

void PhaseBarrier::wait(int phase) {
  BarrierState& own = state_of(this);
  emulator::wait_until([&] {
    if (own.phase == phase && !own.loads.empty()) {
      for (const auto& load : own.loads) own.missing_bytes -= load();
      own.loads.clear();
      own.settle();
    }
    if (own.phase != phase && own.phase != phase + 1) emulator::fail("a barrier is two phases from its waiter");
    return own.phase == phase + 1;
  });
}

void load_tile_async(void* tile, const TensorMap& map, TileCoordinates at, PhaseBarrier& barrier) {
  std::memset(tile, 0xFF, std::size_t{128} * tensor_of(map).tile_rows);
  state_of(&barrier).loads.emplace_back(tile_walk(
      map, at, tile, [](uint16_t& shared, const uint16_t* global, bool) { shared = global == nullptr ? 0 : *global; }));
  emulator::wait_until([] { return true; });
}

void store_tile_async(const TensorMap& map, TileCoordinates at, const void* tile) {
  emulator::defer(emulator::Queue::stores, tile_walk(map, at, tile, [](uint16_t shared, uint16_t* global, bool) {
                    if (global != nullptr) *global = shared;
                  }));
}

void add_elements(uint16_t* destination, const uint16_t* source, int count, bool bfloat16) {
  for (int i = 0; i < count; ++i) {
    const float sum = value_of(source[i], bfloat16) + value_of(destination[i], bfloat16);
    destination[i] = bfloat16 ? from_float<Bfloat16>(sum).bits : from_float<Float16>(sum).bits;
  }
}

void add_tile_async(const TensorMap& map, TileCoordinates at, const void* tile) {
  emulator::defer(emulator::Queue::stores,
                  tile_walk(map, at, tile, [](uint16_t shared, uint16_t* global, bool bfloat16) {
                    if (global != nullptr) add_elements(global, &shared, 1, bfloat16);
                  }));
}

void check_bulk(const void* shared, const void* global, int bytes) {
  if ((reinterpret_cast<uintptr_t>(global) | shared_address(shared) | bytes) % 16 != 0 || bytes == 0) {
    emulator::fail("a bulk copy is misaligned or empty");
  }
}

void load_bytes_async(void* destination, const void* source, int bytes, PhaseBarrier& barrier) {
  check_bulk(destination, source, bytes);
  std::memset(destination, 0xFF, bytes);
  state_of(&barrier).loads.emplace_back([=] {
    std::memcpy(destination, source, bytes);
    return bytes;
  });
  emulator::wait_until([] { return true; });
}

void store_bytes_async(void* destination, const void* source, int bytes) {
  check_bulk(source, destination, bytes);
  emulator::defer(emulator::Queue::stores, [=] { std::memcpy(destination, source, bytes); });
}

void start_product(const WarpgroupProduct& product) {
  ProductRecord record{.product = product};
  emulator::meet_warp(&record, multiply_all);
  if (lane_index() == 0) {
    emulator::defer(emulator::Queue::products, [product, before = SharedOperands(product, warp_in_group())] {
      if (!(before == SharedOperands(product, warp_in_group())))
        emulator::fail("an operand changed during its product");
    });
  }
  emulator::defer(emulator::Queue::products, [record] {
    for (int i = 0; i < record.product.width / 2; ++i)
      record.product.c[i] = record.sums[i] + (record.product.add ? record.product.c[i] : 0);
  });
}

}  // namespace deltarelay::cuda
