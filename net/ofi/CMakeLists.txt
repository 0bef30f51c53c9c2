if(LMNGR_WITH_FABRIC)
  target_sources(lmnet_objects PRIVATE library.c ofi.c provider.c)
  # Only the headers: library.c loads libfabric when an agent first needs it.
  target_include_directories(lmnet_objects SYSTEM PRIVATE ${FABRIC_INCLUDE_DIRS})
endif()
