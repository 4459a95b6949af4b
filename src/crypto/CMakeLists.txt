verbena_layer(crypto SOURCES cipher.cpp derive.cpp key.cpp tls.cpp
  USES verbena_base verbena_headers OpenSSL::SSL)
