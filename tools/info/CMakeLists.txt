add_executable(lmngr-info main.c features.c machine.c writer.c)
target_link_libraries(lmngr-info PRIVATE lmngr PkgConfig::HWLOC $<TARGET_NAME_IF_EXISTS:PkgConfig::VERBS>
                                         $<TARGET_NAME_IF_EXISTS:PkgConfig::URING> ${CMAKE_DL_LIBS})
