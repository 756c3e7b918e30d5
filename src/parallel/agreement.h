// Ranks compare their arguments before they rely on each other, so that all of them throw if one must.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "core/checker.h"
#include "deltarelay/communicator.h"
#include "launch/launcher.h"

namespace deltarelay::parallel {

/// Something that must be the same on every rank. The name is a literal.
struct Term {
  const char* name;
  std::int64_t value;
};

using Terms = std::vector<Term>;

std::int64_t fingerprint(std::span<const std::int64_t> values);
std::int64_t fingerprint(std::string_view text);
std::int64_t fingerprint(const Terms& terms);
inline std::int64_t fingerprint(std::initializer_list<std::int64_t> values) { return fingerprint(std::span(values)); }
inline std::int64_t fingerprint(float value) { return std::bit_cast<std::int32_t>(value); }

/// One all-gather on the host, of the op and `terms`. Throws `Error` if a rank has refused, or has other values.
template <class Error>
void agree(const Checker& check, Communicator& communicator, const Terms& terms);

/// What a rank with bad arguments does in the place of `agree`, or the others would wait for it.
void refuse(Communicator& communicator);

/// The same all-gather and comparison as steps on the device, for which the host does not wait. Returns
/// `SpoilParams::differ`.
TensorView agree_later(const Checker& check, Communicator& communicator, const Terms& terms, Launcher& launcher);

/// Throws RuntimeError, once, if such a comparison has by now found a difference for this rank, in any context.
void throw_earlier_difference(const Checker& check, const Communicator& communicator);

}  // namespace deltarelay::parallel
