verbena_test_program(migration_tests SOURCES live_test.cpp USES verbena::verbena)
