/* What to tell someone whose registration was refused. */
#include "lmngr/nc/advice.h"

#include "lmngr/core/budget.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { READ_ONLY = 1, SHARED_READ_ONLY = 2, SHARED_FILE = 4, NO_ACCESS = 8 };

/* A line is "start-end rwxs offset device inode path". The kernel's own shared memory shows as a deleted file. */
static unsigned traits_of_line(const char *line, uintptr_t start, uintptr_t end)
{
    char *rest;
    uintptr_t from = strtoull(line, &rest, 16), to = *rest == '-' ? strtoull(rest + 1, &rest, 16) : 0;
    if (to <= start || from >= end || strlen(rest) < sizeof " rwxs")
        return 0;
    bool shared = rest[4] == 's';
    if (rest[1] != 'r' && rest[2] != 'w')
        return NO_ACCESS;
    if (rest[2] != 'w')
        return shared ? SHARED_READ_ONLY : READ_ONLY;
    return shared && !strstr(rest, " /memfd:") && !strstr(rest, " /dev/") && !strstr(rest, " /SYSV") ? SHARED_FILE : 0;
}

static unsigned traits_of(const lmngr_region *region)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return 0;
    unsigned traits = 0;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, maps) > 0;)
        traits |= traits_of_line(line, (uintptr_t)region->addr, (uintptr_t)region->addr + region->len);
    free(line);
    fclose(maps);
    return traits;
}

static const char *advise_on_mapping(const lmngr_region *region)
{
    unsigned traits = traits_of(region);
    bool writes = region->access & ~(LMNGR_ACCESS_READ | LMNGR_ACCESS_REMOTE_READ);
    if (traits & NO_ACCESS)
        return "; part of the range is mapped PROT_NONE, so leave that out";
    if (traits & (READ_ONLY | SHARED_READ_ONLY) && writes)
        return "; the mapping is read-only, so ask only for LMNGR_ACCESS_READ and LMNGR_ACCESS_REMOTE_READ, or map it "
               "MAP_PRIVATE with PROT_WRITE";
    if (traits & (READ_ONLY | SHARED_READ_ONLY))
        return "; the kernel will not pin this read-only mapping, so map it MAP_PRIVATE with PROT_WRITE, which copies "
               "the pages that are pinned, or read the file into a pool's blocks";
    if (traits & SHARED_FILE)
        return "; the kernel will not pin a shared mapping of a file on disk, or past a file's end, so map it "
               "MAP_PRIVATE, keep it in tmpfs, or use on-demand paging";
    return "";
}

/* The kernel also counts pins that the budget never saw, such as the host MPI's. */
void lmi_nc_advise(const lmngr_nc *nc, const lmngr_region *region, int error, char *advice, size_t capacity)
{
    size_t limit = (error == ENOMEM || error == EPERM) && lmi_region_cost(nc, region) ? lmi_lock_limit() : SIZE_MAX;
    advice[0] = '\0';
    if (limit != SIZE_MAX)
        snprintf(advice, capacity,
                 "; the lock limit (RLIMIT_MEMLOCK) is %zu bytes and lmngr has pinned %zu, so try raising it with "
                 "`ulimit -l`",
                 limit, lmi_budget_used());
    else if (error == EBADF && region->fd < 0)
        snprintf(advice, capacity, "; it needs memory that a descriptor backs, such as a default pool's");
    else if ((error == EFAULT || error == EOPNOTSUPP) && region->kind == LMNGR_MEMORY_HOST)
        snprintf(advice, capacity, "%s", advise_on_mapping(region));
}
