target_sources(lmnet_objects PRIVATE mappings.c single_copy.c)
