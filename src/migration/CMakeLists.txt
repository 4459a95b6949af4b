verbena_layer(migration
  SOURCES arguments.cpp destination/fault_handler.cpp destination/postcopy_receiver.cpp
    destination/precopy_receiver.cpp destination/receive.cpp destination/received_pages.cpp
    protocol/bounds.cpp protocol/convergence.cpp protocol/handover.cpp protocol/messages.cpp
    source/postcopy_sender.cpp source/precopy_rounds.cpp source/precopy_sender.cpp source/send.cpp
    source/switchover.cpp transfer/decryptor.cpp transfer/encoder_pool.cpp transfer/lane_pool.cpp
    transfer/offer_builder.cpp transfer/tallies.cpp
  USES verbena_session verbena_stats)
# The largest layer keeps two cores busy.
set_target_properties(verbena_migration PROPERTIES UNITY_BUILD_BATCH_SIZE 13)
