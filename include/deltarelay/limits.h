// The largest sizes that the library takes, on every device. Past one, a call throws ValueError before it does any
// work.
#pragma once

#include <cstdint>

namespace deltarelay::limits {

inline constexpr std::int64_t kHeadSize = 256;
inline constexpr std::int64_t kHeads = 65'536;
/// Of a call or a context, counted through the batch, padding included.
inline constexpr std::int64_t kTokens = 1'000'000'000;
/// Likewise, and also the slots of a pool.
inline constexpr std::int64_t kDocuments = 50'000'000;
inline constexpr std::int64_t kConvolutionWidth = 128;
/// Of a slot in a pool.
inline constexpr std::int64_t kConvolutionColumns = 1'024;
inline constexpr std::int64_t kConvolutionChannels = kHeads * kHeadSize;
/// The tokens in a group of sparse attention's keys.
inline constexpr std::int64_t kKeyGroupSize = 128;
/// The complete groups that a query may choose. Its unfinished one comes on top.
inline constexpr std::int64_t kChosenGroups = 8'192;
inline constexpr std::int64_t kIndexerHeads = 128;
inline constexpr std::int64_t kRanks = 16'384;
inline constexpr std::int64_t kThreads = 4'096;

}  // namespace deltarelay::limits
