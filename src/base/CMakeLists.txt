verbena_layer(base SOURCES socket_address.cpp system_error.cpp units.cpp
  USES Threads::Threads tl::expected)
# Apart, because the device needs the rest and must not need fmt.
verbena_layer(text SOURCES text.cpp USES fmt::fmt)
