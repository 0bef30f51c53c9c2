/* A drop-in serves hosts that are older and newer than its own, so it defines functions that the one at hand may lack.
 * A program that probes for one, by dlsym() or a weak reference, must not find it. */
#include "hosts/mpi/base/host.h"
#include "hosts/pmpi/object.h"
#include <dlfcn.h>
#include <string.h>

static struct object self;

static bool forget_if_withdrawn(const struct reference *reference, const void *unused)
{
    (void)unused;
    if (!reference->is_weak || reference->may_be_lazy || !object_names_mpi(reference->name))
        return false;
    void *target;
    memcpy(&target, reference->slot, sizeof target);
    if (object_holds(&self, target) && !object_defines(&self, reference->name))
        object_overwrite(reference->object, reference->slot, NULL);
    return false;
}

static bool forget_in(const struct object *object, const char *unused)
{
    return object_find_reference(object, forget_if_withdrawn, unused);
}

static __attribute__((constructor)) void withdraw_what_the_host_lacks(void)
{
    static const char *const names[] = {
#define SYMBOL(symbol, arity) "P" #symbol,
#include "hosts/pmpi/symbols.def"
    };
    bool any = false;
    void *_Atomic unused;
    if (!object_holding(&self, &self))
        return;
    for (size_t i = 0; i < LMI_COUNT(names); i++) {
        if (!object_defines(&self, names[i]) || dropin_host_find(names[i], &unused))
            continue;
        object_withdraw(&self, names[i]);
        object_withdraw(&self, names[i] + 1);
        any = true;
    }
    /* Where the drop-in is linked or preloaded itself, references have been bound already. */
    if (any)
        any_object(forget_in, NULL, &self);
    dlerror();
}
