#include "parallel/options.h"

#include <array>

namespace deltarelay::parallel {
namespace {

/// In the order of `Method`.
constexpr std::array kMethodNames{"allgather", "p2p", "grouped_allgather_p2p", "recursive_doubling"};

std::optional<Method> checked_method(const Checker& check, const std::string& name) {
  if (name == "auto") return std::nullopt;
  for (std::size_t index = 0; index < kMethodNames.size(); ++index) {
    if (name == kMethodNames[index]) return static_cast<Method>(index);
  }
  check.fail("method must be 'auto', 'allgather', 'p2p', 'grouped_allgather_p2p' or 'recursive_doubling', got '", name,
             "'");
}

std::optional<AttentionMethod> checked_attention_method(const Checker& check, const std::string& name) {
  if (name == "auto") return std::nullopt;
  for (const AttentionMethod method : {AttentionMethod::allgather, AttentionMethod::ring}) {
    if (name == name_of(method)) return method;
  }
  check.fail("attention_method must be 'auto', 'allgather' or 'ring', got '", name, "'");
}

std::vector<std::int64_t> checked_shard_sizes(const Checker& check, const ContextOptions& options, std::int64_t tokens,
                                              int ranks) {
  const std::vector<std::int64_t>& sizes = options.shard_sizes;
  if (sizes.empty()) return even_sizes(tokens, ranks);
  if (std::ssize(sizes) != ranks) {
    check.fail("shard_sizes must have one size for each of the ", ranks, " ranks, got ", sizes.size());
  }
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) {
    if (size < 0) check.fail("shard_sizes must be counts of tokens, got ", size);
    check.at_most("shard_sizes", size, limits::kTokens, "tokens");
    total += size;
  }
  check.at_most("shard_sizes", total, limits::kTokens, "tokens");
  if (total < tokens) check.fail("shard_sizes must cover the ", tokens, " tokens of cu_seqlens, got a sum of ", total);
  return sizes;
}

}  // namespace

const char* name_of(Method method) { return kMethodNames.at(static_cast<std::size_t>(method)); }

const char* name_of(AttentionMethod method) { return method == AttentionMethod::ring ? "ring" : "allgather"; }

Layout checked_layout(const Checker& check, const ContextOptions& options, std::span<const std::int64_t> boundaries,
                      int ranks) {
  check.at_most("cu_seqlens", boundaries.back(), limits::kTokens, "tokens");
  const std::string& name = options.layout;
  if (name != "contiguous" && name != "per_document" && name != "zigzag" && name != "zigzag_row") {
    check.fail("layout must be 'contiguous', 'per_document', 'zigzag' or 'zigzag_row', got '", name, "'");
  }
  if (name != "contiguous" && !options.shard_sizes.empty()) {
    check.fail("shard_sizes must come with layout 'contiguous', got '", name, "'");
  }
  if (name != "per_document" && options.num_decodes != 0) {
    check.fail("num_decodes must come with layout 'per_document', got '", name, "'");
  }
  if (options.num_decodes < 0 || options.num_decodes >= std::ssize(boundaries)) {
    check.fail("num_decodes must be from 0 to the ", boundaries.size() - 1, " documents, got ", options.num_decodes);
  }
  if (name == "per_document") return per_document_layout(boundaries, ranks, options.num_decodes);
  if (name == "zigzag") return zigzag_layout(boundaries, ranks);
  if (name == "zigzag_row") return zigzag_row_layout(boundaries, ranks);
  return contiguous_layout(boundaries, checked_shard_sizes(check, options, boundaries.back(), ranks));
}

Strategy checked_strategy(const Checker& check, const ContextOptions& options, int ranks) {
  const Strategy strategy{checked_method(check, options.method), options.allgather_group_size, options.ulysses_degree,
                          checked_attention_method(check, options.attention_method)};
  if (strategy.group_size < 1) check.fail("allgather_group_size must be at least 1, got ", strategy.group_size);
  if (strategy.group_size != 1 && strategy.method != Method::grouped_allgather_p2p) {
    check.fail("allgather_group_size must be 1 with method '", options.method, "', got ", strategy.group_size);
  }
  if (options.layout.starts_with("zigzag") && strategy.method && !serves_returning_chains(*strategy.method)) {
    check.fail("method must be 'auto', 'allgather' or 'p2p' with layout '", options.layout, "', got '", options.method,
               "'");
  }
  if (strategy.ulysses_degree < 1 || ranks % strategy.ulysses_degree != 0) {
    check.fail("ulysses_degree must divide the ", ranks, " ranks, got ", strategy.ulysses_degree);
  }
  if (strategy.ulysses_degree > 1 && options.num_decodes != 0) {
    check.fail("ulysses_degree must be 1 with num_decodes, got ", strategy.ulysses_degree);
  }
  return strategy;
}

}  // namespace deltarelay::parallel
