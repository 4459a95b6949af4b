# The preload has no sanitizer, so its path resolver is built again, with its tree beside it.
add_library(discovery_tree SHARED ${PROJECT_SOURCE_DIR}/src/device/discovery/tree.cpp)
target_include_directories(discovery_tree PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(discovery_tree PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
file(CREATE_LINK ${PROJECT_BINARY_DIR}/lib/verbena/sysroot ${CMAKE_CURRENT_BINARY_DIR}/sysroot
  SYMBOLIC)

# One program holds every target. It replays their inputs as tests, or, built by the `fuzz` preset,
# takes libFuzzer's main function instead of GoogleTest's.
verbena_test_program(fuzz_targets
  SOURCES libfuzzer.cpp replay_test.cpp network.cpp victim.cpp
    arguments.cpp native_messages.cpp qemu_file.cpp qemu_source.cpp qemu_destination.cpp
    tcp_link.cpp connection_manager.cpp local_link.cpp verbs_walk.cpp discovery_paths.cpp
    stream_messages.cpp roce_packets.cpp guest_file.cpp compressed.cpp
  USES verbena_cli verbena_unpack verbena_tunnel verbena_device verbena_fault_spec verbena_roce_protocol
    discovery_tree)
target_compile_definitions(fuzz_targets PRIVATE VERBENA_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/corpus")

if(VERBENA_SANITIZE MATCHES fuzzer)
  # Only the product's coverage guides the search.
  target_compile_options(fuzz_targets PRIVATE -fno-sanitize=fuzzer-no-link)
  target_link_options(fuzz_targets PRIVATE -fsanitize=fuzzer)
  # rdma-core exports ibv_query_port with an older name for its structure than programs use.
  target_compile_options(verbena_rdma PRIVATE -fno-sanitize=function)
else()
  verbena_test(fuzz.replay COMMAND fuzz_targets)
endif()
