add_executable(foreign_sender foreign_sender.cpp)
set_target_properties(foreign_sender PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(foreign_sender PRIVATE verbena_api)

foreach(topic usage demo transfer transfer_failures security watching run doctor qemu faults torture
    shortages limits tunnel pipes kept_guests)
  verbena_python_test(cli_${topic} test_${topic}.py)
endforeach()
set_tests_properties(cli_demo PROPERTIES COST 100)  # The longest starts first.
add_dependencies(foreign_sender assumes_order)
