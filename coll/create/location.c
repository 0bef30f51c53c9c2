#include "coll/create/location.h"

#include "coll/team/hash.h"
#include "lmngr/core/options.h"
#include "lmngr/core/topology.h"
#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

/* Leaves `text` empty if the file cannot be read. */
static void read_file(const char *path, char *text, size_t room)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t len = fd < 0 ? 0 : read(fd, text, room - 1);
    text[len < 0 ? 0 : len] = '\0';
    if (fd >= 0)
        close(fd);
}

static uint64_t machine_hash(struct coll_location *location)
{
    struct utsname system = {0};
    read_file("/proc/sys/kernel/random/boot_id", system.nodename, sizeof system.nodename);
    location->is_guess = !system.nodename[0];
    if (location->is_guess)
        uname(&system);
    return coll_hash(COLL_HASH_START, system.nodename, strlen(system.nodename));
}

/* Memory is handed over by a socket, within one network namespace and one user. */
static void find_node(struct coll_location *location, uint64_t machine, const char *node_id)
{
    struct stat network = {0};
    if (stat("/proc/self/ns/net", &network) != 0)
        location->is_guess = true;
    uint64_t owner = (uint64_t)geteuid() << 32 ^ network.st_ino;
    location->node = coll_hash(coll_hash(machine, &owner, sizeof owner), node_id, strlen(node_id));
}

static void read_affinity(hwloc_bitmap_t set)
{
    cpu_set_t mask[8];
    bool known = sched_getaffinity(0, sizeof mask, mask) == 0;
    size_t count = known ? CHAR_BIT * sizeof mask : (size_t)sysconf(_SC_NPROCESSORS_ONLN);
    for (size_t cpu = 0, left = known ? (size_t)CPU_COUNT_S(sizeof mask, mask) : count; left > 0; cpu++) {
        if (!known || CPU_ISSET_S(cpu, sizeof mask, mask)) {
            hwloc_bitmap_set(set, (unsigned)cpu);
            left--;
        }
    }
}

static uint16_t domain_of(const struct lmi_domains *domains, hwloc_const_bitmap_t cpus)
{
    for (size_t i = 0; i < domains->count; i++)
        if (hwloc_bitmap_isincluded(cpus, domains->at[i].cpus))
            return (uint16_t)i;
    return LMCOLL_NO_DOMAIN;
}

static void find_domains(hwloc_const_bitmap_t cpus, uint16_t *domains)
{
    for (int i = 0; i < LMCOLL_DOMAINS; i++)
        domains[i] = LMCOLL_NO_DOMAIN;
    const struct lmi_machine *machine;
    if (lmi_machine(&machine) != LMNGR_OK)
        return;
    /* The more of them a machine has, the smaller they are. */
    const struct lmi_domains *kinds[LMCOLL_DOMAINS] = {&machine->caches, &machine->nodes, &machine->packages};
    for (int i = 1; i < LMCOLL_DOMAINS; i++) {
        for (int j = i; j > 0 && kinds[j]->count > kinds[j - 1]->count; j--) {
            const struct lmi_domains *smaller = kinds[j];
            kinds[j] = kinds[j - 1];
            kinds[j - 1] = smaller;
        }
    }
    for (int i = 0; i < LMCOLL_DOMAINS; i++)
        domains[i] = domain_of(kinds[i], cpus);
}

static lmngr_status parse_cpus(const char *text, hwloc_bitmap_t set)
{
    if (text[strspn(text, "0123456789,- ")] || !isdigit((unsigned char)text[0]) ||
        hwloc_bitmap_list_sscanf(set, text) != 0 || hwloc_bitmap_weight(set) <= 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "LMNGR_CPUS is \"%s\"; give a list such as 0-3,8", text);
    return LMNGR_OK;
}

/* Version 2 has "quota period" in cpu.max; version 1 has a file for each. */
static size_t quota_in(const char *root, const char *group, bool unified)
{
    char path[PATH_MAX + 64], quota[64], period[64];
    snprintf(path, sizeof path, "%s%s/%s", root, group, unified ? "cpu.max" : "cpu.cfs_quota_us");
    read_file(path, quota, sizeof quota);
    char *rest;
    long allowed = strtol(quota, &rest, 10);
    if (allowed <= 0)
        return SIZE_MAX;
    if (!unified) {
        snprintf(path, sizeof path, "%s%s/cpu.cfs_period_us", root, group);
        read_file(path, rest = period, sizeof period);
    }
    long each = strtol(rest, NULL, 10);
    return each > 0 ? (size_t)((allowed + each - 1) / each) : SIZE_MAX;
}

/* A quota on any ancestor binds too. In a container the root is the container's own group. */
static void lower_quota(struct coll_cpus *cpus, char *group, bool unified)
{
    const char *root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        size_t quota = quota_in(root, group, unified);
        if (quota >= cpus->quota)
            continue;
        char path[PATH_MAX + 64];
        struct stat folder = {0};
        snprintf(path, sizeof path, "%s%s", root, group);
        stat(path, &folder);
        cpus->quota = (uint16_t)quota;
        cpus->cgroup = (uint32_t)folder.st_ino;
    }
}

static void find_quota(struct coll_cpus *cpus)
{
    char groups[PATH_MAX], *rest = groups;
    read_file("/proc/self/cgroup", groups, sizeof groups);
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && (!*controllers || strcmp(controllers, "cpu") == 0 || strncmp(controllers, "cpu,", 4) == 0))
            lower_quota(cpus, line, !*controllers);
    }
}

lmngr_status coll_locate(const char *node_id, const char *cpus, struct coll_location *location, struct coll_cpus *real)
{
    hwloc_bitmap_t set = hwloc_bitmap_alloc();
    if (!set)
        return LMI_FAIL(LMNGR_ERR_NOMEM, "no memory for a set of CPUs; free some");
    uint64_t machine = machine_hash(location);
    read_affinity(set);
    *real = (struct coll_cpus){(uint32_t)machine,
                               (uint16_t)hwloc_bitmap_first(set),
                               (uint16_t)hwloc_bitmap_last(set),
                               (uint16_t)hwloc_bitmap_weight(set),
                               UINT16_MAX,
                               0};
    find_quota(real);
    find_node(location, machine, node_id ? node_id : lmi_option_text(LMI_OPT_NODE_ID));
    if (!cpus)
        cpus = lmi_option_text(LMI_OPT_CPUS);
    lmngr_status status = *cpus ? parse_cpus(cpus, set) : LMNGR_OK;
    if (status == LMNGR_OK)
        find_domains(set, location->domains);
    hwloc_bitmap_free(set);
    return status;
}
