#include "tools/run/needs.h"

#include <elf.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

struct elf {
    int fd;
    Elf64_Ehdr header;
};

static int open_executable(const char *path)
{
    struct stat status;
    bool runs = stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
    return runs ? open(path, O_RDONLY | O_CLOEXEC) : -1;
}

static int open_program(const char *program)
{
    const char *folders = getenv("PATH");
    if (strchr(program, '/') || !folders)
        return open_executable(program);
    for (;;) {
        int len = (int)strcspn(folders, ":");
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%.*s%s%s", len, folders, len ? "/" : "", program);
        int fd = open_executable(path);
        if (fd >= 0 || !folders[len])
            return fd;
        folders += len + 1;
    }
}

static bool read_at(const struct elf *elf, uint64_t offset, void *out, size_t len)
{
    return pread(elf->fd, out, len, (off_t)offset) == (ssize_t)len;
}

/* The first segment of the type, or for PT_LOAD the one that holds `address`. */
static bool find_segment(const struct elf *elf, uint32_t type, uint64_t address, Elf64_Phdr *segment)
{
    for (size_t i = 0; i < elf->header.e_phnum; i++)
        if (read_at(elf, elf->header.e_phoff + i * sizeof *segment, segment, sizeof *segment) &&
            segment->p_type == type && (type != PT_LOAD || address - segment->p_vaddr < segment->p_filesz))
            return true;
    return false;
}

/* Moves *offset past the next dynamic entry with the tag, and gives its value. */
static bool next_entry(const struct elf *elf, int64_t tag, uint64_t *offset, uint64_t *value)
{
    for (Elf64_Dyn entry; read_at(elf, *offset, &entry, sizeof entry) && entry.d_tag != DT_NULL;) {
        *offset += sizeof entry;
        *value = entry.d_un.d_val;
        if (entry.d_tag == tag)
            return true;
    }
    return false;
}

static bool matches(const char *pattern, const char *name)
{
    return fnmatch(pattern, name, 0) == 0;
}

static void read_libraries(const struct elf *elf, uint64_t dynamic, struct needs *needs)
{
    uint64_t offset = dynamic, strings, name_offset;
    Elf64_Phdr segment;
    if (!next_entry(elf, DT_STRTAB, &offset, &strings) || !find_segment(elf, PT_LOAD, strings, &segment))
        return;
    strings += segment.p_offset - segment.p_vaddr;
    for (offset = dynamic; next_entry(elf, DT_NEEDED, &offset, &name_offset);) {
        char name[NAME_MAX + 1] = "";
        if (pread(elf->fd, name, sizeof name - 1, (off_t)(strings + name_offset)) < 0)
            return;
        needs->is_for_other_mpi |= matches("libmpi*.so.12", name) || matches("libmpi_abi.so*", name);
        needs->address_sanitizer |= matches("libasan.so*", name) || matches("libclang_rt.asan*", name);
    }
}

struct needs read_needs(const char *program)
{
    struct needs needs = {0};
    struct elf elf = {.fd = open_program(program)};
    if (elf.fd < 0)
        return needs;
    if (read_at(&elf, 0, &elf.header, sizeof elf.header) && memcmp(elf.header.e_ident, ELFMAG, SELFMAG) == 0 &&
        elf.header.e_ident[EI_CLASS] == ELFCLASS64) {
        Elf64_Phdr segment;
        needs.is_static = !find_segment(&elf, PT_INTERP, 0, &segment);
        if (find_segment(&elf, PT_DYNAMIC, 0, &segment))
            read_libraries(&elf, segment.p_offset, &needs);
    }
    close(elf.fd);
    return needs;
}
