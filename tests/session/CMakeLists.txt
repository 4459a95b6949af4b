verbena_test_program(session_tests SOURCES reconnection_test.cpp versions_test.cpp
  USES verbena_session)
add_dependencies(session_tests verbena_device)
verbena_test(session COMMAND session_tests)
