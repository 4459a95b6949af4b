verbena_layer(rdma SOURCES library.cpp USES verbena_base verbena_headers ${CMAKE_DL_LIBS})
