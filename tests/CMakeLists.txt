find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)

# verbena_test_program(NAME SOURCES file... [USES target...]) makes tests/NAME in the build tree.
# The sources are compiled as one unit: parsing GoogleTest again for each would dominate CI.
function(verbena_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "SOURCES;USES")
  add_executable(${name} ${test_SOURCES})
  set_target_properties(${name} PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(${name} PRIVATE -O0)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${test_USES} GTest::gmock GTest::gtest_main rapidcheck)
endfunction()

# verbena_test(NAME COMMAND word... [ENVIRONMENT NAME=value...]) runs a command as a test.
function(verbena_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME ${name} COMMAND ${test_COMMAND})
  # GCC 12's LeakSanitizer misreads where glibc keeps a loaded library's thread-local storage.
  list(APPEND test_ENVIRONMENT RC_PARAMS=seed=1 LSAN_OPTIONS=intercept_tls_get_addr=0)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT "${test_ENVIRONMENT}")
endfunction()

# Debian's Python modules are visible only to Debian's Python.
find_program(VERBENA_PYTHON python3 HINTS /usr/bin REQUIRED)
set(python_environment VERBENA_BUILD=${PROJECT_BINARY_DIR} PYTHONDONTWRITEBYTECODE=1)
if(VERBENA_SANITIZE MATCHES "(a)ddress|(t)hread")
  execute_process(
    COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=lib${CMAKE_MATCH_1}${CMAKE_MATCH_2}san.so
    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND python_environment VERBENA_SANITIZER_RUNTIME=${runtime})
endif()

# verbena_python_test(NAME FILE) runs a pytest file as a test.
function(verbena_python_test name file)
  verbena_test(${name} ENVIRONMENT ${python_environment}
    COMMAND ${VERBENA_PYTHON} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/${file})
endfunction()

foreach(layer base device rdma memory session migration qemu tunnel api cli fuzz package)
  add_subdirectory(${layer})
endforeach()
