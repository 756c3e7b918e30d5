#include "cpu/huge_pages.h"

#include <cstddef>
#include <memory>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace deltarelay::cpu {

void prefer_huge_pages([[maybe_unused]] Buffer buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  if (std::align(kHugePage, kHugePage, buffer.data, buffer.bytes) == nullptr) return;
  madvise(buffer.data, buffer.bytes / kHugePage * kHugePage, MADV_HUGEPAGE);  // A refusal only costs time.
#endif
}

void prefer_huge_pages(const TensorView& view) {
  if (view.dims < 2 || !(view.is_contiguous() || view.transpose(view.dims - 2, view.dims - 1).is_contiguous())) return;
  prefer_huge_pages(Buffer{view.data, static_cast<std::size_t>(view.elements()) * element_bytes(view.dtype)});
}

}  // namespace deltarelay::cpu
