verbena_layer(crypto SOURCES cipher.cpp derive.cpp key.cpp tls.cpp
  USES verbena_base verbena_headers OpenSSL::SSL)
set_target_properties(verbena_crypto PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
