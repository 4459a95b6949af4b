verbena_layer(qemu
  SOURCES format/header_prefetcher.cpp format/parser.cpp format/saved_guest.cpp format/stream.cpp
    rdma/channel.cpp rdma/peer.cpp restore/hang_up.cpp restore/page_server.cpp
    restore/ram_writer.cpp restore/rdma_transport.cpp restore/read_ahead.cpp restore/restore.cpp
    restore/return_path.cpp restore/socket_transport.cpp restore/stream_writer.cpp
    save/file_writer.cpp save/ram_block.cpp save/registration.cpp save/save.cpp
  USES verbena_stats)
