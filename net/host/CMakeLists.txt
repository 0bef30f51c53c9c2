target_sources(lmnet_objects PRIVATE host.c)
