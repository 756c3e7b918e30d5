target_sources(deltarelay_cpu PRIVATE kernels.cpp strip.cpp)
deltarelay_add_to_cpu_targets(convolution rows.cpp)
