verbena_layer(qemu
  SOURCES channel.cpp ending.cpp feed.cpp file_writer.cpp page_server.cpp parser.cpp peer.cpp
    ram_block.cpp ram_writer.cpp read_ahead.cpp restore.cpp save.cpp saved_guest.cpp scout.cpp
    stream.cpp window.cpp
  USES verbena_account verbena_memory verbena_rdma)
