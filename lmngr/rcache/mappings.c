#include "lmngr/rcache/mappings.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* PROCMAP_QUERY of Linux 6.11, which older headers lack. */
struct map_query {
    uint64_t size, query_flags, address;
    uint64_t start, end, flags, page_size, offset, inode;
    uint32_t major, minor;
    uint64_t unused[3];
};
#define MAP_QUERY _IOWR('f', 17, struct map_query)
enum { QUERY_READ_WRITE = 3, QUERY_SHARED = 8, QUERY_OR_NEXT = 16, DEFAULT_MAX_MAP_COUNT = 65530 };

struct mapping {
    uintptr_t start, end;
    bool private_anonymous, accessible;
};

struct reader {
    int fd;
    bool no_query;
    size_t at, filled;
    char buffer[2048];
    char line[256]; /* a longer line loses its tail, which is a file's name */
};

static bool open_reader(struct reader *reader, const char *path)
{
    reader->fd = open(path, O_RDONLY | O_CLOEXEC);
    reader->no_query = false;
    reader->at = reader->filled = 0;
    return reader->fd >= 0;
}

/* /proc/self describes the main thread, and is empty once that has exited. */
static bool open_maps(struct reader *reader)
{
    return open_reader(reader, "/proc/thread-self/maps");
}

static bool read_line(struct reader *reader)
{
    for (size_t length = 0;;) {
        if (reader->at == reader->filled) {
            ssize_t got = read(reader->fd, reader->buffer, sizeof reader->buffer);
            if (got <= 0)
                return false;
            reader->at = 0;
            reader->filled = (size_t)got;
        }
        char next = reader->buffer[reader->at++];
        if (next == '\n') {
            reader->line[length] = '\0';
            return true;
        }
        if (length < sizeof reader->line - 1)
            reader->line[length++] = next;
    }
}

/* Reads "start-end rwxp offset major:minor inode name". Anonymous memory has device 00:00 and inode 0. */
static bool parse_mapping(const char *line, struct mapping *mapping)
{
    char *rest;
    uintptr_t start = strtoull(line, &rest, 16);
    if (*rest != '-')
        return false;
    mapping->start = start;
    mapping->end = strtoull(rest + 1, &rest, 16);
    const char *device = strlen(rest) > 6 ? strchr(rest + 6, ' ') : NULL;
    mapping->private_anonymous = device && rest[4] == 'p' && strncmp(device, " 00:00 0 ", 9) == 0;
    mapping->accessible = device && (rest[1] == 'r' || rest[2] == 'w');
    return true;
}

/* The first mapping that ends after the address, which must rise from one call to the next. */
static bool next_mapping(struct reader *maps, uintptr_t address, struct mapping *mapping)
{
    struct map_query query = {.size = sizeof query, .query_flags = QUERY_OR_NEXT, .address = address};
    if (!maps->no_query && ioctl(maps->fd, MAP_QUERY, &query) == 0) {
        bool has_file = query.inode || query.major || query.minor;
        *mapping = (struct mapping){query.start, query.end, !has_file && !(query.flags & QUERY_SHARED),
                                    query.flags & QUERY_READ_WRITE};
        return true;
    }
    maps->no_query = true;
    while (read_line(maps))
        if (parse_mapping(maps->line, mapping) && mapping->end > address)
            return true;
    return false;
}

static bool find_mapping(struct reader *maps, uintptr_t address, struct mapping *mapping)
{
    return next_mapping(maps, address, mapping) && mapping->start <= address;
}

lmngr_status lmi_check_range(const void *addr, size_t len)
{
    uintptr_t top = lmi_page_down(UINTPTR_MAX);
    if (!addr)
        return LMI_FAIL(LMNGR_ERR_ARG, "the range's address is NULL");
    if (len == 0)
        return LMI_FAIL(LMNGR_ERR_ARG, "the range at %p is empty; give at least one byte", addr);
    if ((uintptr_t)addr > top || len > top - (uintptr_t)addr)
        return LMI_FAIL(LMNGR_ERR_ARG, "the range of %zu bytes at %p wraps around the address space", len, addr);
    return LMNGR_OK;
}

lmngr_status lmi_check_mapped(uintptr_t start, uintptr_t end)
{
    /* MS_ASYNC does nothing but look for holes. The raw call is no cancellation point. */
    if (syscall(SYS_msync, lmi_page_down(start), end - lmi_page_down(start), MS_ASYNC) != 0 && errno == ENOMEM)
        return LMI_FAIL(LMNGR_ERR_ARG, "the range of %zu bytes at %p is not mapped, or is partly unmapped",
                        (size_t)(end - start), (void *)start);
    return LMNGR_OK;
}

bool lmi_widen_to_private_mappings(uintptr_t *start, uintptr_t *end, bool *known)
{
    struct reader maps;
    struct mapping mapping = {.end = *start, .private_anonymous = true, .accessible = true};
    *known = open_maps(&maps);
    if (!*known)
        return false;
    while (mapping.private_anonymous && mapping.accessible && mapping.end < *end &&
           (*known = find_mapping(&maps, mapping.end, &mapping)))
        *start = lmi_min(*start, mapping.start);
    close(maps.fd);
    *end = lmi_max(*end, mapping.end);
    return *known && mapping.private_anonymous && mapping.accessible;
}

uintptr_t lmi_mapping_end(uintptr_t address)
{
    struct reader maps;
    struct mapping mapping;
    if (!open_maps(&maps))
        return 0;
    bool found = find_mapping(&maps, address, &mapping);
    close(maps.fd);
    return found ? mapping.end : 0;
}

void lmi_each_private_mapping_within(uintptr_t start, uintptr_t end, void (*visit)(uintptr_t start, uintptr_t end))
{
    struct reader maps;
    struct mapping mapping = {.end = start};
    if (!open_maps(&maps))
        return;
    while (mapping.end < end && next_mapping(&maps, mapping.end, &mapping))
        if (mapping.private_anonymous && start <= mapping.start && mapping.end <= end)
            visit(mapping.start, mapping.end);
    close(maps.fd);
}

void lmi_each_watched_mapping(void (*visit)(int fd, uintptr_t start, uintptr_t end), int fd)
{
    struct reader smaps;
    struct mapping mapping = {0};
    if (!open_reader(&smaps, "/proc/thread-self/smaps"))
        return;
    while (read_line(&smaps))
        if (!parse_mapping(smaps.line, &mapping) && strncmp(smaps.line, "VmFlags:", 8) == 0 &&
            strstr(smaps.line, " uw"))
            visit(fd, mapping.start, mapping.end);
    close(smaps.fd);
}

size_t lmi_max_map_count(void)
{
    char text[32];
    return lmi_read_text("/proc/sys/vm/max_map_count", text, sizeof text) ? strtoull(text, NULL, 10)
                                                                          : DEFAULT_MAX_MAP_COUNT;
}
