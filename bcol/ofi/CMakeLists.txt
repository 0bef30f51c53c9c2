target_sources(lmcoll_objects PRIVATE endpoint.c library.c lifeline.c link.c liveness.c packet.c provider.c thread.c)
target_compile_definitions(lmcoll_objects PRIVATE BCOL_HAS_OFI)
# Only the headers: library.c loads libfabric when a team first needs it.
target_include_directories(lmcoll_objects SYSTEM PRIVATE ${FABRIC_INCLUDE_DIRS})
