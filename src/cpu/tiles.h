// The tiles that the CPU kernels hold their matrices in.
#pragma once

#include "deltarelay/limits.h"

namespace deltarelay::cpu {

/// The side of a tile, and the tokens of a delta rule's chunk.
inline constexpr int kTile = 16;

constexpr int tiles_for(int size) { return (size + kTile - 1) / kTile; }

/// Along one head.
inline constexpr int kMaxTiles = tiles_for(limits::kHeadSize);

}  // namespace deltarelay::cpu
