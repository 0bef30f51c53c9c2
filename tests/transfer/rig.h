/* An agent in this process, and targets: forked processes with an agent each, whose memory this process shares so that
 * it can check every byte. $WAY sets the options under which lmngr must choose that way by itself. */
#ifndef TRANSFER_RIG_H
#define TRANSFER_RIG_H

#include "tests/pool/support.h"
#include <lmngr/transfer.h>

enum { MEMORY = 12 * MIB, MOST_TARGETS = 16, SLOTS = 8, PATIENCE_MS = 100000 };

struct bytes {
    size_t len;
    char data[1024];
};

struct target {
    pid_t pid;
    int socket, fd;
    unsigned char *memory; /* MEMORY bytes */
    struct bytes address;
    lmngr_peer *peer;
};

struct rig {
    const char *way;
    bool is_local, is_slow;
    lmngr_agent *agent;
    lmngr_local *local; /* over `memory`, and writable */
    unsigned char *memory;
    int fd;
    struct target targets[MOST_TARGETS];
};
extern struct rig rig;

/* Forks the targets before any thread exists, and connects to the first. A timeout of 0 is the default. */
struct target *rig_start(size_t targets, uint64_t timeout_ms);
void rig_end(void);
bool way_is(const char *way);

/* Part of a target's memory or of ours, which peers can map if the way is "mapping". */
lmngr_local *make_region(lmngr_agent *agent, unsigned char *memory, int fd, size_t offset, size_t len, unsigned flags);
struct bytes descriptor_of(const lmngr_local *local);
/* Checks the way. */
lmngr_remote *open_region(lmngr_peer *peer, const struct bytes *descriptor);

void target_connect(struct target *target);
struct bytes target_register(struct target *target, size_t slot, size_t offset, size_t len, unsigned flags);
/* Both of the above and open_region(). */
lmngr_remote *target_open(struct target *target, size_t slot, size_t offset, size_t len, unsigned flags);
void target_close_region(struct target *target, size_t slot);
/* The next notification, which must come. Its last byte is the first of the target's memory at that moment. */
struct bytes target_notification(struct target *target);
/* The target puts its memory into our region until that fails, and target_await() then gives the status. */
void target_hammer(struct target *target, const lmngr_local *local);
lmngr_status target_await(struct target *target);
void target_close_agent(struct target *target);
/* Waits until it has stopped or died. */
void target_signal(struct target *target, int signal);

#define BATCH(...) (&(lmngr_batch){.struct_size = sizeof(lmngr_batch), .local = rig.local, __VA_ARGS__})
#define BLOCK(region, here, there, len)                                                                                \
    .remote = (region), .local_offsets = &(uint64_t){here}, .remote_offsets = &(uint64_t){there}, .count = 1,          \
    .length = (len)

typedef lmngr_status mover(const lmngr_batch *batch, lmngr_transfer **transfer);
lmngr_transfer *begin(mover *move, const lmngr_batch *batch);
/* Waits for it and frees it. */
lmngr_status end(lmngr_transfer *transfer);
/* The status of the start, or else of the transfer. */
lmngr_status run(mover *move, const lmngr_batch *batch);

/* Bytes below 0x80 that differ from place to place. */
void fill(unsigned char *bytes, size_t len, uint64_t seed);
bool is_all(const unsigned char *bytes, size_t len, unsigned char value);

#endif
