# Shared with tests/cpp/cuda, which compiles the same sources for the host.
set(DELTARELAY_CUDA_HOST_SOURCES backend.cpp delta_rule/arguments.cpp delta_rule/passes.cpp general/passes.cpp
  hopper/passes.cpp)
set(DELTARELAY_CUDA_GENERAL_SOURCES
  general/scan_forward.cu general/scan_backward.cu general/gradients.cu general/prepare.cu general/gather_shares.cu
  delta_rule/reductions.cu tensor_kernels.cu)
set(DELTARELAY_CUDA_HOPPER_SOURCES
  hopper/backward_kda.cu hopper/backward_gdn.cu hopper/scan_outputs.cu hopper/state_summary.cu
  hopper/gradient_summary.cu)
set(DELTARELAY_CUDA_CONVOLUTION_SOURCES convolution/kernels.cu)
set(DELTARELAY_CUDA_DECODE_SOURCES decode/kernels.cu)
set(DELTARELAY_CUDA_ATTENTION_SOURCES attention/general.cu attention/list_tiles.cu attention/row_kernels.cu)
set(DELTARELAY_CUDA_HOPPER_ATTENTION_SOURCES attention/hopper_backward.cu attention/hopper_forward.cu)
