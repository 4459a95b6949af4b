verbena_layer(compression SOURCES zstd.cpp USES verbena_base verbena_headers ${VERBENA_ZSTD})
