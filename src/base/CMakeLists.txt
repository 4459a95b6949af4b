verbena_layer(base SOURCES socket_address.cpp units.cpp USES Threads::Threads tl::expected)
