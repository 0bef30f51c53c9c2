if(LMNGR_WITH_URING)
  add_executable(example-transfer main.c)
  target_link_libraries(example-transfer PRIVATE lmngr::lmnet PkgConfig::URING)
endif()
