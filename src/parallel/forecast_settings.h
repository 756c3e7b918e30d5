#pragma once

#include <charconv>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "core/checker.h"

namespace deltarelay::parallel {

/// A JSON document: each value's text by its path, as in `text_config.layer_types[3]`. A list has the text "[...]",
/// and an object "{...}".
using Settings = std::map<std::string, std::string>;

/// Reads the keys under one prefix. An error names the whole path. A null counts as missing.
class SettingsReader {
 public:
  static constexpr std::int64_t kLargest = 1 << 24;

  SettingsReader(const Settings& settings, std::string prefix) : settings_(settings), prefix_(std::move(prefix)) {}

  [[nodiscard]] bool has(const std::string& key) const {
    const auto found = settings_.find(prefix_ + key);
    return found != settings_.end() && found->second != "null";
  }

  /// Of two spellings: the first, unless only the second is there.
  [[nodiscard]] std::string either(const std::string& key, const std::string& other) const {
    return !has(key) && has(other) ? other : key;
  }

  template <class... Parts>
  [[noreturn]] void fail(const std::string& key, const Parts&... expected) const {
    Checker("plan").fail("the configuration's ", prefix_, key, " must ", expected..., ", got ", text(key));
  }

  [[nodiscard]] int integer(const std::string& key, std::int64_t least = 1, std::int64_t most = kLargest) const {
    const std::string digits = text(key);
    int value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error != std::errc{} || *end != '\0' || value < least || value > most)
      fail(key, "be an integer from ", least, " to ", most);
    return value;
  }

  [[nodiscard]] int integer_or(const std::string& key, int otherwise, std::int64_t least = 1,
                               std::int64_t most = kLargest) const {
    return has(key) ? integer(key, least, most) : otherwise;
  }

  [[nodiscard]] bool flag_or(const std::string& key, bool otherwise) const {
    if (has(key) && text(key) != "true" && text(key) != "false") fail(key, "be true or false");
    return has(key) ? text(key) == "true" : otherwise;
  }

  /// The index of the key's string among `names`.
  [[nodiscard]] std::size_t choice(const std::string& key, const std::vector<std::string>& names) const {
    std::string listed;
    for (std::size_t index = 0; index < names.size(); ++index) {
      if (text(key) == '"' + names[index] + '"') return index;
      listed.append(index == 0 ? "" : ", ").append(names[index]);
    }
    fail(key, "be one of ", listed);
  }

  /// The keys of a list's items. A missing list has none.
  [[nodiscard]] std::vector<std::string> items(const std::string& key) const {
    if (has(key) && text(key) != "[...]") fail(key, "be a list");
    std::vector<std::string> keys;
    const auto next = [&] { return key + '[' + std::to_string(keys.size()) + ']'; };
    while (settings_.contains(prefix_ + next())) keys.push_back(next());
    return keys;
  }

 private:
  [[nodiscard]] std::string text(const std::string& key) const {
    const auto found = settings_.find(prefix_ + key);
    return found == settings_.end() ? "no such key" : found->second;
  }

  const Settings& settings_;
  std::string prefix_;
};

}  // namespace deltarelay::parallel
