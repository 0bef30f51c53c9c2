/* Closed regions, cancels, and peers that stop, die, leave or are denied a system call. */
#include "tests/transfer/rig.h"
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LONG = 3 * MIB };

Test(failures, an_old_descriptor_fails_even_when_its_address_is_a_region_again)
{
    struct target *target = rig_start(1, 0);
    struct bytes old = target_register(target, 0, 0, 4096, LMNGR_WRITABLE);
    lmngr_remote *stale = open_region(target->peer, &old), *none;
    memset(rig.memory, 1, 4096);
    target_close_region(target, 0);
    lmngr_remote *fresh = target_open(target, 0, 0, 4096, LMNGR_WRITABLE);
    FAILS(LMNGR_ERR_NOT_FOUND, run(lmngr_put, BATCH(BLOCK(stale, 0, 0, 4096), .notify = "stale")), "closed the region");
    FAILS(LMNGR_ERR_NOT_FOUND, run(lmngr_get, BATCH(BLOCK(stale, 0, 0, 4096))), lmngr_peer_name(target->peer));
    GIVES(LMNGR_ERR_NOT_FOUND, lmngr_peer_open(target->peer, old.data, old.len, 0, PATIENCE_MS, &none));
    CHECK(is_all(target->memory, 4096, 0) && is_all(rig.memory, 4096, 1));
    OK(run(lmngr_put, BATCH(BLOCK(fresh, 0, 0, 4096), .notify = "new", .notify_len = 3)));
    CHECK(is_all(target->memory, 4096, 1) && target_notification(target).len == 4);
    lmngr_remote_close(stale);
    lmngr_remote_close(fresh);
    rig_end();
}

static bool can_withdraw_copies(void)
{
#if defined(__x86_64__)
    const unsigned *rseq_size = dlsym(RTLD_DEFAULT, "__rseq_size");
    return rseq_size && *rseq_size > 0;
#else
    return false;
#endif
}

/* The peer does nothing but put, so it is nearly always stopped in the middle of a copy or of a frame. */
Test(failures, no_byte_lands_after_a_close_even_from_a_peer_that_was_stopped)
{
    struct target *target = rig_start(1, getenv("GUEST") ? 3000 : 0);
    OK(lmngr_local_close(rig.local));
    memset(target->memory, 1, LONG);
    for (unsigned round = 0; round < (rig.is_slow ? 2 : 8); round++) {
        bool stops = round % 4 != 0 && (can_withdraw_copies() || !rig.is_local);
        rig.local = make_region(rig.agent, rig.memory, rig.fd, 0, LONG, LMNGR_WRITABLE);
        target_hammer(target, rig.local);
        CHECK(!rig.is_local || rig.memory[LONG - 1] == 1);
        usleep(round * 300);
        if (stops)
            target_signal(target, SIGSTOP);
        OK(lmngr_local_close(rig.local));
        memset(rig.memory, 0xaa, LONG);
        target_signal(target, SIGCONT);
        lmngr_status status = target_await(target);
        CHECK(status == LMNGR_ERR_NOT_FOUND || (way_is("rdma") && status == LMNGR_ERR_PEER));
        CHECK(is_all(rig.memory, LONG, 0xaa));
    }
    rig.local = NULL;
    rig_end();
}

/* A tracer stands for whatever freezes a copy so that it cannot be withdrawn. */
Test(failures, a_close_that_cannot_end_a_copy_says_so_and_can_be_repeated)
{
    struct target *target = rig_start(1, 300);
    lmngr_status status = LMNGR_OK;
    for (int round = 0; rig.is_local && status == LMNGR_OK; round++) {
        CHECK(round < 200);
        lmngr_local *local = make_region(rig.agent, rig.memory, rig.fd, 0, LONG, LMNGR_WRITABLE);
        target_hammer(target, local);
        usleep(2000);
        CHECK(ptrace(PTRACE_SEIZE, target->pid, NULL, NULL) == 0 &&
              ptrace(PTRACE_INTERRUPT, target->pid, NULL, NULL) == 0);
        CHECK(waitpid(target->pid, NULL, 0) == target->pid);
        status = lmngr_local_revoke(local);
        CHECK(status == LMNGR_OK ||
              (status == LMNGR_ERR_TIMEOUT && strstr(lmngr_last_error(), lmngr_peer_name(target->peer))));
        CHECK(ptrace(PTRACE_DETACH, target->pid, NULL, NULL) == 0 && target_await(target) == LMNGR_ERR_NOT_FOUND);
        OK(lmngr_local_close(local));
    }
    rig_end();
}

Test(failures, a_peer_that_dies_in_a_copy_does_not_hold_up_a_close)
{
    struct target *target = rig_start(1, 0);
    lmngr_local *local = make_region(rig.agent, rig.memory, rig.fd, 0, LONG, LMNGR_WRITABLE);
    target_hammer(target, local);
    target_signal(target, SIGKILL);
    OK(lmngr_local_close(local));
    rig_end();
}

Test(failures, a_dead_or_closed_peer_fails_only_its_own_transfers_by_name)
{
    struct target *targets = rig_start(3, 0);
    lmngr_remote *remotes[3];
    lmngr_peer *again;
    for (size_t i = 0; i < 3; i++) {
        if (i > 0)
            target_connect(&targets[i]);
        remotes[i] = target_open(&targets[i], 0, 0, LONG, LMNGR_WRITABLE);
    }
    target_signal(&targets[0], SIGSTOP);
    lmngr_transfer *doomed = begin(lmngr_put, BATCH(BLOCK(remotes[0], 0, 0, LONG), .notify = ""));
    OK(run(lmngr_put, BATCH(BLOCK(remotes[2], 0, 0, LONG), .notify = "")));
    GIVES(LMNGR_PENDING, lmngr_transfer_wait(doomed, 10));
    target_signal(&targets[0], SIGKILL);
    FAILS(LMNGR_ERR_PEER, end(doomed), lmngr_peer_name(targets[0].peer));
    target_close_agent(&targets[1]);
    for (size_t i = 0; i < 2; i++) {
        lmngr_status status = run(lmngr_get, BATCH(BLOCK(remotes[i], 0, 0, 8)));
        CHECK(status == LMNGR_ERR_PEER || (i == 1 && status == LMNGR_ERR_NOT_FOUND));
        CHECK(strstr(lmngr_last_error(), lmngr_peer_name(targets[i].peer)));
        GIVES(LMNGR_ERR_PEER,
              lmngr_agent_connect(rig.agent, targets[i].address.data, targets[i].address.len, PATIENCE_MS, &again));
    }
    OK(run(lmngr_get, BATCH(BLOCK(remotes[2], 0, 0, LONG))));
    for (size_t i = 0; i < 3; i++)
        lmngr_remote_close(remotes[i]);
    rig_end();
}

Test(failures, a_stopped_peer_times_out_and_can_be_used_when_it_resumes)
{
    struct target *target = rig_start(1, 200);
    struct bytes descriptor = target_register(target, 0, 0, LONG, LMNGR_WRITABLE);
    lmngr_remote *remote = open_region(target->peer, &descriptor), *none;
    lmngr_peer *again;
    target_signal(target, SIGSTOP);
    FAILS(LMNGR_ERR_TIMEOUT, run(lmngr_put, BATCH(BLOCK(remote, 0, 0, 4096), .notify = "")),
          lmngr_peer_name(target->peer));
    GIVES(LMNGR_ERR_TIMEOUT, lmngr_peer_open(target->peer, descriptor.data, descriptor.len, 0, 20, &none));
    target_signal(target, SIGCONT);
    OK(lmngr_agent_connect(rig.agent, target->address.data, target->address.len, PATIENCE_MS, &again));
    CHECK(again == target->peer);
    lmngr_peer_release(again);
    memset(rig.memory, 3, 4096);
    lmngr_status status;
    while ((status = run(lmngr_put, BATCH(BLOCK(remote, 0, 0, 4096)))) == LMNGR_ERR_TIMEOUT) /* on a busy machine */
        ;
    CHECK(status == LMNGR_OK && is_all(target->memory, 4096, 3));
    lmngr_remote_close(remote);
    rig_end();
}

Test(failures, a_cancel_gives_the_blocks_back_at_once_and_later_puts_land_last)
{
    struct target *target = rig_start(1, 0);
    lmngr_remote *remote = target_open(target, 0, 0, MEMORY, LMNGR_WRITABLE);
    memset(rig.memory, 1, LONG);
    target_signal(target, SIGSTOP);
    lmngr_transfer *transfers[] = {begin(lmngr_put, BATCH(BLOCK(remote, 0, 0, LONG), .notify = "")),
                                   begin(lmngr_get, BATCH(BLOCK(remote, LONG, LONG, LONG), .notify = ""))};
    for (size_t i = 0; i < 2; i++) {
        lmngr_transfer_cancel(transfers[i]);
        FAILS(LMNGR_ERR_ABORTED, lmngr_transfer_wait(transfers[i], 0), "cancelled");
        lmngr_transfer_free(transfers[i]);
    }
    memset(rig.memory, 0xee, 2 * LONG);
    memset(rig.memory + 2 * LONG, 2, MIB);
    lmngr_transfer *later = begin(lmngr_put, BATCH(BLOCK(remote, 2 * LONG, 0, MIB), .notify = ""));
    target_signal(target, SIGCONT);
    OK(end(later));
    CHECK(is_all(target->memory, MIB, 2) && !memchr(target->memory, 0xee, LONG) && is_all(rig.memory, 2 * LONG, 0xee));
    lmngr_remote_close(remote);
    rig_end();
}

Test(failures, closing_a_region_or_the_agent_cancels_its_transfers_and_the_queue_is_bounded)
{
    struct target *target = rig_start(1, 0);
    lmngr_remote *remote = target_open(target, 0, 0, LONG, LMNGR_WRITABLE);
    lmngr_transfer *transfer, *last = NULL;
    target_signal(target, SIGSTOP);
    transfer = begin(lmngr_get, BATCH(BLOCK(remote, 0, 0, 4096), .notify = ""));
    OK(lmngr_local_revoke(rig.local));
    FAILS(LMNGR_ERR_ABORTED, end(transfer), "region was closed");
    FAILS(LMNGR_ERR_STATE, run(lmngr_get, BATCH(BLOCK(remote, 0, 0, 1))), "closed");
    size_t count = 0;
    for (; (count < 100 || !rig.is_slow) && lmngr_notify(target->peer, "", 0, &transfer) == LMNGR_OK; count++) {
        lmngr_transfer_free(last);
        last = transfer;
    }
    CHECK(rig.is_slow || (count >= LMNGR_MAX_TRANSFERS - 1 && count <= LMNGR_MAX_TRANSFERS));
    OK(lmngr_agent_close(rig.agent));
    rig.agent = NULL;
    FAILS(LMNGR_ERR_ABORTED, end(last), "agent was closed");
    FAILS(LMNGR_ERR_STATE, run(lmngr_get, BATCH(BLOCK(remote, 0, 0, 1))), "agent is closed");
    lmngr_remote_close(remote);
    rig_end();
}

/* As a container's filter does, on every thread. */
static void deny_single_copy(void)
{
    struct sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
                                 BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_readv, 2, 0),
                                 BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_process_vm_writev, 1, 0),
                                 BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW), BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM)};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
                  &(struct sock_fprog){LMI_COUNT(code), code}) == 0);
}

Test(failures, a_denied_system_call_leaves_the_blocks_to_the_next_way)
{
    struct target *target = rig_start(1, 0);
    struct bytes descriptor = target_register(target, 0, 0, LONG, LMNGR_WRITABLE);
    lmngr_remote *remotes[2] = {open_region(target->peer, &descriptor)};
    deny_single_copy();
    OK(lmngr_peer_open(target->peer, descriptor.data, descriptor.len, 0, PATIENCE_MS, &remotes[1]));
    for (size_t i = 0; i < 2; i++) {
        lmngr_remote_info info = {.struct_size = sizeof info};
        fill(rig.memory, LONG, i);
        OK(run(lmngr_put, BATCH(BLOCK(remotes[i], 0, 0, LONG))));
        OK(lmngr_remote_query(remotes[i], &info));
        CHECK(memcmp(rig.memory, target->memory, LONG) == 0 && info.way != LMNGR_WAY_SINGLE_COPY);
        lmngr_remote_close(remotes[i]);
    }
    rig_end();
}

static size_t count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    size_t count = 0;
    CHECK(maps);
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, "memfd:") != NULL;
    fclose(maps);
    return count;
}

static void visit(void)
{
    lmngr_agent *agent;
    lmngr_local *local;
    lmngr_peer *us, *them;
    size_t len;
    OK(lmngr_agent_create(NULL, &agent));
    OK(lmngr_agent_alloc(agent, 4096, 0, &local));
    const void *address = lmngr_agent_address(rig.agent, &len);
    OK(lmngr_agent_connect(agent, address, len, PATIENCE_MS, &us));
    struct bytes ours = descriptor_of(rig.local), theirs = descriptor_of(local);
    lmngr_remote *remote = open_region(us, &ours), *back;
    OK(run(lmngr_put, &(lmngr_batch){sizeof(lmngr_batch), local, BLOCK(remote, 0, 0, 4096), .notify = ""}));
    lmngr_notification notification = {.struct_size = sizeof notification};
    OK(lmngr_agent_notification(rig.agent, 0, &notification));
    them = notification.peer;
    OK(lmngr_peer_open(them, theirs.data, theirs.len, 0, PATIENCE_MS, &back));
    OK(run(lmngr_get, BATCH(BLOCK(back, 0, 0, 4096))));
    OK(lmngr_agent_close(agent));
    OK(lmngr_local_close(local));
    lmngr_remote_close(remote);
    lmngr_remote_close(back);
    lmngr_peer_release(us);
    lmngr_peer_release(them);
    free(notification.payload);
}

Test(failures, a_hundred_peers_that_come_and_go_leave_nothing)
{
    struct target *targets = rig_start(8, 0);
    visit();
    size_t descriptors = count_entries("/proc/self/fd"), threads = count_entries("/proc/self/task"),
           mappings = count_mappings();
    for (int i = 0; i < (rig.is_slow ? 3 : 93); i++)
        visit();
    for (struct target *target = targets + 1; target < targets + (rig.is_slow ? 3 : 8); target++) {
        target_connect(target);
        lmngr_remote *remote = target_open(target, 0, 0, 4096, 0);
        OK(run(lmngr_get, BATCH(BLOCK(remote, 0, 0, 4096))));
        target_signal(target, SIGKILL);
        lmngr_remote_close(remote);
    }
    for (int waited_ms = 0; count_entries("/proc/self/fd") > descriptors ||
                            count_entries("/proc/self/task") > threads || count_mappings() > mappings;
         waited_ms += 10) {
        CHECK(waited_ms < PATIENCE_MS);
        usleep(10000);
    }
    rig_end();
}
