add_library(bcol_reduce OBJECT average.c reduce.c scalar.c portable.c)
set_target_properties(bcol_reduce PROPERTIES C_VISIBILITY_PRESET hidden)
# Not every kernel has a vector form at every level, and clang warns of each that has none.
target_compile_options(bcol_reduce PRIVATE -ffp-contract=off -fno-fast-math -fopenmp-simd
                                           $<$<C_COMPILER_ID:Clang>:-Wno-pass-failed>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  target_sources(bcol_reduce PRIVATE avx2.c avx512.c)
  set_property(SOURCE avx2.c PROPERTY COMPILE_OPTIONS -mavx2 -mf16c)
  set_property(SOURCE avx512.c PROPERTY COMPILE_OPTIONS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c
                                                        -mprefer-vector-width=512)
endif()
target_sources(lmcoll_objects INTERFACE $<TARGET_OBJECTS:bcol_reduce>)
