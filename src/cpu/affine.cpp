// Compiled once for each instruction set, which DELTARELAY_TARGET and DELTARELAY_LANES name.
#include "cpu/affine.h"

#include "cpu/simd/product.h"
#include "cpu/simd/window.h"

namespace deltarelay::cpu::tensor::DELTARELAY_TARGET {
namespace {

using namespace cpu::DELTARELAY_TARGET;

/// In pieces small enough for the stack.
void affine(const AffineParams& params, std::int64_t row, std::int64_t head) {
  constexpr int kStrips = 4;
  Tile left_tiles[kMaxTiles];
  Tile operand_tiles[kMaxTiles * kStrips];
  Tile sum_tiles[kStrips];

  const auto window = [=](const TensorView& view) {
    return view.present() ? Window::of_matrix(view, row, head) : Window{};
  };
  const Window result = window(params.result);
  const int depth = tiles_for(result.rows);
  const bool multiplies = params.matrix.present() && params.operand.present();
  for (int first = 0; first < tiles_for(result.columns); first += kStrips) {
    const int strips = clamp_to(tiles_for(result.columns) - first, kStrips);
    const Window operand_strips = window(params.operand).strips(first, strips);
    const Matrix operand{operand_tiles, multiplies ? depth : 1, strips};
    const Matrix left{left_tiles, 1, depth};
    const Matrix sum{sum_tiles, 1, strips};
    if (multiplies) load_matrix(operand, operand_strips);
    for (int tile_row = 0; tile_row < depth; ++tile_row) {
      load_matrix(sum, window(params.offset).strips(first, strips).tile_rows(tile_row, 1));
      if (multiplies) {
        load_matrix(left, window(params.matrix).tile_rows(tile_row, 1));
        assign(sum, sum, left * operand);
      } else {
        load_matrix(operand, operand_strips.tile_rows(tile_row, 1));
        add(sum, operand);
      }
      store_matrix(result.strips(first, strips).tile_rows(tile_row, 1), sum);
    }
  }
}

}  // namespace

extern constinit const AffineKernels kKernels = {.affine = affine};

}  // namespace deltarelay::cpu::tensor::DELTARELAY_TARGET
