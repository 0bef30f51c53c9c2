file(GLOB sources CONFIGURE_DEPENDS *.c)
pkg_check_modules(UCS QUIET IMPORTED_TARGET ucx-ucs<1.14)
if(NOT UCS_FOUND)
  list(FILTER sources EXCLUDE REGEX "_ucx\\.c$")
endif()

add_executable(lmngr-bench ${sources})
target_link_libraries(lmngr-bench PRIVATE lmngr Threads::Threads $<TARGET_NAME_IF_EXISTS:PkgConfig::UCS>
                                          $<TARGET_NAME_IF_EXISTS:PkgConfig::URING>)
target_compile_definitions(lmngr-bench PRIVATE BENCH_WITH_UCX=$<BOOL:${UCS_FOUND}>)
