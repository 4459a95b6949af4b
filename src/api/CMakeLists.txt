verbena_layer(api SOURCES api.cpp USES verbena_migration verbena_qemu)
add_library(verbena::verbena ALIAS verbena_api)
