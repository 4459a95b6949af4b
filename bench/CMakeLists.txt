add_executable(bare bare.cpp)
target_link_libraries(bare PRIVATE verbena_base)

add_executable(dirty-pages dirty_pages.cpp)
target_link_libraries(dirty-pages PRIVATE verbena_api)

set_target_properties(bare dirty-pages PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
