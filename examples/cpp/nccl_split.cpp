// Splits documents over NCCL ranks, one process for each: ./nccl_split RANK RANKS FILE
// Rank 0 creates FILE, which must not exist yet, and the others read NCCL's address from it.
#include <deltarelay/nccl.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "split_step.h"

namespace {

void require(bool succeeded, const char* action) {
  if (!succeeded) throw std::runtime_error(std::string("nccl_split could not ") + action);
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  void* data = nullptr;
  require(cudaMalloc(&data, bytes) == cudaSuccess, "allocate");
  return {data, cudaFree};
}

void copy(void* destination, const void* source, std::size_t bytes) {
  require(cudaMemcpy(destination, source, bytes, cudaMemcpyDefault) == cudaSuccess, "copy");
}

ncclUniqueId shared_address(int rank, const std::string& path) {
  ncclUniqueId address{};
  if (rank == 0) {
    require(!std::filesystem::exists(path), "create FILE, which exists");
    require(ncclGetUniqueId(&address) == ncclSuccess, "start NCCL");
    require(std::ofstream(path).write(address.internal, sizeof address).flush().good(), "write FILE");
    return address;
  }
  for (int tries = 0; !std::ifstream(path).read(address.internal, sizeof address); ++tries) {
    require(tries < 600, "read FILE within a minute");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  return address;
}

bool run_rank(int rank, int ranks, const std::string& path) {
  int devices = 0;
  require(cudaGetDeviceCount(&devices) == cudaSuccess && devices > 0, "find a GPU");
  const deltarelay::Device device{deltarelay::DeviceType::cuda, rank % devices};
  require(cudaSetDevice(device.index) == cudaSuccess, "select its GPU");
  ncclComm_t group = nullptr;
  require(ncclCommInitRank(&group, ranks, shared_address(rank, path), rank) == ncclSuccess, "join the other ranks");
  if (rank == 0) std::filesystem::remove(path);
  const bool equal =
      example::splits_equal_one_rank(std::make_shared<deltarelay::NcclCommunicator>(group), {device, allocate, copy});
  ncclCommDestroy(group);
  return equal;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    require(argc == 4, "start without its arguments: RANK RANKS FILE");
    return run_rank(std::stoi(argv[1]), std::stoi(argv[2]), argv[3]) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
