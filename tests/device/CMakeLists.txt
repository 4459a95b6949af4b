# The conformance tests know only the public C API and are linked against the real libraries, so the
# same program runs on Soft-RoCE when the device is not preloaded.
verbena_test_program(conformance_tests
  SOURCES verbs/objects_test.cpp verbs/transfers_test.cpp verbs/errors_test.cpp
    verbs/queues_test.cpp cm/manager_test.cpp cm/endpoints_test.cpp verbs/xrc_test.cpp
    verbs/processes_test.cpp verbs/bursts_test.cpp differences.cpp
  USES ibverbs rdmacm)
add_dependencies(conformance_tests verbena_device)

# A sanitizer's runtime is in the program, and so comes after the preloaded device.
set(on_device ${CMAKE_COMMAND} -E env LD_PRELOAD=$<TARGET_FILE:verbena_device>
  ASAN_OPTIONS=verify_asan_link_order=0 $<TARGET_FILE:conformance_tests>)
if(VERBENA_SANITIZE)
  # A threaded process's child may inherit a lock of the sanitizer's own allocator. The 10,000
  # connections and the streams' gigabytes would take minutes.
  list(APPEND on_device --gtest_filter=-Fork.*:Scale.TenThousand*:Send.Streams*)
endif()
verbena_test(conformance.local COMMAND ${on_device})
verbena_test(conformance.rings COMMAND ${on_device} ENVIRONMENT VERBENA_DIRECT_COPY=off)
verbena_test(conformance.tcp COMMAND ${on_device} ENVIRONMENT VERBENA_LINK=tcp)
verbena_test(conformance.roce COMMAND ${on_device} --roce-link ENVIRONMENT VERBENA_LINK=roce)

verbena_test_program(fault_tests
  SOURCES debug/check_test.cpp stream/descriptors_test.cpp debug/faults_test.cpp
    debug/fault_spec_test.cpp abi/recent_calls_test.cpp os/mutex_test.cpp os/repeat_counter_test.cpp
    ${PROJECT_SOURCE_DIR}/src/device/os/repeat_counter.cpp
  USES verbena_base verbena_device verbena_fault_spec)
verbena_test(device.faults COMMAND fault_tests)
verbena_test(device.faults_tcp COMMAND fault_tests ENVIRONMENT VERBENA_LINK=tcp)

verbena_test_program(bad_peer_tests
  SOURCES stream/bad_peer_test.cpp stream/other_user_test.cpp stream/stopped_writer_test.cpp
    stream/versions_test.cpp
  USES verbena_base verbena_device)
verbena_test(device.bad_peers COMMAND bad_peer_tests)

verbena_test_program(roce_tests
  SOURCES roce/manager_test.cpp roce/transport_test.cpp roce/wire_test.cpp
  USES verbena_roce_protocol)
verbena_test(device.roce_protocol COMMAND roce_tests)
verbena_python_test(device.roce roce/test_roce.py)
verbena_python_test(device.library test_library.py)

# These run programs that have no sanitizer, or one of their own.
if(NOT VERBENA_SANITIZE)
  verbena_python_test(device.discovery discovery/test_discovery.py)
  verbena_python_test(device.stacks stacks/test_stacks.py)
endif()
