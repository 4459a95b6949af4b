add_executable(bare bare.cpp)
target_link_libraries(bare PRIVATE verbena_base)

add_executable(dirty-pages dirty_pages.cpp)
target_link_libraries(dirty-pages PRIVATE verbena_api)

add_executable(mover mover.cpp)
target_link_libraries(mover PRIVATE verbena_api)

add_executable(delay-line delay_line.cpp)
target_link_libraries(delay-line PRIVATE verbena_base)

set_target_properties(bare dirty-pages mover delay-line PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
