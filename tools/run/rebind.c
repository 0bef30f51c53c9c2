/* A preloaded library's symbols are found by everybody, also by those who would have found another's or none. This
 * gives such callers what they would have had: NULL for a weak reference with no MPI behind it, and its own functions
 * for a module that links a serial stand-in for MPI. A program that simply uses one MPI is not changed. */
#include "lmngr/core/base.h"
#include "tools/run/select.h"
#include <dlfcn.h>
#include <errno.h>
#include <string.h>

static bool leads_to_us(const struct reference *reference, const struct object *self)
{
    const char *name = reference->name;
    if (!object_names_mpi(name))
        return false;
    void *target;
    memcpy(&target, reference->slot, sizeof target);
    if (reference->may_be_lazy && object_holds(reference->object, target))
        target = dlsym(RTLD_DEFAULT, name);
    return object_holds(self, target);
}

/* What the object's own libraries offer. *is_serial says that they include no real MPI. */
static void *find_locally(const struct object *object, const char *name, bool *is_serial)
{
    void *scope = *object->path ? dlopen(object->path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (!scope)
        return NULL;
    void *address = dlsym(scope, name);
    *is_serial = !dlsym(scope, RUN_REAL_MPI);
    dlclose(scope);
    return address;
}

/* A library also sees the libraries of whichever module needs it, and only the dynamic linker knows those. */
static bool may_find_elsewhere(const struct reference *reference, const struct object *self)
{
    return any_object(object_needs, basename(reference->object->path), self) &&
           any_object(object_defines, reference->name, self);
}

static bool rebind(const struct reference *reference, const void *self)
{
    if (!leads_to_us(reference, self) || dlsym(RTLD_NEXT, reference->name))
        return false;
    bool is_serial = false;
    void *local = find_locally(reference->object, reference->name, &is_serial);
    if (local ? is_serial : reference->is_weak && !may_find_elsewhere(reference, self))
        object_overwrite(reference->object, reference->slot, local);
    dlerror();
    return false;
}

/* So that dlsym() gives the truth too. */
static void withdraw_what_others_lack(const struct object *self)
{
    for (const char *const *name = select_symbols; *name; name++)
        if (object_defines(self, *name) && !any_object(object_defines, *name, self))
            object_withdraw(self, *name);
}

/* Whether it is now certain which MPI functions the process will have. */
static bool settles_the_mpi(const struct object *object, const struct object *self)
{
    if (object->dynamic == self->dynamic)
        return any_object(object_refers_to, "dlsym", self) && !any_object(object_refers_to, "dlopen", self);
    return select_is_host(object);
}

/* glibc's start-up code, which is in the program and in every library, calls this if it exists (for gprof): after
 * relocation, and before that object's constructors. So we see each one without standing in for dlopen(). */
LMI_SHARED void __gmon_start__(void)
{
    int saved_errno = errno;
    struct object self, object;
    if (object_holding(select_symbols, &self) && object_holding(__builtin_return_address(0), &object)) {
        object_find_reference(&object, rebind, &self);
        if (settles_the_mpi(&object, &self))
            withdraw_what_others_lack(&self);
    }
    errno = saved_errno;
}
