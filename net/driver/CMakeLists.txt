target_sources(lmnet_objects PRIVATE secret.c)
