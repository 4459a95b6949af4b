verbena_test_program(protocol_tests
  SOURCES decisions_test.cpp handover_test.cpp keys_test.cpp messages_test.cpp paths_test.cpp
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

# For the torture run and the tests of shortages. The folder is for files that allow O_DIRECT.
set(folder VERBENA_TEST_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
add_executable(restless_peer restless_peer.cpp)
set_target_properties(restless_peer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(restless_peer PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(restless_peer PRIVATE ${folder})
target_link_libraries(restless_peer PRIVATE verbena_cli uring)

verbena_test_program(migration_tests
  SOURCES accounting_test.cpp adapter_test.cpp bounds_test.cpp encodings_test.cpp failure_test.cpp
    live_test.cpp postcopy_test.cpp regions_test.cpp resume_test.cpp scripted_test.cpp
    security_test.cpp steering_test.cpp unreadable_test.cpp unseen_writes_test.cpp
  USES verbena_api uring)
target_compile_definitions(migration_tests PRIVATE ${folder}
  VERBENA_DOOMED_PEER="$<TARGET_FILE:doomed_peer>"
  VERBENA_TEST_ADAPTER="$<TARGET_FILE:test_adapter>")
add_dependencies(migration_tests doomed_peer test_adapter verbena_device)
# In two halves, so that no core is left waiting for one long run.
foreach(half 0 1)
  verbena_test(migration.${half} COMMAND migration_tests
    ENVIRONMENT GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${half})
endforeach()
verbena_test(migration_tcp COMMAND migration_tests ENVIRONMENT VERBENA_LINK=tcp)
# What moves pages runs twice more: with a key, and as on a device that pins memory.
set(moving --gtest_filter=Each*:Regions.*:Files.*:Postcopy.*:Verify.*:Accounting.*:Steered*:Encodings*)
string(REPEAT 5a 32 digits)
verbena_test(migration_encrypted ENVIRONMENT VERBENA_TEST_KEY=verbena-key-1:${digits}
  COMMAND migration_tests ${moving}:Resume.*)
# On the local link without the direct copy, the source's device reads the regions itself.
verbena_test(migration_no_copy COMMAND migration_tests --gtest_filter=*Unreadable*
  ENVIRONMENT VERBENA_DIRECT_COPY=off)
verbena_test(migration_pinning COMMAND migration_tests ${moving} ENVIRONMENT
  VERBENA_TEST_SYSTEM_ADDRESS=127.0.0.1 LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/adapter)
