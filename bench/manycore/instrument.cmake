# Given as CMAKE_PROJECT_INCLUDE, it makes all of lmngr report its accesses to the model.
add_compile_options(-fsanitize=thread --param=tsan-instrument-func-entry-exit=0 -Wno-tsan -fno-builtin-memcpy
                    -fno-builtin-memmove -U__SANITIZE_THREAD__ -U_FORTIFY_SOURCE)
add_link_options(LINKER:--wrap=memcpy,--wrap=memmove,--wrap=process_vm_readv,--wrap=process_vm_writev)
link_libraries(${CMAKE_BINARY_DIR}/libmodel.so)
