# One program holds every target. It replays their inputs as tests, or, built by the `fuzz` preset,
# takes libFuzzer's main function instead of GoogleTest's.
verbena_test_program(fuzz_targets
  SOURCES libfuzzer.cpp replay_test.cpp network.cpp victim.cpp
    arguments.cpp native_messages.cpp qemu_file.cpp qemu_source.cpp qemu_destination.cpp
    tcp_link.cpp connection_manager.cpp local_link.cpp verbs_walk.cpp
  USES verbena_api verbena_device verbena_fault_spec)
target_compile_definitions(fuzz_targets PRIVATE VERBENA_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus")
# The walk puts whatever a program might into the enumerations of verbs.
target_compile_options(fuzz_targets PRIVATE -fno-sanitize=enum)

if(VERBENA_SANITIZE MATCHES fuzzer)
  # Only the product's coverage guides the search.
  target_compile_options(fuzz_targets PRIVATE -fno-sanitize=fuzzer-no-link)
  target_link_options(fuzz_targets PRIVATE -fsanitize=fuzzer)
  # rdma-core exports ibv_query_port with an older name for its structure than programs use.
  target_compile_options(verbena_rdma PRIVATE -fno-sanitize=function)
else()
  verbena_test(fuzz.replay COMMAND fuzz_targets)
endif()
