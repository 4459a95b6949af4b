verbena_layer(rdma
  SOURCES address.cpp connection.cpp connection_manager.cpp device_choice.cpp exposure.cpp
    library.cpp message_channel.cpp protection_domain.cpp reader.cpp registration_cache.cpp
    waiter.cpp
  USES verbena_crypto fmt::fmt ${CMAKE_DL_LIBS})
target_compile_definitions(verbena_rdma PRIVATE VERBENA_INSTALL_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
