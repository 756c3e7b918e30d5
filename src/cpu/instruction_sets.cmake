# The instruction sets that the kernels are compiled for. The C++ code and the tests learn them from this file.

# Makes the object library deltarelay_cpu_NAME. LANES counts a vector's floats; NEEDS go to __builtin_cpu_supports.
function(deltarelay_add_instruction_set name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" LANES "NEEDS;FLAGS")
  add_library(deltarelay_cpu_${name} OBJECT)
  target_compile_options(deltarelay_cpu_${name} PRIVATE ${given_FLAGS})
  target_compile_definitions(deltarelay_cpu_${name} PRIVATE DELTARELAY_TARGET=${name} DELTARELAY_LANES=${given_LANES})
  set_property(GLOBAL APPEND PROPERTY DELTARELAY_INSTRUCTION_SETS ${name})
  list(TRANSFORM given_NEEDS REPLACE ".+" "__builtin_cpu_supports(\"\\0\")")
  string(JOIN " && " supported true ${given_NEEDS})
  set(entries "${entries} EACH(${name}, ${supported}, ARGUMENT)" PARENT_SCOPE)
endfunction()

# Portable first, and the widest last. Every processor with AVX2 and FMA has F16C too.
set(entries "")
deltarelay_add_instruction_set(portable LANES 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  deltarelay_add_instruction_set(avx2 LANES 8 NEEDS avx2 fma FLAGS -mavx2 -mfma -mf16c)
  deltarelay_add_instruction_set(avx512 LANES 16 NEEDS avx2 fma avx512f avx512vl avx512bw avx512dq
    FLAGS -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
endif()

file(CONFIGURE OUTPUT instruction_set_list.h CONTENT [[
// Written by src/cpu/instruction_sets.cmake.
#pragma once

/// EACH(a set's name, whether this processor runs it, ARGUMENT), for every set in order.
#define DELTARELAY_INSTRUCTION_SETS(EACH, ARGUMENT)@entries@
]])
