/* The program and its libraries, as the dynamic linker has mapped them. Nothing here opens a library, so it is safe
 * while some are still to run their constructors. */
#ifndef HOSTS_PMPI_OBJECT_H
#define HOSTS_PMPI_OBJECT_H

#include <link.h>
#include <stdbool.h>
#include <string.h>

struct object {
    const char *path; /* empty for the program */
    uintptr_t base;
    const Elf64_Phdr *segments;
    size_t segment_count;
    const Elf64_Dyn *dynamic;
};

/* A word of an object that the dynamic linker fills with the address of a symbol. */
struct reference {
    const struct object *object;
    const char *name;
    void **slot;
    bool is_weak;
    bool may_be_lazy; /* filled at the first call, until which it points into its own object */
};

typedef bool object_test(const struct object *object, const char *name);
typedef bool reference_test(const struct reference *reference, const void *arg);

bool object_holding(const void *address, struct object *object);
bool object_holds(const struct object *object, const void *address);

/* The object's own definition of a symbol, or NULL. */
Elf64_Sym *object_symbol(const struct object *object, const char *name);

object_test object_defines, object_refers_to, object_needs;

/* Whether any loaded object but `except` passes the test. */
bool any_object(object_test *test, const char *name, const struct object *except);

/* Tries the object's references in turn, until one passes the test. */
bool object_find_reference(const struct object *object, reference_test *test, const void *arg);

/* Stores a word, though the dynamic linker may have made it read-only. Code is never changed. */
void object_overwrite(const struct object *object, void *word, const void *value);

/* Hides the object's definition of a symbol from later look-ups. Its symbol table must not share a page with code. */
void object_withdraw(const struct object *object, const char *name);

static inline bool object_names_mpi(const char *symbol)
{
    return strncmp(symbol + (symbol[0] == 'P'), "MPI", 3) == 0;
}

#endif
