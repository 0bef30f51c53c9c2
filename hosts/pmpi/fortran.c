#include "hosts/pmpi/fortran.h"

#ifdef OPEN_MPI

#include "hosts/pmpi/export.h"
#include "hosts/pmpi/object.h"
#include <pthread.h>
#include <stdlib.h>

/* A thread needs only one, since a binding has finished with the proxy when it returns. */
static _Thread_local struct proxy {
    const void *words[96]; /* zeros are a pending request; Open MPI's has under 40 words */
    MPI_Request request;
    const void *arrays[6]; /* those of the call that the binding has allocated */
} own_proxy;

static pthread_key_t proxy_key;

/* Frees the arrays that the binding left with the proxy. lmngr read them when the call started. */
static void sweep(void *arg)
{
    struct proxy *proxy = arg;
    for (size_t word = 0; word < LMI_COUNT(proxy->words); word++) {
        bool is_array = false;
        for (size_t i = 0; proxy->words[word] && i < LMI_COUNT(proxy->arrays); i++)
            is_array |= proxy->words[word] == proxy->arrays[i];
        if (is_array)
            free((void *)proxy->words[word]);
        proxy->words[word] = NULL;
    }
}

static void make_key(void)
{
    pthread_key_create(&proxy_key, sweep);
}

static bool is_in_bindings(const void *address)
{
    enum { BITS = 6 };
    /* Answers so far: twice the address, plus 1 if it is in the bindings. */
    static _Atomic uintptr_t answers[1 << BITS];
    _Atomic uintptr_t *slot = &answers[dropin_handle_hash((uintptr_t)address, BITS)];
    uintptr_t answer = atomic_load_explicit(slot, memory_order_relaxed);
    if (answer / 2 != (uintptr_t)address) {
        struct object object;
        bool is_there = object_holding(address, &object) && object_defines(&object, "ompi_ialltoallv_f");
        atomic_store_explicit(slot, answer = (uintptr_t)address * 2 + is_there, memory_order_relaxed);
    }
    return answer % 2;
}

void dropin_fortran_shield(const struct dropin_call *call, const void *caller, MPI_Request *handle)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if ((!call->send.counts && !call->recv.counts) || !is_in_bindings(caller))
        return;
    struct proxy *proxy = &own_proxy;
    if (!proxy->request) {
        pthread_once(&once, make_key);
        pthread_setspecific(proxy_key, proxy);
    }
    sweep(proxy);
    /* Counts are copied only where an INTEGER is no int. Some bindings leave the program's own array there too. */
    bool copies = sizeof(MPI_Fint) != sizeof(int); /* NOLINT(misc-redundant-expression) */
    const void *arrays[] = {call->send.types,
                            call->recv.types,
                            copies ? call->send.counts : NULL,
                            copies ? call->send.displs : NULL,
                            copies ? call->recv.counts : NULL,
                            copies ? call->recv.displs : NULL};
    memcpy(proxy->arrays, arrays, sizeof arrays);
    proxy->request = *handle;
    *handle = (MPI_Request)proxy->words;
}

LMI_SHARED MPI_Fint PMPI_Request_c2f(MPI_Request request)
{
    return DROPIN_HOST(Request_c2f)(request == (MPI_Request)own_proxy.words ? own_proxy.request : request);
}
DROPIN_EXPORT(Request_c2f);

#endif
