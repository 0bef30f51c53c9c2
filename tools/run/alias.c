/* The alias is a library of its own, made in memory, that has the name and needs the real one. It has no code. */
#include "tools/run/alias.h"

#include <dlfcn.h>
#include <elf.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

struct image {
    Elf64_Ehdr header;
    Elf64_Phdr segments[3];
    Elf64_Dyn dynamic[5];
    Elf64_Sym no_symbol;
    char soname[NAME_MAX + 1], path[PATH_MAX]; /* the string table */
};

#define AT(member) offsetof(struct image, member)

/* Ours, which suits this machine. */
extern const Elf64_Ehdr __ehdr_start __attribute__((visibility("hidden")));

static struct image image = {
    .segments = {{.p_type = PT_LOAD, .p_flags = PF_R | PF_W, .p_filesz = sizeof image, .p_memsz = sizeof image},
                 {.p_type = PT_DYNAMIC,
                  .p_flags = PF_R | PF_W,
                  .p_offset = AT(dynamic),
                  .p_vaddr = AT(dynamic),
                  .p_filesz = sizeof image.dynamic,
                  .p_memsz = sizeof image.dynamic},
                 {.p_type = PT_GNU_STACK, .p_flags = PF_R | PF_W}},
    .dynamic = {{DT_SYMTAB, {AT(no_symbol)}},
                {DT_STRTAB, {AT(soname)}},
                {DT_SONAME, {0}},
                {DT_NEEDED, {AT(path) - AT(soname)}}}};

bool alias_library(const char *soname, const char *path)
{
    image.header = __ehdr_start;
    image.header.e_phoff = AT(segments);
    image.header.e_phnum = sizeof image.segments / sizeof *image.segments;
    image.header.e_shoff = image.header.e_shnum = image.header.e_shstrndx = 0;
    image.segments[0].p_align = (size_t)getpagesize();
    snprintf(image.soname, sizeof image.soname, "%s", soname);
    snprintf(image.path, sizeof image.path, "%s", path);
    /* It stays open, so that its path never comes to mean another library. */
    int fd = memfd_create(soname, MFD_CLOEXEC);
    if (fd < 0 || write(fd, &image, sizeof image) != sizeof image)
        return false;
    /* A debugger reads this path too, and there "self" would be the debugger. */
    char file[64];
    snprintf(file, sizeof file, "/proc/%d/fd/%d", getpid(), fd);
    return dlopen(file, RTLD_NOW);
}
