// How code for any processor reaches the code of one instruction set: through a table of functions, which a source
// that is compiled for each set defines as `cpu::OP::DELTARELAY_TARGET::kKernels`.
#pragma once

#include <array>
#include <cstddef>
#include <tuple>

#include "cpu/instruction_set_list.h"
#include "cpu/instruction_sets.h"

#define DELTARELAY_DECLARE_TABLE(set, supported, Table) \
  namespace set {                                       \
  extern const Table kKernels;                          \
  }
#define DELTARELAY_TABLE_ADDRESS(set, supported, Table) &set::kKernels,

/// In an op's namespace, declares every set's table, and lists them as `kTables`.
#define DELTARELAY_DECLARE_TABLES(Table)                       \
  DELTARELAY_INSTRUCTION_SETS(DELTARELAY_DECLARE_TABLE, Table) \
  constexpr std::array kTables { DELTARELAY_INSTRUCTION_SETS(DELTARELAY_TABLE_ADDRESS, Table) }

namespace deltarelay::cpu {

/// `Kernels(table)` for one of `Tables`. It lasts as long as the program.
template <class Kernels, const auto& Tables>
const Kernels& kernels_for(InstructionSet instruction_set) {
  static const auto kAll = std::apply([](const auto*... table) { return std::array{Kernels(*table)...}; }, Tables);
  return kAll.at(static_cast<std::size_t>(instruction_set));
}

}  // namespace deltarelay::cpu
