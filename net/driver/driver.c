/* Small tools that drivers share. */
#include "net/driver/driver.h"

#include <glob.h>
#include <string.h>
#include <strings.h>

size_t net_gather(char *packet, size_t room, const struct iovec *pieces, size_t count, size_t offset)
{
    size_t done = 0;
    for (size_t i = 0; i < count && done < room; i++) {
        const struct iovec *piece = &pieces[i];
        size_t skipped = lmi_min(offset, piece->iov_len), len = lmi_min(piece->iov_len - skipped, room - done);
        if (len > 0)
            memcpy(packet + done, (const char *)piece->iov_base + skipped, len);
        offset -= skipped;
        done += len;
    }
    return done;
}

size_t net_total(const struct iovec *pieces, size_t count)
{
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += pieces[i].iov_len;
    return total;
}

bool net_has_device(const char *class_name)
{
    char pattern[64];
    glob_t found;
    snprintf(pattern, sizeof pattern, "/sys/class/%s/*", class_name);
    bool has = glob(pattern, GLOB_NOSORT, NULL, &found) == 0;
    globfree(&found);
    return has;
}

unsigned net_nearest(const int *numa_nodes, unsigned count, int own_numa_node, int local_rank)
{
    unsigned near = 0;
    for (unsigned i = 0; i < count; i++)
        near += own_numa_node >= 0 && numa_nodes[i] == own_numa_node;
    if (near == 0)
        return count ? (unsigned)local_rank % count : 0;
    unsigned i = 0;
    for (unsigned turn = (unsigned)local_rank % near; numa_nodes[i] != own_numa_node || turn-- > 0;)
        i++;
    return i;
}

const char *net_nth_name(const char *list, int nth, size_t *len)
{
    static const char separators[] = ",; \t\r\n\"'";
    for (; *(list += strspn(list, separators)); list += *len) {
        *len = strcspn(list, separators);
        if (nth-- == 0)
            return list;
    }
    return NULL;
}

int net_find_name(const char *list, const char *name, size_t name_len)
{
    int place = 0;
    for (size_t len; (list = net_nth_name(list, 0, &len)); list += len, place++)
        if (name && len == name_len && strncasecmp(list, name, len) == 0)
            return place;
    return name ? -1 : place;
}
