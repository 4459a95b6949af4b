verbena_test_program(cli_tests SOURCES units_test.cpp USES verbena_cli)
verbena_test(cli COMMAND cli_tests)

add_executable(foreign_sender foreign_sender.cpp)
set_target_properties(foreign_sender PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(foreign_sender PRIVATE verbena_migration)

# Debian's Python modules are visible only to Debian's Python.
find_program(VERBENA_PYTHON python3 HINTS /usr/bin REQUIRED)
set(environment VERBENA_BUILD=${PROJECT_BINARY_DIR} PYTHONDONTWRITEBYTECODE=1)
if(VERBENA_SANITIZE MATCHES "(a)ddress|(t)hread")
  execute_process(
    COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${CMAKE_MATCH_1}${CMAKE_MATCH_2}san.so
    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND environment VERBENA_SANITIZER_RUNTIME=${runtime})
endif()

foreach(topic usage demo transfer transfer_failures run doctor)
  verbena_test(cli_${topic} ENVIRONMENT ${environment}
    COMMAND ${VERBENA_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/test_${topic}.py)
endforeach()
