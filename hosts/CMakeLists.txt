lmngr_add_subdirectories()
