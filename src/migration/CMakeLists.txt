verbena_layer(migration
  SOURCES arguments.cpp backfill.cpp bounds.cpp convergence.cpp credentials.cpp dialer.cpp door.cpp
    handover.cpp holdings.cpp inflow.cpp lanes.cpp messages.cpp offer_maker.cpp opener.cpp
    outflow.cpp pager.cpp precopy.cpp receive.cpp reception.cpp sealers.cpp send.cpp session.cpp
    supplier.cpp switchover.cpp tallies.cpp
  USES verbena_account verbena_memory verbena_rdma)
# The largest layer keeps two cores busy.
set_target_properties(verbena_migration PROPERTIES UNITY_BUILD_BATCH_SIZE 13)
