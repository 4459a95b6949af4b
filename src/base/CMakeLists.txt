verbena_layer(base SOURCES socket_address.cpp USES Threads::Threads)
