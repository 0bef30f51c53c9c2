if(LMNGR_WITH_VERBS)
  target_sources(lmnet_objects PRIVATE choose.c memory.c rails.c verbs.c)
  # Only the headers: lmngr loads libibverbs when an agent finds a device.
  target_include_directories(lmnet_objects SYSTEM PRIVATE ${VERBS_INCLUDE_DIRS})
endif()
