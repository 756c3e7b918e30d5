#include "cpu/instruction_sets.h"

#include <array>
#include <cstddef>

#include "cpu/instruction_set_list.h"

#define DELTARELAY_NAME(set, supported, unused) #set,
#define DELTARELAY_SUPPORTED(set, supported, unused) (supported),

namespace deltarelay::cpu {

std::vector<InstructionSet> supported_instruction_sets() {
  const std::array supported{DELTARELAY_INSTRUCTION_SETS(DELTARELAY_SUPPORTED, )};
  std::vector<InstructionSet> sets;
  for (std::size_t index = 0; index < supported.size(); ++index) {
    if (supported[index]) sets.push_back(static_cast<InstructionSet>(index));
  }
  return sets;
}

const char* name_of(InstructionSet instruction_set) {
  static constexpr std::array kNames{DELTARELAY_INSTRUCTION_SETS(DELTARELAY_NAME, )};
  return kNames.at(static_cast<std::size_t>(instruction_set));
}

}  // namespace deltarelay::cpu
