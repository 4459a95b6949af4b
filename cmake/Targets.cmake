# What every target of the project has in common.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Whatever a project that includes this one has set: version scripts choose what is exported, and
# speed is the point even with no build type.
set(CMAKE_CXX_VISIBILITY_PRESET default)
add_compile_options($<$<CONFIG:>:-O2>)

# The build tree has the shape of an installation, so the device is found the same way in both.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion
  -Wno-missing-field-initializers $<$<BOOL:${VERBENA_WERROR}>:-Werror>)
if(VERBENA_SANITIZE)
  add_compile_options(-fsanitize=${VERBENA_SANITIZE} -fno-sanitize-recover=all
    -fno-omit-frame-pointer)
  # UBSan opens a pipe to check a vptr, and reports a false error in the tests that use up every
  # descriptor. The enumerations of verbs hold values that are newer than the headers, or a
  # program's mistakes.
  if(VERBENA_SANITIZE MATCHES undefined)
    add_compile_options(-fno-sanitize=vptr,enum)
  endif()
  # GCC's manual says that sanitizers make this warning misfire. The plain build keeps it.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_link_options(-fsanitize=${VERBENA_SANITIZE})
endif()

# verbena_layer(NAME SOURCES file... [USES target...]) makes the library verbena_NAME.
function(verbena_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 layer "" "" "SOURCES;USES")
  add_library(verbena_${name} STATIC ${layer_SOURCES})
  target_include_directories(verbena_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(verbena_${name} PUBLIC ${layer_USES})
  # As one unit it builds in a fraction of the time.
  set_target_properties(verbena_${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# The public headers, for the layers above the verbs API.
add_library(verbena_headers INTERFACE)
target_include_directories(verbena_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(verbena_headers INTERFACE tl::expected)
