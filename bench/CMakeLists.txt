add_executable(bare bare.cpp)
set_target_properties(bare PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench)
target_link_libraries(bare PRIVATE verbena_base)
