target_sources(lmnet_objects PRIVATE address.c secret.c)
