add_executable(example-blocks blocks.c)
target_link_libraries(example-blocks PRIVATE lmngr::lmngr)

if(LMNGR_WITH_VERBS)
  add_executable(example-rdma-write rdma_write.c link.c)
  target_link_libraries(example-rdma-write PRIVATE lmngr::lmngr PkgConfig::VERBS)
endif()

if(LMNGR_WITH_URING)
  add_executable(example-file-copy file_copy.c)
  target_link_libraries(example-file-copy PRIVATE lmngr::lmngr PkgConfig::URING)
endif()
