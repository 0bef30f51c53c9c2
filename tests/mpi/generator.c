/* Seeded programs that the standard allows. All ranks draw the same steps, and each takes those on the communicators
 * that it is in. trial.c checks every result. Ranks differ in their delays, and in when they end their requests. */
#include "tests/mpi/communicators.h"
#include <pthread.h>
#include <unistd.h>

enum { SLOTS = 5, THREADS = 2 };

struct program {
    pthread_t thread;
    bool keeps_its_comms;
    uint64_t state, own_state;
    MPI_Comm comms[SLOTS]; /* the first has all ranks, and is never replaced */
    struct run *runs[MOST_IN_FLIGHT];
    int run_count;
    /* Open MPI itself goes wrong if a duplication overlaps another constructor, or its own request on the parent. */
    int duplicated, duplicate; /* slots, or -1 */
    MPI_Request duplication;
};

static void end_duplication(struct program *program)
{
    MPI_Wait(&program->duplication, MPI_STATUS_IGNORE);
    program->duplicated = program->duplicate = -1;
}

/* Open MPI 4 may crash if its own requests outlive their communicator. */
static void free_slot(struct program *program, int slot, bool disconnects)
{
    end_duplication(program);
    if (program->comms[slot] == MPI_COMM_NULL)
        return;
    if (disconnects || setting("PLAIN", 0))
        finish_down_to(program->runs, &program->run_count, 0, &program->own_state);
    (disconnects ? MPI_Comm_disconnect : MPI_Comm_free)(&program->comms[slot]);
}

static void replace_slot(struct program *program, int parent, uint64_t state)
{
    int slot = 1 + below(&state, SLOTS - 1), way = below(&state, FROM_GROUP + 3);
    free_slot(program, slot, below(&state, 4) == 0);
    if (slot == parent || way >= FROM_GROUP) {
        program->duplicated = slot == parent ? 0 : parent;
        program->duplicate = slot;
        if (program->comms[program->duplicated] != MPI_COMM_NULL)
            MPI_Comm_idup(program->comms[program->duplicated], &program->comms[slot], &program->duplication);
    } else if (program->comms[parent] != MPI_COMM_NULL) {
        program->comms[slot] = make_comm((enum way)way, program->comms[parent], mix(state));
    }
}

/* False unless the communicator is a ring. */
static bool greet_neighbors(MPI_Comm comm, enum form form, uint64_t seed)
{
    int kind, dims = 0, length = 0, is_periodic = 0, size, rank, left, right, heard[2], salt = (int)(seed % 1000);
    MPI_Topo_test(comm, &kind);
    if (kind == MPI_CART)
        MPI_Cartdim_get(comm, &dims);
    if (dims == 1)
        MPI_Cart_get(comm, 1, &length, &is_periodic, &rank);
    MPI_Comm_size(comm, &size);
    /* Open MPI's MPI_Comm_create_group passes its parent's topology on. */
    if (!is_periodic || length != size)
        return false;
    MPI_Comm_rank(comm, &rank);
    MPI_Cart_shift(comm, 0, 1, &left, &right);
    int word = rank + salt;
    MPI_Request request;
    count_and_start(form,
                    CALL_IN_FORM(form, &request, Neighbor_allgather, neighbor_allgather, , &word, 1, MPI_INT, heard, 1,
                                 MPI_INT, comm),
                    &request);
    finish_call(form, &request);
    CHECK(heard[0] == left + salt && heard[1] == right + salt);
    return true;
}

static void call_collective(struct program *program, int slot, uint64_t state)
{
    enum form form = (enum form)(below(&state, 5) / 2);
    /* The preload leaves persistent calls to the host. */
    if (form == PERSISTENT && !through_component())
        form = POSTED;
    if (slot == program->duplicate || (slot == program->duplicated && form != BLOCKING && setting("PLAIN", 0)))
        end_duplication(program);
    MPI_Comm comm = program->comms[slot];
    int variant = below(&state, 4);
    if (comm == MPI_COMM_NULL || (variant == 0 && greet_neighbors(comm, form, state)))
        return;
    struct trial trial = random_trial(&state, comm, 1 << 14);
    trial.form = form;
    finish_down_to(program->runs, &program->run_count, MOST_IN_FLIGHT - 1 - below(&program->own_state, MOST_IN_FLIGHT),
                   &program->own_state);
    if (variant == 1)
        run_across_messages(&trial, false);
    else if (form == BLOCKING)
        run_trial(&trial);
    else
        program->runs[program->run_count++] = begin_trial(&trial);
}

static void *run_program(void *arg)
{
    struct program *program = arg;
    for (long steps = setting("STEPS", 600); steps > 0; steps--) {
        uint64_t state = mix(++program->state);
        int slot = below(&state, SLOTS), kind = below(&state, 20);
        if (below(&program->own_state, 30) == 0)
            usleep(300);
        if (program->keeps_its_comms)
            kind = 5;
        if (kind < 4)
            replace_slot(program, kind < 2 ? 0 : slot, state);
        else if (kind == 4 && slot > 0)
            free_slot(program, slot, below(&state, 2));
        else
            call_collective(program, slot, state);
    }
    for (int slot = 0; slot < SLOTS; slot++)
        free_slot(program, slot, false);
    finish_down_to(program->runs, &program->run_count, 0, &program->own_state);
    return NULL;
}

/* Open MPI itself can hang when two threads make communicators of different ranks, so there only the first does. */
static void make_comms_ahead(struct program *program)
{
#ifdef OPEN_MPI
    for (int turn = 0; turn < 4 * SLOTS; turn++)
        replace_slot(program, 0, mix(++program->state));
    end_duplication(program);
    program->keeps_its_comms = true;
#else
    (void)program;
#endif
}

/* Under TEST_THREADS, several at once. */
CASE(random_programs)
{
    struct program programs[THREADS];
    int count = setting("THREADS", 0) ? THREADS : 1;
    for (int i = 0; i < count; i++) {
        uint64_t state = mix((uint64_t)setting("SEED", 1) << 32 | (uint64_t)(world_size * THREADS + i));
        programs[i] = (struct program){.state = state,
                                       .own_state = mix(state + (uint64_t)world_rank),
                                       .duplicated = -1,
                                       .duplicate = -1,
                                       .duplication = MPI_REQUEST_NULL};
        for (int slot = 0; slot < SLOTS; slot++)
            programs[i].comms[slot] = slot == 0 ? make_comm(DUP, MPI_COMM_WORLD, 0) : MPI_COMM_NULL;
        if (i > 0)
            make_comms_ahead(&programs[i]);
    }
    for (int i = 1; i < count; i++)
        CHECK(pthread_create(&programs[i].thread, NULL, run_program, &programs[i]) == 0);
    run_program(&programs[0]);
    for (int i = 1; i < count; i++)
        pthread_join(programs[i].thread, NULL);
}
