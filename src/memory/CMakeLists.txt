verbena_layer(memory SOURCES features.cpp userfault.cpp zero.cpp USES verbena_base verbena_headers)
