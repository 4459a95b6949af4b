verbena_test_program(qemu_tests
  SOURCES bad_peer_test.cpp embedding_test.cpp ending_test.cpp files_test.cpp formats_test.cpp
    saving_test.cpp
  USES verbena_api verbena_unpack)
add_dependencies(qemu_tests verbena_device)
verbena_test(qemu COMMAND qemu_tests)

# For tests/interop.
add_executable(restore_guest restore_guest.cpp)
set_target_properties(restore_guest PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(restore_guest PRIVATE verbena_api)
