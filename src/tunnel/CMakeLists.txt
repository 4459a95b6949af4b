verbena_layer(tunnel
  SOURCES incoming_stream.cpp messages.cpp outgoing_stream.cpp ring_buffer.cpp sockets.cpp stream.cpp
    stream_receiver.cpp stream_sender.cpp traffic.cpp tunnel.cpp
  USES verbena_compression verbena_session verbena_stats)
