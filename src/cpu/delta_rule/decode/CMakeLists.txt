target_sources(deltarelay_cpu PRIVATE kernels.cpp)
deltarelay_add_to_cpu_targets(decode step.cpp)
