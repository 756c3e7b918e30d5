#include "parallel/agreement.h"

#include <array>

#include "parallel/messages.h"

namespace deltarelay::parallel {
namespace {

/// The op, and then the terms. It has one size whatever it is about, so that any two match. A refusal is all zeros.
using Declaration = std::array<std::int64_t, kMaxTerms>;
using Names = decltype(CompareParams::terms);

Declaration declaration_of(const Checker& check, const Terms& terms) {
  Declaration declaration{fingerprint(check.op())};
  for (std::size_t index = 0; index < terms.size(); ++index) declaration.at(index + 1) = terms[index].value;
  return declaration;
}

Names names_of(const Terms& terms) {
  Names names{"the op"};
  for (std::size_t index = 0; index < terms.size(); ++index) names.at(index + 1) = terms[index].name;
  return names;
}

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
std::int64_t hash_of(const Values& values) {
  std::uint64_t hash = values.size();
  for (const auto value : values) {
    hash = (hash ^ static_cast<std::uint64_t>(value)) * 0x9E3779B97F4A7C15U;
    hash ^= hash >> 29U;
  }
  return static_cast<std::int64_t>(hash);
}

/// A kernel may write it after its context is gone, so it belongs to the process. Ranks may be threads of that.
Finding& finding_of(const Communicator& communicator) {
  struct alignas(kFindingsPage) Page {
    std::array<Finding, kFindingsPage / sizeof(Finding)> findings{};
  };
  static Page* const page = new Page;
  return page->findings[communicator.rank() % page->findings.size()];
}

constexpr const char* kDiffers = " must be the same on every rank, got different values on ranks 0 and ";

}  // namespace

std::int64_t fingerprint(std::span<const std::int64_t> values) { return hash_of(values); }
std::int64_t fingerprint(std::string_view text) { return hash_of(text); }

std::int64_t fingerprint(const Terms& terms) {
  std::int64_t hash = 0;
  for (const Term& term : terms) hash = fingerprint({hash, term.value});
  return hash;
}

template <class Error>
void agree(const Checker& check, Communicator& communicator, const Terms& terms) {
  const std::vector<Declaration> all = declare(communicator, declaration_of(check, terms));
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank] != Declaration{}) continue;
    check.fail<Error>("every rank must have valid arguments and enough memory, got an error on rank ", rank);
  }
  const Names names = names_of(terms);
  for (std::size_t index = 0; names[index] != nullptr; ++index) {
    for (std::size_t rank = 1; rank < all.size(); ++rank) {
      if (terms_differ(all[rank][index], all[0][index])) check.fail<Error>(names[index], kDiffers, rank);
    }
  }
}

template void agree<ValueError>(const Checker&, Communicator&, const Terms&);
template void agree<RuntimeError>(const Checker&, Communicator&, const Terms&);

void refuse(Communicator& communicator) { declare(communicator, {}); }

TensorView agree_later(const Checker& check, Communicator& communicator, const Terms& terms, Launcher& launcher) {
  const TensorView own = launcher.upload(declaration_of(check, terms));
  const CompareParams params{.values = launcher.take(DType::int64, {communicator.size(), kMaxTerms}),
                             .differ = launcher.take(DType::int64, {1}),
                             .op = check.op(),
                             .terms = names_of(terms),
                             .finding = &finding_of(communicator)};
  if (launcher.live()) communicator.all_gather(as_bytes(params.values), as_bytes(own), launcher.stream());
  launcher.run(params);
  return params.differ;
}

void throw_earlier_difference(const Checker& check, const Communicator& communicator) {
  Finding& finding = finding_of(communicator);
  if (!is_complete(finding)) return;
  const Finding found = {finding.op, finding.term, finding.rank};
  finding.op = nullptr;
  finding.term = nullptr;
  finding.rank = 0;
  check.fail<RuntimeError>("an earlier ", found.op, " gave NaN: ", found.term, kDiffers, found.rank);
}

}  // namespace deltarelay::parallel
