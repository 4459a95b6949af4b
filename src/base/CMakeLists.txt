verbena_layer(base SOURCES socket_address.cpp USES fmt::fmt-header-only Threads::Threads)
