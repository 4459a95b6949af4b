# What users install has no sanitizer in it.
if(NOT VERBENA_SANITIZE)
  foreach(topic surface examples docs)
    verbena_python_test(package_${topic} test_${topic}.py)
  endforeach()
endif()
