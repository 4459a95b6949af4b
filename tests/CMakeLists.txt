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
  list(APPEND test_ENVIRONMENT RC_PARAMS=seed=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600 ENVIRONMENT "${test_ENVIRONMENT}")
endfunction()

foreach(layer base device rdma memory migration cli)
  add_subdirectory(${layer})
endforeach()
