target_sources(lmnet_objects PRIVATE agent.c calls.c detector.c handshake.c networks.c peers.c progress.c thread.c)
