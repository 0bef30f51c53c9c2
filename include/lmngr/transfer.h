/* One-sided transfers: put and get batches of blocks in another process's memory. Link with lmngr-transfer.
 *
 * The owner of some memory makes it a region, and sends its agent's address and the region's descriptor by any means.
 * Another agent connects to that address, opens the descriptor, and moves blocks. The owner's program makes no call.
 *
 * Any thread may make any call, but nothing may race with the call that frees the object that it uses. Free every
 * handle, in any order: a handle outlives its agent, and then gives LMNGR_ERR_STATE. So does one in a forked child. */
#ifndef LMNGR_TRANSFER_H
#define LMNGR_TRANSFER_H

#include <lmngr/lmngr.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lmngr_agent lmngr_agent;
typedef struct lmngr_peer lmngr_peer;
/** A region of this process, and a region of a peer. */
typedef struct lmngr_local lmngr_local;
typedef struct lmngr_remote lmngr_remote;
/** The request for one put, get or notification. */
typedef struct lmngr_transfer lmngr_transfer;

/** Blocks in one batch, and unfinished transfers to one peer. */
#define LMNGR_MAX_BLOCKS 16777216
#define LMNGR_MAX_TRANSFERS 65536
/** Bytes in one notification. A peer may leave 16 MiB of them unread, in which each counts as at least 256 bytes. */
#define LMNGR_MAX_NOTIFICATION 65536

/* ---- Agents ---- */

typedef struct lmngr_agent_params {
    size_t struct_size;
    /** Silence of a peer after which a transfer that waits for it fails. 0 follows LMNGR_TIMEOUT, or else is 30 s. */
    uint64_t timeout_ms;
} lmngr_agent_params;

/** Starts to listen on the transports that LMNGR_TRANSPORTS allows. NULL params mean the defaults. */
LMNGR_API lmngr_status lmngr_agent_create(const lmngr_agent_params *params, lmngr_agent **agent);

/** Cancels the agent's transfers, revokes its regions, disconnects its peers, and frees the handle.
 *  @retval LMNGR_ERR_TIMEOUT All that is done, except that a region is as after a failed lmngr_local_revoke(). */
LMNGR_API lmngr_status lmngr_agent_close(lmngr_agent *agent);

/** Bytes that last as long as the handle. They are a secret: whoever has them can connect. */
LMNGR_API const void *lmngr_agent_address(const lmngr_agent *agent, size_t *len);

/* ---- Regions of this process ---- */

enum {
    /** Peers may write to the region. Otherwise they may only read it. */
    LMNGR_WRITABLE = 1,
    /** The memory is mapped read-only, so not even this process's gets may write to it. */
    LMNGR_CONSTANT = 2
};

/** Makes a region of new, zeroed shared memory, on huge pages where it can. */
LMNGR_API lmngr_status lmngr_agent_alloc(lmngr_agent *agent, size_t len, unsigned flags, lmngr_local **local);

/** Makes a region of any mapped memory, which must stay mapped until the region has been revoked. One that lies in
 *  another region of the agent, and has no more rights, registers nothing. */
LMNGR_API lmngr_status lmngr_agent_register(lmngr_agent *agent, void *addr, size_t len, unsigned flags,
                                            lmngr_local **local);

/** The same for memory that the caller describes; its `access` is unused. With a descriptor, as of a /dev/shm segment,
 *  peers on this host map it.
 *  @retval LMNGR_ERR_UNSUPPORTED It is device memory, and the agent has no RDMA rail that takes it. */
LMNGR_API lmngr_status lmngr_agent_register_region(lmngr_agent *agent, const lmngr_region *memory, unsigned flags,
                                                   lmngr_local **local);

/** Makes a region of a whole pool, which grows with it. Block i is at offset i * lmngr_pool_info.stride. Until the
 *  region has been revoked, lmngr_trim() gives nothing back and lmngr_destroy() is refused. */
LMNGR_API lmngr_status lmngr_agent_register_pool(lmngr_agent *agent, lmngr_pool *pool, unsigned flags,
                                                 lmngr_local **local);

LMNGR_API void *lmngr_local_addr(const lmngr_local *local);
LMNGR_API size_t lmngr_local_len(lmngr_local *local);

/** Bytes that last as long as the handle, and that let a connected peer open this region and no other. */
LMNGR_API const void *lmngr_local_descriptor(const lmngr_local *local, size_t *len);

/** Ends all use of the region, and cancels this process's transfers from and to it. After success no peer reads or
 *  writes it. The memory of lmngr_agent_alloc() stays until lmngr_local_close().
 *  @retval LMNGR_ERR_TIMEOUT A peer on this host is frozen in the middle of a copy that cannot be withdrawn. It starts
 * no other. Keep the memory, and call again. */
LMNGR_API lmngr_status lmngr_local_revoke(lmngr_local *local);

/** Revokes the region and, if that succeeds, frees the handle. NULL is ignored, as by the other calls that free one. */
LMNGR_API lmngr_status lmngr_local_close(lmngr_local *local);

/* ---- Peers and their regions ---- */

/** Connects, or finds the connection that either side has made. With LMNGR_WAIT_FOREVER the agent's timeout holds.
 *  @retval LMNGR_ERR_ARG The address is damaged.
 *  @retval LMNGR_ERR_MISMATCH It is of a release that this one cannot talk to.
 *  @retval LMNGR_ERR_PEER That agent is gone or cannot be reached. */
LMNGR_API lmngr_status lmngr_agent_connect(lmngr_agent *agent, const void *address, size_t len, uint64_t timeout_ms,
                                           lmngr_peer **peer);

/** Ends one hold on the handle. The connection lasts until either agent closes. */
LMNGR_API void lmngr_peer_release(lmngr_peer *peer);

/** Its host and process, as errors name it, and the bytes of its address. Both last as long as the handle. */
LMNGR_API const char *lmngr_peer_name(const lmngr_peer *peer);
LMNGR_API const void *lmngr_peer_address(const lmngr_peer *peer, size_t *len);

/** How blocks move, fastest first. */
typedef enum lmngr_way {
    LMNGR_WAY_AUTO = 0,    /**< The first that works, and the next if that stops working. */
    LMNGR_WAY_MAPPING,     /**< This process maps the peer's shared memory, and copies. */
    LMNGR_WAY_SINGLE_COPY, /**< process_vm_readv() and process_vm_writev(). */
    LMNGR_WAY_RDMA,        /**< Remote reads and writes, striped over the rails. */
    LMNGR_WAY_MESSAGES     /**< Over verbs, libfabric or TCP, served by a thread of the peer's agent. */
} lmngr_way;

/** Asks the peer for the region. The timeout is as for lmngr_agent_connect().
 *  @retval LMNGR_ERR_ARG The descriptor is damaged, or is another agent's.
 *  @retval LMNGR_ERR_NOT_FOUND The region has been closed.
 *  @retval LMNGR_ERR_UNSUPPORTED That way does not reach it. */
LMNGR_API lmngr_status lmngr_peer_open(lmngr_peer *peer, const void *descriptor, size_t len, lmngr_way way,
                                       uint64_t timeout_ms, lmngr_remote **remote);

/** Frees the handle. Its transfers go on. */
LMNGR_API void lmngr_remote_close(lmngr_remote *remote);

typedef struct lmngr_remote_info {
    size_t struct_size;
    size_t len; /**< A pool may have grown since; blocks beyond this are checked with its owner. */
    unsigned flags;
    lmngr_way way;        /**< That of the next transfer. */
    const char *way_name; /**< "mapping", "single-copy", "rdma", or the messages' transport: "verbs", "ofi" or "tcp". */
} lmngr_remote_info;

/** Set info->struct_size first. */
LMNGR_API lmngr_status lmngr_remote_query(lmngr_remote *remote, lmngr_remote_info *info);

/* ---- Transfers ---- */

/** Block i lies at local_offsets[i] in one region and at remote_offsets[i] in the other. All of it is copied. */
typedef struct lmngr_batch {
    size_t struct_size;
    lmngr_local *local;
    const uint64_t *local_offsets;
    lmngr_remote *remote;
    const uint64_t *remote_offsets;
    size_t count;
    uint64_t length;         /**< Of every block, if `lengths` is NULL. */
    const uint64_t *lengths; /**< Of each block. */
    const void *notify;      /**< Unless NULL, the peer gets these bytes once every block has been moved. */
    size_t notify_len;
} lmngr_batch;

/** Start to copy the blocks to the peer's region, or from it. Blocks move in no order, and nor do transfers: wait for
 * one before starting another that depends on it. After an error from these calls no byte has moved.
 *  @retval LMNGR_ERR_ARG A block is out of range, or its destination is read-only.
 *  @retval LMNGR_ERR_EXHAUSTED The peer has too many unfinished transfers or unread notifications. */
LMNGR_API lmngr_status lmngr_put(const lmngr_batch *batch, lmngr_transfer **transfer);
LMNGR_API lmngr_status lmngr_get(const lmngr_batch *batch, lmngr_transfer **transfer);

/** Sends a notification with no blocks. Those sent by this call arrive in order. */
LMNGR_API lmngr_status lmngr_notify(lmngr_peer *peer, const void *payload, size_t len, lmngr_transfer **transfer);

/** LMNGR_OK once the blocks have landed and the notification is in the peer's queue. LMNGR_PENDING if the time passes
 *  first; a timeout of 0 only tests. After any other status nothing touches the local blocks, but some may have moved.
 *  @retval LMNGR_ERR_NOT_FOUND The peer has closed the region.
 *  @retval LMNGR_ERR_PEER The peer has died or closed its agent.
 *  @retval LMNGR_ERR_TIMEOUT The peer has been silent for the agent's timeout. This is as a cancel.
 *  @retval LMNGR_ERR_ABORTED The transfer was cancelled. */
LMNGR_API lmngr_status lmngr_transfer_wait(lmngr_transfer *transfer, uint64_t timeout_ms);

/** Finishes the transfer now, without waiting for the peer. What is already on the network may still arrive, but
 *  before anything of a later transfer, and never in a region that has been revoked. */
LMNGR_API void lmngr_transfer_cancel(lmngr_transfer *transfer);

/** Frees the handle. An unfinished transfer goes on. */
LMNGR_API void lmngr_transfer_free(lmngr_transfer *transfer);

/* ---- Notifications and completions ---- */

typedef struct lmngr_notification {
    size_t struct_size;
    lmngr_peer *peer; /**< The sender; release it. */
    void *payload;    /**< Free it with free(). A zero byte follows it. */
    size_t len;
} lmngr_notification;

/** Takes the oldest notification, or gives LMNGR_PENDING if none comes in time. Set its struct_size first. */
LMNGR_API lmngr_status lmngr_agent_notification(lmngr_agent *agent, uint64_t timeout_ms,
                                                lmngr_notification *notification);

/** Has `tag` put in the agent's completion queue when the transfer finishes, or now if it has. Freeing the transfer
 * takes the tag out, and calling this again replaces it. */
LMNGR_API lmngr_status lmngr_transfer_report(lmngr_transfer *transfer, void *tag);

/** Takes the oldest tag from that queue, or gives LMNGR_PENDING if none comes in time. */
LMNGR_API lmngr_status lmngr_agent_completion(lmngr_agent *agent, uint64_t timeout_ms, void **tag);

/** Descriptors for poll() or epoll, each readable while its queue has something. Do not read or close them. */
LMNGR_API int lmngr_agent_notification_fd(const lmngr_agent *agent);
LMNGR_API int lmngr_agent_completion_fd(const lmngr_agent *agent);

#ifdef __cplusplus
}
#endif
#endif
