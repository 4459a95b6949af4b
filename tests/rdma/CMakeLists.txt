verbena_test_program(rdma_tests SOURCES address_test.cpp message_channel_test.cpp USES verbena_rdma)
add_dependencies(rdma_tests verbena_device)
verbena_test(rdma COMMAND rdma_tests)

add_library(test_adapter SHARED adapter.cpp)
set_target_properties(test_adapter PROPERTIES OUTPUT_NAME rdmacm SOVERSION 1
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/adapter)
target_include_directories(test_adapter PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(test_adapter PRIVATE VERBENA_DEVICE="$<TARGET_FILE:verbena_device>")
# What it does not define is found in the device.
target_link_options(test_adapter PRIVATE LINKER:--no-as-needed)
target_link_libraries(test_adapter PRIVATE $<TARGET_FILE:verbena_device> ${CMAKE_DL_LIBS})
set_target_properties(test_adapter PROPERTIES BUILD_RPATH ${PROJECT_BINARY_DIR}/lib/verbena)
add_dependencies(test_adapter verbena_device)
