lmngr_add_objects(lmnet)
# lmnet.map says what is exported: the public calls, and the net_ functions for lmngr's own libraries.
set_target_properties(lmnet_objects PROPERTIES C_VISIBILITY_PRESET default)
target_compile_options(lmnet_objects PRIVATE -fno-plt -fno-semantic-interposition)
lmngr_add_subdirectories()
lmngr_add_library(lmnet lmngr)
target_link_options(lmnet PRIVATE LINKER:-Bsymbolic-functions)
