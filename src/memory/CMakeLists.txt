verbena_layer(memory
  SOURCES features.cpp file.cpp holes.cpp mapping.cpp page_tables.cpp pages.cpp placer.cpp
    protection.cpp region.cpp tracker.cpp userfault.cpp zero.cpp
  USES verbena_base verbena_headers fmt::fmt)
