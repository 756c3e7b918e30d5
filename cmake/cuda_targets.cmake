# Decides which GPUs the build serves, and says so. It sets `architectures`, which is empty for a build without CUDA,
# and `with_hopper`.
include(CheckLanguage)

# Code for sm_80 also runs on sm_86 and sm_89. The driver translates the last entry's PTX for newer devices.
set(DELTARELAY_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "What the general kernels are compiled for")

# The compute capabilities of this machine's GPUs from 8.0 on, without the point.
function(deltarelay_find_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE lines ERROR_QUIET)
  string(REPLACE "\n" ";" found "${lines}")
  list(FILTER found INCLUDE REGEX "^([89]|[1-9][0-9])\\.[0-9]$")
  list(TRANSFORM found REPLACE "\\." "")
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Machine code for each of them. One that nvcc does not know gets PTX, which its driver translates.
function(deltarelay_architectures_of result)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(gpu IN LISTS ARGN)
    if(known MATCHES "sm_${gpu}\n")
      list(APPEND chosen ${gpu}-real)
    else()
      list(APPEND chosen 90-virtual)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

set(architectures "")
set(with_hopper ON)
if(NOT DELTARELAY_CUDA)
  return()
endif()
if(DELTARELAY_CUDA STREQUAL NATIVE)
  deltarelay_find_gpus(gpus)
  if(NOT gpus)
    message(NOTICE "deltarelay: building without CUDA, since this machine has no GPU of compute capability 8.0 or later. "
      "CUDA=ON builds for all GPUs.")
    return()
  endif()
endif()
if(DELTARELAY_CUDA MATCHES "^(AUTO|NATIVE)$")
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # The next run looks again.
    message(NOTICE "deltarelay: building without CUDA, since nvcc is not on the PATH.")
    return()
  endif()
endif()

if(DELTARELAY_CUDA STREQUAL NATIVE)
  deltarelay_architectures_of(architectures ${gpus})
  if(NOT 90 IN_LIST gpus)
    set(with_hopper OFF)
  endif()
  message(NOTICE "deltarelay: building CUDA for this machine's GPUs (${architectures}). CUDA=ON builds for all GPUs.")
else()
  set(architectures ${DELTARELAY_CUDA_ARCHITECTURES})
  message(NOTICE "deltarelay: building CUDA for ${architectures}, and Hopper's own kernels.")
endif()
