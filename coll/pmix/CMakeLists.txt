target_sources(lmcoll_objects PRIVATE split.c)
if(LMNGR_WITH_PMIX)
  # Only the headers: a program's MPI may bring a libpmix of its own, so client.c loads one at its first use.
  target_sources(lmcoll_objects PRIVATE client.c team.c)
  target_include_directories(lmcoll_objects SYSTEM PRIVATE ${PMIX_INCLUDE_DIRS})
  target_compile_definitions(lmcoll_objects PRIVATE COLL_PMIX_LIBDIR="${PMIX_LIBDIR}")
else()
  target_sources(lmcoll_objects PRIVATE absent.c)
endif()
