verbena_test_program(protocol_tests SOURCES decisions_test.cpp keys_test.cpp messages_test.cpp
  USES verbena_api)
verbena_test(protocol COMMAND protocol_tests)

add_executable(doomed_peer doomed_peer.cpp)
set_target_properties(doomed_peer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(doomed_peer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(doomed_peer PRIVATE verbena_api)

# For tests/interop.
add_executable(live_peer live_peer.cpp)
set_target_properties(live_peer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(live_peer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(live_peer PRIVATE verbena_cli)

verbena_test_program(migration_tests
  SOURCES accounting_test.cpp bounds_test.cpp failure_test.cpp live_test.cpp postcopy_test.cpp
    regions_test.cpp resume_test.cpp scripted_test.cpp security_test.cpp
  USES verbena_api)
target_compile_definitions(migration_tests PRIVATE VERBENA_DOOMED_PEER="$<TARGET_FILE:doomed_peer>")
add_dependencies(migration_tests doomed_peer verbena_device)
verbena_test(migration COMMAND migration_tests)
verbena_test(migration_tcp COMMAND migration_tests ENVIRONMENT VERBENA_LINK=tcp)
# What moves pages runs once more, with a key.
string(REPEAT 5a 32 digits)
verbena_test(migration_encrypted ENVIRONMENT VERBENA_TEST_KEY=verbena-key-1:${digits}
  COMMAND migration_tests --gtest_filter=Each*:Regions.*:Files.*:Postcopy.*:Resume.*:Accounting.*)
