if(LMNGR_WITH_VERBS AND LMNGR_WITH_URING)
  add_executable(example-transfer main.c peer.c receiver.c sender.c ../pool/link.c)
  target_link_libraries(example-transfer PRIVATE lmngr::lmngr PkgConfig::VERBS PkgConfig::URING)
endif()
