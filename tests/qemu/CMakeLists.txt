verbena_test_program(qemu_tests SOURCES bad_peer_test.cpp files_test.cpp USES verbena_api)
add_dependencies(qemu_tests verbena_device)
verbena_test(qemu COMMAND qemu_tests)
