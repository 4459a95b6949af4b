# These link the shared library, as users do.
verbena_test_program(api_tests SOURCES c_test.cpp event_loop_test.cpp USES verbena::verbena)
verbena_test(api COMMAND api_tests)
