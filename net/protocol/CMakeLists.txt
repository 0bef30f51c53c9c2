target_sources(lmnet_objects PRIVATE input.c loss.c output.c rma.c)
