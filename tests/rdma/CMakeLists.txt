verbena_test_program(rdma_tests SOURCES address_test.cpp message_channel_test.cpp USES verbena_rdma)
add_dependencies(rdma_tests verbena_device)
verbena_test(rdma COMMAND rdma_tests)
