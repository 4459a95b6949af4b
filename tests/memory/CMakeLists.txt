verbena_test_program(memory_tests SOURCES pages_test.cpp tracker_test.cpp USES verbena_memory)
verbena_test(memory COMMAND memory_tests)
