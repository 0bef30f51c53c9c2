#include "sandbox.h"

#include "cases.h"
#include <linux/filter.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { MOST_CALLS = 32 };

int sandbox_filter(const int *calls, size_t count, uint32_t listed, uint32_t others, unsigned flags)
{
    REQUIRE(count <= MOST_CALLS, "too many calls for a filter");
    struct sock_filter code[MOST_CALLS + 3] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    for (size_t i = 0; i < count; i++)
        code[1 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, (uint32_t)calls[i], (uint8_t)(count - i), 0);
    code[count + 1] = (struct sock_filter)BPF_STMT(BPF_RET, others);
    code[count + 2] = (struct sock_filter)BPF_STMT(BPF_RET, listed);
    const struct sock_fprog program = {(unsigned short)(count + 3), code};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    long result = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    REQUIRE(result >= 0, "seccomp failed: %m");
    return (int)result;
}

bool write_file(const char *path, const char *format, ...)
{
    FILE *file = fopen(path, "w");
    if (!file)
        return false;
    va_list args;
    va_start(args, format);
    vfprintf(file, format, args);
    va_end(args);
    return fclose(file) == 0;
}

void sandbox_unshare(int namespaces)
{
    unsigned user = geteuid(), group = getegid();
    if (unshare(namespaces) != 0 &&
        (unshare(CLONE_NEWUSER | namespaces) != 0 || !write_file("/proc/self/uid_map", "0 %u 1", user) ||
         !write_file("/proc/self/setgroups", "deny") || !write_file("/proc/self/gid_map", "0 %u 1", group)))
        skip_case("this process may not make namespaces");
}

void sandbox_limit(unsigned resource, size_t limit)
{
    struct rlimit limits;
    getrlimit(resource, &limits);
    limits.rlim_cur = limit;
    REQUIRE(setrlimit(resource, &limits) == 0, "cannot set limit %u to %zu: %m", resource, limit);
}
