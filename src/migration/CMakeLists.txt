verbena_layer(migration
  SOURCES arguments.cpp destination/attempt.cpp destination/fault_handler.cpp
    destination/postcopy_receiver.cpp destination/postcopy_sink.cpp destination/precopy_receiver.cpp
    destination/receive.cpp destination/received_pages.cpp protocol/bounds.cpp
    protocol/convergence.cpp protocol/handover.cpp protocol/introduction.cpp protocol/messages.cpp
    source/postcopy_sender.cpp source/precopy_rounds.cpp source/precopy_sender.cpp source/send.cpp
    source/state_sender.cpp source/switchover.cpp transfer/encoder_pool.cpp transfer/fetcher.cpp
    transfer/lane.cpp transfer/lane_pool.cpp transfer/offer_builder.cpp transfer/offer_window.cpp
    transfer/page_codec.cpp transfer/tallies.cpp
  USES verbena_compression verbena_session verbena_stats)
# The largest layer keeps two cores busy.
set_target_properties(verbena_migration PROPERTIES UNITY_BUILD_BATCH_SIZE 13)
