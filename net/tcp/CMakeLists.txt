target_sources(lmnet_objects PRIVATE interfaces.c tcp.c)
