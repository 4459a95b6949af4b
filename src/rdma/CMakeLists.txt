verbena_layer(rdma
  SOURCES address.cpp chunks.cpp connection.cpp domain.cpp library.cpp manager.cpp
    message_channel.cpp reader.cpp waiter.cpp
  USES verbena_crypto fmt::fmt ${CMAKE_DL_LIBS})
set_source_files_properties(library.cpp PROPERTIES
  COMPILE_DEFINITIONS VERBENA_INSTALL_LIBDIR="${CMAKE_INSTALL_LIBDIR}")
