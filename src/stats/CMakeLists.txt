verbena_layer(stats SOURCES stats.cpp USES verbena_memory verbena_rdma verbena_text)
