set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)

add_executable(assumes_order assumes_order.cpp)
target_link_libraries(assumes_order PRIVATE ibverbs rdmacm)
