target_sources(lmnet_objects PRIVATE agent.c copier.c copy.c gates.c memory.c owner.c peers.c queues.c regions.c remotes.c
                                     requests.c slices.c table.c)
