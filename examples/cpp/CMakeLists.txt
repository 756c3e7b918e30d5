# Builds against an installed deltarelay, or as part of its tests. MPI and NCCL are each used where they are found.
cmake_minimum_required(VERSION 3.25)
project(deltarelay_examples LANGUAGES CXX)
if(NOT TARGET deltarelay::deltarelay)
  find_package(deltarelay REQUIRED)
endif()

find_package(Threads REQUIRED)
add_executable(running_mean running_mean.cpp)
target_link_libraries(running_mean PRIVATE deltarelay::deltarelay Threads::Threads)

add_executable(serving serving.cpp)
target_link_libraries(serving PRIVATE deltarelay::deltarelay)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  add_executable(mpi_split mpi_split.cpp)
  target_link_libraries(mpi_split PRIVATE deltarelay::deltarelay MPI::MPI_CXX)
endif()

find_package(CUDAToolkit QUIET)
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR} ${NCCL_INCLUDE_DIR}/../lib)
if(CUDAToolkit_FOUND AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_executable(nccl_split nccl_split.cpp)
  target_include_directories(nccl_split SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(nccl_split PRIVATE deltarelay::deltarelay ${NCCL_LIBRARY} CUDA::cudart_static)
endif()
