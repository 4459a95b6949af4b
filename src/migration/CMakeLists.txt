verbena_layer(migration
  SOURCES arguments.cpp convergence.cpp dialer.cpp door.cpp handover.cpp inflow.cpp lanes.cpp
    messages.cpp meter.cpp offer_maker.cpp outflow.cpp precopy.cpp receive.cpp send.cpp session.cpp
    text.cpp
  USES verbena_memory verbena_rdma)
add_library(verbena::verbena ALIAS verbena_migration)
