verbena_layer(stats SOURCES limits.cpp stats.cpp USES verbena_memory verbena_rdma verbena_text)
