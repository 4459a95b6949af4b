# The conformance tests know only the public C API and are linked against the real libraries, so the
# same program runs on Soft-RoCE when the device is not preloaded.
verbena_test_program(conformance_tests
  SOURCES objects_test.cpp transfers_test.cpp errors_test.cpp queues_test.cpp manager_test.cpp
    endpoints_test.cpp xrc_test.cpp processes_test.cpp differences.cpp
  USES ibverbs rdmacm)
add_dependencies(conformance_tests verbena_device)

# A sanitizer's runtime is in the program, and so comes after the preloaded device.
set(on_device ${CMAKE_COMMAND} -E env LD_PRELOAD=$<TARGET_FILE:verbena_device>
  ASAN_OPTIONS=verify_asan_link_order=0 $<TARGET_FILE:conformance_tests>)
if(VERBENA_SANITIZE STREQUAL thread)
  # ThreadSanitizer cannot follow a threaded process into its child, and needs a minute for the
  # 10,000 connections, or for the streams' gigabytes.
  list(APPEND on_device --gtest_filter=-Fork.*:Scale.TenThousand*:Send.Streams*)
endif()
verbena_test(conformance.local COMMAND ${on_device})
verbena_test(conformance.rings COMMAND ${on_device} ENVIRONMENT VERBENA_DIRECT_COPY=off)
verbena_test(conformance.tcp COMMAND ${on_device} ENVIRONMENT VERBENA_LINK=tcp)

verbena_test_program(fault_tests
  SOURCES check_test.cpp descriptors_test.cpp faults_test.cpp fault_spec_test.cpp
  USES verbena_base verbena_device verbena_fault_spec)
verbena_test(device.faults COMMAND fault_tests)
verbena_test(device.faults_tcp COMMAND fault_tests ENVIRONMENT VERBENA_LINK=tcp)

verbena_test_program(bad_peer_tests
  SOURCES bad_peer_test.cpp other_user_test.cpp stopped_writer_test.cpp
  USES verbena_base verbena_device)
verbena_test(device.bad_peers COMMAND bad_peer_tests)
verbena_python_test(device.library test_library.py)
