find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(deltarelay_cpu OBJECT
  backend.cpp delta_rule/kernels.cpp delta_rule/schedule.cpp huge_pages.cpp tensor_kernels.cpp threads.cpp)
target_link_libraries(deltarelay_cpu PRIVATE deltarelay_options OpenMP::OpenMP_CXX)
target_sources(deltarelay_internal PRIVATE $<TARGET_OBJECTS:deltarelay_cpu>)
target_link_libraries(deltarelay_internal PUBLIC OpenMP::OpenMP_CXX)

# The kernels are optimised in every build type. That inlines each shared inline function into them; a copy left out of
# line would hold wide instructions, and the linker might pick it for everyone. A test checks the objects for such copies.
add_library(deltarelay_cpu_kernel_options INTERFACE)
target_link_libraries(deltarelay_cpu_kernel_options INTERFACE deltarelay_options)
target_compile_options(deltarelay_cpu_kernel_options INTERFACE -O2 -ffp-contract=off -fno-math-errno -Wno-psabi)
if(DELTARELAY_SANITIZE)
  # That check would keep every temporary vector out of the registers.
  target_compile_options(deltarelay_cpu_kernel_options INTERFACE -fno-sanitize-address-use-after-scope)
endif()

function(deltarelay_add_cpu_target name)
  add_library(deltarelay_cpu_${name} OBJECT targets/${name}.cpp)
  target_link_libraries(deltarelay_cpu_${name} PRIVATE deltarelay_cpu_kernel_options)
  target_compile_options(deltarelay_cpu_${name} PRIVATE ${ARGN})
  target_sources(deltarelay_internal PRIVATE $<TARGET_OBJECTS:deltarelay_cpu_${name}>)
endfunction()

deltarelay_add_cpu_target(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  deltarelay_add_cpu_target(avx2 -mavx2 -mfma -mf16c)
  deltarelay_add_cpu_target(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  target_compile_definitions(deltarelay_cpu PRIVATE DELTARELAY_X86_TARGETS)
endif()

# Compiles a source with the flags of each instruction set that this build holds.
function(deltarelay_add_to_cpu_targets name source)
  set(targets portable avx2 avx512)
  set(widths 4 8 16)
  foreach(target lanes IN ZIP_LISTS targets widths)
    if(TARGET deltarelay_cpu_${target})
      set(objects deltarelay_cpu_${name}_${target})
      add_library(${objects} OBJECT ${source})
      target_link_libraries(${objects} PRIVATE deltarelay_cpu_kernel_options)
      target_compile_options(${objects} PRIVATE $<TARGET_PROPERTY:deltarelay_cpu_${target},COMPILE_OPTIONS>)
      target_compile_definitions(${objects} PRIVATE DELTARELAY_TARGET=${target} DELTARELAY_LANES=${lanes})
      target_sources(deltarelay_internal PRIVATE $<TARGET_OBJECTS:${objects}>)
    endif()
  endforeach()
endfunction()
