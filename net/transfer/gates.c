#include "net/transfer/gates.h"

#include "lmngr/core/process.h"
#include "lmngr/nc/nc.h"
#include "lmngr/nc/shm_link.h"
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void lmi_gates_open(struct gates *gates)
{
    const lmngr_params params = {.struct_size = sizeof params,
                                 .block_size = sizeof(struct gate_table),
                                 .list_size = 1,
                                 .alignment = lmi_page_size(),
                                 .huge_pages = LMNGR_HUGE_OFF};
    size_t offset;
    if (lmngr_nc_create_shm(&gates->shm) != LMNGR_OK || lmngr_create(&params, &gates->pool) != LMNGR_OK ||
        lmngr_append_nc(gates->pool, gates->shm) != LMNGR_OK || lmngr_alloc(gates->pool, &gates->block) != LMNGR_OK ||
        lmngr_shm_find(lmngr_block_addr(gates->block), params.block_size, &gates->key, &offset) != LMNGR_OK) {
        lmi_gates_close(gates);
        return;
    }
    gates->table = lmngr_block_addr(gates->block);
    pthread_mutexattr_t robust;
    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    int error = pthread_mutex_init(&gates->table->life, &robust);
    pthread_mutexattr_destroy(&robust);
    if (error != 0)
        lmi_gates_close(gates);
}

void lmi_gates_close(struct gates *gates)
{
    if (gates->block)
        lmngr_free(gates->block);
    if (gates->pool)
        lmngr_destroy(gates->pool);
    if (gates->shm)
        lmi_nc_abandon(gates->shm);
    free(gates->spares);
    *gates = (struct gates){0};
}

bool lmi_gate_take(struct gates *gates, uint32_t *gate, uint32_t *generation)
{
    if (!gates->table || (gates->spare_count == 0 && gates->used == MOST_GATES))
        return false;
    if (gates->spare_count == 0 && gates->used == gates->spare_capacity) { /* so that giving back cannot fail */
        uint32_t *spares = realloc(gates->spares, (2 * gates->used + 64) * sizeof *spares);
        if (!spares)
            return false;
        gates->spares = spares;
        gates->spare_capacity = 2 * gates->used + 64;
    }
    *gate = gates->spare_count > 0 ? gates->spares[--gates->spare_count] : gates->used++;
    *generation = (uint32_t)(gates->table->gates[*gate] >> 32) + 1;
    gates->table->gates[*gate] = (uint64_t)*generation << 32;
    return true;
}

void lmi_gate_give_back(struct gates *gates, uint32_t gate)
{
    if (gates->table->gates[gate] >> 32 < UINT32_MAX - 2) /* no generation comes twice */
        gates->spares[gates->spare_count++] = gate;
}

/* The state follows the thread's name, which is in brackets and may have any characters. */
static bool thread_is_stopped(const char *threads, const char *thread)
{
    char path[320], text[128];
    snprintf(path, sizeof path, "%s/%s/stat", threads, thread);
    const char *name_end = lmi_read_text(path, text, sizeof text) ? strrchr(text, ')') : NULL;
    return name_end && name_end[1] && name_end[2] && strchr("TZX", name_end[2]);
}

bool lmi_process_is_stopped(const lmngr_shm_key *key)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/task", (int)lmi_shm_owner_pid(key));
    DIR *threads = opendir(path);
    if (!threads)
        return false;
    bool is_stopped = true;
    for (const struct dirent *entry; is_stopped && (entry = readdir(threads));)
        is_stopped = entry->d_name[0] == '.' || thread_is_stopped(path, entry->d_name);
    closedir(threads);
    return is_stopped;
}
