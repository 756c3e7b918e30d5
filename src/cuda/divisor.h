#pragma once

#include <cstdint>

namespace deltarelay::cuda {

/// Divides numbers below 2^31 by one that the host knows.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::int64_t divisor) : divisor_(static_cast<std::uint32_t>(divisor)) {
    while (std::int64_t{1} << (shift_ - 31) < divisor) ++shift_;
    factor_ = static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) + divisor - 1) / divisor);
  }

  [[nodiscard]] constexpr int value() const { return static_cast<int>(divisor_); }
  [[nodiscard]] constexpr int quotient(int x) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(x)} * factor_ >> shift_);
  }
  [[nodiscard]] constexpr int remainder(int x) const { return x - quotient(x) * value(); }

 private:
  std::uint32_t divisor_ = 1;
  std::uint32_t factor_ = std::uint32_t{1} << 31;
  int shift_ = 31;
};

}  // namespace deltarelay::cuda
