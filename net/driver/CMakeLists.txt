target_sources(lmnet_objects PRIVATE address.c driver.c secret.c)
