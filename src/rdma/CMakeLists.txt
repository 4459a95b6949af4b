verbena_layer(rdma
  SOURCES address.cpp chunks.cpp connection.cpp domain.cpp library.cpp manager.cpp
    message_channel.cpp reader.cpp waiter.cpp
  USES verbena_crypto fmt::fmt ${CMAKE_DL_LIBS})
target_compile_definitions(verbena_rdma PRIVATE VERBENA_INSTALL_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
