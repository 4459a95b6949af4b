verbena_test_program(tunnel_tests SOURCES bad_peer_test.cpp ring_test.cpp USES verbena_tunnel verbena_api)
add_dependencies(tunnel_tests verbena_device)
verbena_test(tunnel COMMAND tunnel_tests)
