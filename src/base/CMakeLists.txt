verbena_layer(base SOURCES socket_address.cpp system_error.cpp units.cpp
  USES Threads::Threads tl::expected)
