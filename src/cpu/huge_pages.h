#pragma once

#include "deltarelay/tensor.h"

namespace deltarelay::cpu {

/// Tells Linux that large memory, about to be written in full, may take huge pages. Results usually lie in freshly
/// mapped memory, and faulting that in 4 KiB at a time can cost a third as much as the forward itself.
/// Only a hint: it changes no contents and no pages outside the range, and does nothing on other systems.
void prefer_huge_pages(Buffer buffer);

/// Does nothing if the view has gaps, or fewer than two dimensions.
void prefer_huge_pages(const TensorView& view);

}  // namespace deltarelay::cpu
