#include "parallel/agreement.h"

#include <array>
#include <vector>

namespace deltarelay::parallel {
namespace {

/// Of one size whatever it is about, so that a refusal matches any.
struct Declaration {
  std::uint64_t valid = 0;
  std::array<std::uint64_t, 11> values{};
};

std::vector<Declaration> declare(Communicator& communicator, Declaration own) {
  constexpr std::int64_t kBytes = sizeof(Declaration);
  std::vector<Declaration> all(communicator.size(), own);
  if (all.size() > 1) {
    communicator.all_gather(TensorView::contiguous(all.data(), DType::uint8, {}, {kBytes * std::ssize(all)}),
                            TensorView::contiguous(&own, DType::uint8, {}, {kBytes}), nullptr);
  }
  return all;
}

template <class Values>
std::uint64_t hash_of(const Values& values) {
  std::uint64_t hash = values.size();
  for (const auto value : values) {
    hash = (hash ^ static_cast<std::uint64_t>(value)) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 29U;
  }
  return hash;
}

}  // namespace

std::uint64_t fingerprint(std::span<const std::int64_t> values) { return hash_of(values); }
std::uint64_t fingerprint(std::string_view text) { return hash_of(text); }

template <class Error>
void agree(const Checker& check, Communicator& communicator, std::initializer_list<Term> terms) {
  Declaration own{.valid = 1};
  std::size_t count = 0;
  for (const Term& term : terms) own.values.at(count++) = term.value;
  const std::vector<Declaration> all = declare(communicator, own);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].valid == 0)
      check.fail<Error>("every rank must have valid arguments and enough memory, got an error on rank ", rank);
    for (std::size_t index = 0; index < count; ++index) {
      if (all[rank].values[index] == all[0].values[index]) continue;
      check.fail<Error>(terms.begin()[index].name,
                        " must be the same on every rank, got different values on ranks 0 and ", rank);
    }
  }
}

template void agree<ValueError>(const Checker&, Communicator&, std::initializer_list<Term>);
template void agree<RuntimeError>(const Checker&, Communicator&, std::initializer_list<Term>);

void refuse(Communicator& communicator) { declare(communicator, {}); }

}  // namespace deltarelay::parallel
