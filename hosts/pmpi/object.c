#include "hosts/pmpi/object.h"

#include "lmngr/core/base.h"
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static const Elf64_Phdr *segment_holding(const struct object *object, uint32_t type, const void *address)
{
    for (const Elf64_Phdr *segment = object->segments; segment < object->segments + object->segment_count; segment++)
        if (segment->p_type == type && (uintptr_t)address - object->base - segment->p_vaddr < segment->p_memsz)
            return segment;
    return NULL;
}

bool object_holds(const struct object *object, const void *address)
{
    return segment_holding(object, PT_LOAD, address);
}

static struct object describe(const struct dl_phdr_info *info)
{
    static const Elf64_Dyn none = {.d_tag = DT_NULL};
    struct object object = {info->dlpi_name, info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum, &none};
    for (size_t i = 0; i < object.segment_count; i++)
        if (object.segments[i].p_type == PT_DYNAMIC)
            object.dynamic = (const Elf64_Dyn *)(object.base + object.segments[i].p_vaddr);
    return object;
}

struct search {
    const void *key;
    object_test *test;
    const struct object *except;
    struct object found;
};

static int visit(struct dl_phdr_info *info, size_t size, void *arg)
{
    (void)size;
    struct search *search = arg;
    search->found = describe(info);
    if (!search->test)
        return object_holds(&search->found, search->key);
    return search->found.dynamic != search->except->dynamic && search->test(&search->found, search->key);
}

bool object_holding(const void *address, struct object *object)
{
    struct search search = {.key = address};
    if (!dl_iterate_phdr(visit, &search))
        return false;
    *object = search.found;
    return true;
}

bool any_object(object_test *test, const char *name, const struct object *except)
{
    return dl_iterate_phdr(visit, &(struct search){.key = name, .test = test, .except = except});
}

static uintptr_t value_of(const struct object *object, int64_t tag)
{
    for (const Elf64_Dyn *entry = object->dynamic; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag)
            return entry->d_un.d_val;
    return 0;
}

/* The dynamic linker has added the base to these, unless it could not write them, as in the vDSO. */
static void *table_of(const struct object *object, int64_t tag)
{
    uintptr_t address = value_of(object, tag);
    return (void *)(address && address < object->base ? address + object->base : address);
}

/* The indices of the symbols that may have the name: from *first up to the result. */
static uint32_t candidates(const struct object *object, const char *name, uint32_t *first)
{
    const struct gnu_hash {
        uint32_t buckets, first_hashed, filter_words, filter_shift;
    } *gnu = table_of(object, DT_GNU_HASH);
    const uint32_t *classic = table_of(object, DT_HASH);
    *first = 0;
    if (!gnu || gnu->buckets == 0)
        return classic ? classic[1] : 0;
    uint32_t hash = 5381;
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + (unsigned char)*letter;
    const uint32_t *buckets = (const uint32_t *)(gnu + 1) + 2 * (size_t)gnu->filter_words;
    uint32_t last = *first = buckets[hash % gnu->buckets];
    if (last == 0)
        return 0;
    /* The lowest bit of a hash marks the end of its bucket. */
    while (!(buckets[gnu->buckets + last - gnu->first_hashed] & 1))
        last++;
    return last + 1;
}

Elf64_Sym *object_symbol(const struct object *object, const char *name)
{
    Elf64_Sym *symbols = table_of(object, DT_SYMTAB);
    const char *strings = table_of(object, DT_STRTAB);
    for (uint32_t i, end = candidates(object, name, &i); i < end; i++)
        if (symbols[i].st_shndx != SHN_UNDEF && symbols[i].st_value && strcmp(strings + symbols[i].st_name, name) == 0)
            return &symbols[i];
    return NULL;
}

bool object_defines(const struct object *object, const char *name)
{
    return object_symbol(object, name);
}

bool object_needs(const struct object *object, const char *name)
{
    const char *strings = table_of(object, DT_STRTAB);
    for (const Elf64_Dyn *entry = object->dynamic; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_NEEDED && strcmp(basename(strings + entry->d_un.d_val), name) == 0)
            return true;
    return false;
}

bool object_find_reference(const struct object *object, reference_test *test, const void *arg)
{
    const Elf64_Sym *symbols = table_of(object, DT_SYMTAB);
    const char *strings = table_of(object, DT_STRTAB);
    /* The relocations that DT_RELACOUNT counts come first, and name no symbol. */
    const struct {
        const Elf64_Rela *entries;
        size_t first, bytes;
    } tables[] = {{table_of(object, DT_RELA), value_of(object, DT_RELACOUNT), value_of(object, DT_RELASZ)},
                  {table_of(object, DT_JMPREL), 0, value_of(object, DT_PLTRELSZ)}};
    for (size_t table = 0; symbols && strings && table < LMI_COUNT(tables); table++)
        for (size_t i = tables[table].first; tables[table].entries && i < tables[table].bytes / sizeof(Elf64_Rela);
             i++) {
            const Elf64_Rela *entry = &tables[table].entries[i];
            const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(entry->r_info)];
            struct reference reference = {.object = object,
                                          .name = strings + symbol->st_name,
                                          .slot = (void **)(object->base + entry->r_offset),
                                          .is_weak = ELF64_ST_BIND(symbol->st_info) == STB_WEAK,
                                          .may_be_lazy = table == 1};
            if (test(&reference, arg))
                return true;
        }
    return false;
}

static bool has_name(const struct reference *reference, const void *name)
{
    return strcmp(reference->name, name) == 0;
}

bool object_refers_to(const struct object *object, const char *name)
{
    return object_find_reference(object, has_name, name);
}

void object_overwrite(const struct object *object, void *word, const void *value)
{
    const Elf64_Phdr *segment = segment_holding(object, PT_LOAD, word);
    if (!segment || (segment->p_flags & PF_X))
        return;
    size_t page_size = (size_t)getpagesize();
    char *page = (char *)lmi_align_down((uintptr_t)word, page_size);
    /* Of what is read-only after relocation, the dynamic linker leaves a last, partial page writable. */
    bool is_locked = !(segment->p_flags & PF_W) || segment_holding(object, PT_GNU_RELRO, page + page_size - 1);
    if (is_locked && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0)
        return;
    memcpy(word, &value, sizeof value);
    if (is_locked)
        mprotect(page, page_size, PROT_READ);
}

/* The dynamic linker passes over a symbol whose value is 0. */
void object_withdraw(const struct object *object, const char *name)
{
    Elf64_Sym *symbol = object_symbol(object, name);
    if (symbol)
        object_overwrite(object, &symbol->st_value, NULL);
}
