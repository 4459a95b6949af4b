verbena_layer(account SOURCES meter.cpp text.cpp USES verbena_rdma)
