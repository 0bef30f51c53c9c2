target_sources(lmngr_objects PRIVATE error.c)
