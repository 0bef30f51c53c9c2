#include "usage.h"

#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { PASSING_DESCRIPTORS = 2, PASSING_MAPPINGS = 32 };

size_t count_entries(const char *folder)
{
    DIR *entries = opendir(folder);
    REQUIRE(entries, "cannot list %s", folder);
    size_t count = 0;
    for (const struct dirent *entry; (entry = readdir(entries));)
        count += entry->d_name[0] != '.';
    closedir(entries);
    return count;
}

/* Counts the lines that have `word`, and gives the number after it in the last. */
static size_t scan(const char *path, const char *word, size_t *number)
{
    FILE *file = fopen(path, "r");
    REQUIRE(file, "cannot read %s", path);
    size_t count = 0;
    for (char line[1024]; fgets(line, sizeof line, file);) {
        const char *found = strstr(line, word);
        count += found != NULL;
        if (found && number)
            *number = strtoull(found + strlen(word), NULL, 10);
    }
    fclose(file);
    return count;
}

struct usage usage_now(void)
{
    struct mallinfo2 heap = mallinfo2();
    size_t resident_kib = 0;
    scan("/proc/self/status", "VmRSS:", &resident_kib);
    return (struct usage){.descriptors = count_entries("/proc/self/fd"),
                          .threads = count_entries("/proc/self/task"),
                          .mappings = scan("/proc/self/maps", "\n", NULL),
                          .shared_mappings = scan("/proc/self/maps", "/memfd:", NULL),
                          .resident = resident_kib * KIB,
                          .heap = heap.uordblks + heap.hblkhd};
}

double cpu_seconds(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

void usage_require_flat(const struct usage *before, size_t slack)
{
    struct usage now = usage_now();
    REQUIRE(now.descriptors <= before->descriptors + PASSING_DESCRIPTORS && now.threads <= before->threads &&
                now.mappings <= before->mappings + PASSING_MAPPINGS && now.heap <= before->heap + slack &&
                now.resident <= before->resident + slack,
            "descriptors went from %zu to %zu, threads from %zu to %zu, mappings from %zu to %zu, the heap from %zu to "
            "%zu KiB and resident memory from %zu to %zu KiB",
            before->descriptors, now.descriptors, before->threads, now.threads, before->mappings, now.mappings,
            before->heap / KIB, now.heap / KIB, before->resident / KIB, now.resident / KIB);
}

void usage_require_released(const struct usage *before)
{
    /* A thread that has been joined is listed for a moment longer. */
    for (int tries = 0; tries < 30000 && count_entries("/proc/self/task") > before->threads; tries++)
        usleep(1000);
    struct usage now = usage_now();
    REQUIRE(now.descriptors == before->descriptors && now.threads == before->threads &&
                now.shared_mappings == before->shared_mappings,
            "descriptors went from %zu to %zu, threads from %zu to %zu and shared mappings from %zu to %zu",
            before->descriptors, now.descriptors, before->threads, now.threads, before->shared_mappings,
            now.shared_mappings);
}
