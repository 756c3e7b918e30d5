#pragma once

#include <cstdint>
#include <vector>

namespace deltarelay::cpu {

/// A place in the list of instruction_sets.cmake. Every build holds the first.
enum class InstructionSet : std::uint8_t { portable };

/// The sets that this build holds and this processor runs, the widest last.
std::vector<InstructionSet> supported_instruction_sets();

const char* name_of(InstructionSet instruction_set);

}  // namespace deltarelay::cpu
