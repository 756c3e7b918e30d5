// How a device tells the host, which does not wait for it, that ranks have made different calls.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "deltarelay/tensor.h"

namespace deltarelay {

/// The most values that describe a call.
inline constexpr int kMaxTerms = 31;

/// A term that a rank does not know. It differs from nothing.
inline constexpr std::int64_t kUnknownTerm = INT64_MIN;

constexpr bool terms_differ(std::int64_t a, std::int64_t b) { return a != b && a != kUnknownTerm && b != kUnknownTerm; }

/// Host memory that a kernel may write at any time. It holds a finding once no member is zero.
struct Finding {
  const char* volatile op;
  const char* volatile term;
  volatile std::int64_t rank;  ///< One that differs from rank 0.
};

// Kernels may call what is constexpr, and only a template may be that while it touches volatile memory.
constexpr bool is_complete(const auto& finding) {
  return finding.op != nullptr && finding.term != nullptr && finding.rank != 0;
}

/// The earliest finding stays.
constexpr void report(auto& finding, const char* op, const char* term, std::int64_t rank) {
  if (is_complete(finding)) return;
  finding.op = op;
  finding.term = term;
  finding.rank = rank;
}

/// Finds the first term in which a rank differs from rank 0.
struct CompareParams {
  TensorView values;  ///< int64 [ranks, columns], contiguous.
  TensorView differ;  ///< int64 [1]: receives whether there is such a term.
  const char* op = nullptr;
  std::array<const char*, kMaxTerms + 1> terms{};  ///< The name of each column that is compared, and then null.
  /// It lies within a page that holds only findings, and that lasts as long as the process.
  Finding* finding = nullptr;
};

inline constexpr std::size_t kFindingsPage = 4096;

/// The most results of a call.
inline constexpr int kMaxResults = 11;

/// Sets every bit of the results, which makes a float NaN, unless `differ` holds 0.
struct SpoilParams {
  TensorView differ;
  std::array<TensorView, kMaxResults> results;  ///< Any may be absent.
};

}  // namespace deltarelay
