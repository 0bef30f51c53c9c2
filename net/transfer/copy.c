#include "net/transfer/copy.h"

#include "net/transfer/wire.h"
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <emmintrin.h>

/* glibc registers each thread for restartable sequences since 2.35. */
extern const ptrdiff_t __rseq_offset __attribute__((weak));
extern const unsigned __rseq_size __attribute__((weak));

enum { RSEQ_CS_OFFSET = 8, SHORTEST_STREAMED = 512, LONGEST_FETCHED_AHEAD = 4096 };

bool lmi_copies_restart(void)
{
    return &__rseq_size && __rseq_size > 0;
}

/* Where the kernel looks for this thread's sequence. */
static uint64_t *sequence_slot(uint64_t *unused)
{
    char *thread;
    __asm__("mov %%fs:0, %0" : "=r"(thread));
    return lmi_copies_restart() ? (uint64_t *)(void *)(thread + __rseq_offset + RSEQ_CS_OFFSET) : unused;
}

/* Begins a sequence that ends at label 2, and leaves for label 5 if the gate has been revoked. The kernel sends a
 * thread that is interrupted inside it back to label 3, with its registers as they were. That label must follow the
 * signature that glibc registers, which is written as part of an undefined instruction. */
#define BEGIN_SEQUENCE                                                                                                 \
    ".pushsection .data.rel.ro, \"aw\"\n"                                                                              \
    ".balign 32\n"                                                                                                     \
    "9: .quad 0, 1f, 2f - 1f, 3f\n"                                                                                    \
    ".popsection\n"                                                                                                    \
    "jmp 3f\n"                                                                                                         \
    ".byte 0x0f, 0xb9, 0x3d\n"                                                                                         \
    ".long 0x53053053\n"                                                                                               \
    "3: lea 9b(%%rip), %%r11\n"                                                                                        \
    "mov %%r11, (%[sequence])\n"                                                                                       \
    "1: cmp %[generation], 4(%[gate])\n"                                                                               \
    "jne 5f\n"

/* Copies `lines` cache lines with streaming stores, prefetching `ahead` of its loads, and then `bytes` ordinarily.
 * After a restart a line may be copied twice, so one register alone counts them. */
static inline bool copy_unless_revoked(const struct copy *copy, uint64_t *sequence, char *out, const char *in,
                                       size_t lines, size_t bytes, ptrdiff_t ahead)
{
    ptrdiff_t at = -(ptrdiff_t)(lines * LMI_CACHE_LINE);
    bool is_done = false;
    out -= at;
    in -= at;
    __asm__ volatile(BEGIN_SEQUENCE "4: test %[at], %[at]\n"
                                    "jz 6f\n"
                                    "prefetcht0 (%[ahead], %[at])\n"
                                    "movdqu (%[in], %[at]), %%xmm0\n"
                                    "movdqu 16(%[in], %[at]), %%xmm1\n"
                                    "movdqu 32(%[in], %[at]), %%xmm2\n"
                                    "movdqu 48(%[in], %[at]), %%xmm3\n"
                                    "movntdq %%xmm0, (%[out], %[at])\n"
                                    "movntdq %%xmm1, 16(%[out], %[at])\n"
                                    "movntdq %%xmm2, 32(%[out], %[at])\n"
                                    "movntdq %%xmm3, 48(%[out], %[at])\n"
                                    "add $64, %[at]\n"
                                    "jmp 4b\n"
                                    "6: jrcxz 2f\n"
                                    "rep movsb\n"
                                    "2: movb $1, %[is_done]\n"
                                    "5: movq $0, (%[sequence])\n"
                     : [at] "+&r"(at), [out] "+&D"(out), [in] "+&S"(in), "+&c"(bytes), [is_done] "+&r"(is_done)
                     : [sequence] "r"(sequence), [gate] "r"(copy->gate), [generation] "r"(copy->generation),
                       [ahead] "r"((uintptr_t)in + (uintptr_t)ahead)
                     : "r11", "xmm0", "xmm1", "xmm2", "xmm3", "cc", "memory");
    return is_done;
}

static bool copy_block(const struct copy *copy, char *out, const char *in, size_t len, const char *next_in)
{
    uint64_t unused, *sequence = sequence_slot(&unused);
    if (!copy->streams || len < SHORTEST_STREAMED)
        return copy_unless_revoked(copy, sequence, out, in, 0, len, 0);
    size_t head = -(uintptr_t)out % LMI_CACHE_LINE, rest = len - head;
    /* The processor's own prefetching cannot guess the next block, and a short one ends before that has caught up. */
    ptrdiff_t ahead = len <= LONGEST_FETCHED_AHEAD ? (ptrdiff_t)((uintptr_t)next_in - (uintptr_t)in) : 0;
    return (head == 0 || copy_unless_revoked(copy, sequence, out, in, 0, head, 0)) &&
           copy_unless_revoked(copy, sequence, out + head, in + head, rest / LMI_CACHE_LINE, rest % LMI_CACHE_LINE,
                               ahead);
}

/* The system call is the sequence's last instruction, so a thread has either yet to look at the gate or made the call.
 */
static long call_unless_revoked(const struct copy *copy, long number, pid_t owner, const struct iovec *local,
                                const struct iovec *remote)
{
    uint64_t unused, *sequence = sequence_slot(&unused);
    /* A sanitizer makes a call of each load, which would overwrite the registers below. */
    size_t count = copy->count;
    _Atomic uint64_t *gate = copy->gate;
    uint32_t generation = copy->generation;
    register const struct iovec *fourth __asm__("r10") = remote;
    register size_t fifth __asm__("r8") = count;
    register unsigned long flags __asm__("r9") = 0;
    __asm__ volatile(BEGIN_SEQUENCE "syscall\n"
                                    "2: jmp 6f\n"
                                    "5: mov %[revoked], %%rax\n"
                                    "6: movq $0, (%[sequence])\n"
                     : "+&a"(number)
                     : "D"((long)owner), "S"(local), "d"(count), "r"(fourth), "r"(fifth),
                       "r"(flags), [sequence] "r"(sequence), [gate] "r"(gate), [generation] "r"(generation),
                       [revoked] "i"(-ECANCELED)
                     : "rcx", "r11", "cc", "memory");
    errno = number < 0 ? (int)-number : errno;
    return number;
}

/* Streaming stores are not ordered with the release that leaves the gate. */
static void drain_stores(void)
{
    _mm_sfence();
}

#else

bool lmi_copies_restart(void)
{
    return false;
}

static bool copy_block(const struct copy *copy, char *out, const char *in, size_t len, const char *next_in)
{
    __builtin_prefetch(next_in);
    bool is_open = gate_is_open(copy->gate, copy->generation);
    if (is_open)
        memcpy(out, in, len);
    return is_open;
}

static long call_unless_revoked(const struct copy *copy, long number, pid_t owner, const struct iovec *local,
                                const struct iovec *remote)
{
    return syscall(number, owner, local, copy->count, remote, copy->count, 0UL);
}

static void drain_stores(void)
{
}

#endif

static char *side_of(const struct copy *copy, size_t block, bool remote)
{
    return remote ? (char *)copy->remote + copy->blocks[block].remote : copy->local + copy->blocks[block].local;
}

bool lmi_copy_mapped(const struct copy *copy)
{
    bool is_open = true;
    for (size_t i = 0; is_open && i < copy->count; i++)
        is_open = copy_block(copy, side_of(copy, i, copy->writes), side_of(copy, i, !copy->writes), copy->blocks[i].len,
                             side_of(copy, lmi_min(i + 1, copy->count - 1), !copy->writes));
    drain_stores();
    return is_open;
}

bool lmi_copy_single(const struct copy *copy, pid_t owner)
{
    struct iovec local[SLICE_BLOCKS], remote[SLICE_BLOCKS];
    size_t len = 0;
    for (size_t i = 0; i < copy->count; i++) {
        local[i] = (struct iovec){side_of(copy, i, false), copy->blocks[i].len};
        remote[i] = (struct iovec){side_of(copy, i, true), copy->blocks[i].len};
        len += copy->blocks[i].len;
    }
    errno = EFAULT;
    return call_unless_revoked(copy, copy->writes ? SYS_process_vm_writev : SYS_process_vm_readv, owner, local,
                               remote) == (long)len;
}
