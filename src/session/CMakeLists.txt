verbena_layer(session
  SOURCES acceptor.cpp connection_group.cpp credentials.cpp incoming_session.cpp messages.cpp
    outgoing_session.cpp server.cpp session.cpp
  USES verbena_rdma verbena_text)
