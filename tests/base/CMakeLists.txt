verbena_test_program(base_tests SOURCES big_endian_test.cpp socket_address_test.cpp units_test.cpp
  USES verbena_base verbena_text)
verbena_test(base COMMAND base_tests)
