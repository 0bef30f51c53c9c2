/* Odd but real calls, which lmcoll-bench does not show, beside the host's:
 *
 *     mpirun -np 2 lmngr-run overheads-openmpi [PART OF A ROW'S NAME]
 *
 * It fails if lmngr takes over 1.5 times as long as the host, or 1.25 times on a communicator that is used at
 * most once, or MPI_Alloc_mem 3 times as long as malloc(). */
#include "bench/pmpi/compare.h"
#include "lmngr/core/base.h"
#include <stdlib.h>
#include <string.h>

enum { KIB = 1024, MIB = 1024 * KIB, DOUBLES = 128 * KIB, PLACES = 20000 };

static int rank, places[PLACES], lengths[PLACES];
static MPI_Win window;
static MPI_Datatype strided, scattered;
static MPI_Op user_sum;
static double in[DOUBLES], out[DOUBLES];

static MPI_Datatype committed(MPI_Datatype type)
{
    MPI_Type_commit(&type);
    return type;
}

static MPI_Datatype every_other_double(size_t count)
{
    MPI_Datatype type;
    MPI_Type_vector((int)count, 1, 2, MPI_DOUBLE, &type);
    return committed(type);
}

static MPI_Datatype scattered_doubles(size_t count)
{
    MPI_Datatype type;
    MPI_Type_create_indexed_block((int)count, 1, places, MPI_DOUBLE, &type);
    return committed(type);
}

static void broadcast_and_free(const struct side *side, MPI_Datatype type)
{
    side->Bcast(in, 1, type, 0, MPI_COMM_WORLD);
    MPI_Type_free(&type);
}

static void fresh_vector(const struct side *side, size_t count)
{
    broadcast_and_free(side, every_other_double(count));
}

static void fresh_indexed(const struct side *side, size_t count)
{
    broadcast_and_free(side, scattered_doubles(count));
}

static void fresh_ragged(const struct side *side, size_t count)
{
    MPI_Datatype type;
    MPI_Type_indexed((int)count, lengths, places, MPI_DOUBLE, &type);
    broadcast_and_free(side, committed(type));
}

static void fresh_contiguous(const struct side *side, size_t count)
{
    MPI_Datatype type;
    MPI_Type_contiguous((int)count, MPI_DOUBLE, &type);
    broadcast_and_free(side, committed(type));
}

static void broadcast_strided(const struct side *side, size_t count)
{
    side->Bcast(in, (int)count, strided, 0, MPI_COMM_WORLD);
}

static void broadcast_alone(const struct side *side, size_t count)
{
    side->Bcast(in, (int)count, scattered, 0, MPI_COMM_SELF);
}

static void reduce_alone(const struct side *side, size_t count)
{
    side->Allreduce(in, out, (int)count, MPI_DOUBLE, MPI_SUM, MPI_COMM_SELF);
}

static void gather_alone(const struct side *side, size_t count)
{
    side->Gather(in, (int)count, MPI_DOUBLE, out, (int)count, MPI_DOUBLE, 0, MPI_COMM_SELF);
}

static void reduce(const struct side *side, size_t count)
{
    side->Allreduce(in, out, (int)count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

static void broadcast(const struct side *side, size_t count)
{
    side->Bcast(in, (int)count, MPI_DOUBLE, 0, MPI_COMM_WORLD);
}

static void exchange(const struct side *side, size_t count)
{
    side->Alltoall(in, (int)count, MPI_DOUBLE, out, (int)count, MPI_DOUBLE, MPI_COMM_WORLD);
}

static void locate_maxima(const struct side *side, size_t count)
{
    side->Allreduce(in, out, (int)count, MPI_DOUBLE_INT, MPI_MAXLOC, MPI_COMM_WORLD);
}

static void add(void *terms, void *sums, int *count, MPI_Datatype *type)
{
    (void)type;
    for (int i = 0; i < *count; i++)
        ((double *)sums)[i] += ((double *)terms)[i];
}

static void reduce_by_user(const struct side *side, size_t count)
{
    side->Allreduce(in, out, (int)count, MPI_DOUBLE, user_sum, MPI_COMM_WORLD);
}

static void use_and_free(const struct side *side, MPI_Comm comm, size_t calls)
{
    for (size_t i = 0; i < calls; i++)
        side->Allreduce(in, out, 1, MPI_DOUBLE, MPI_SUM, comm);
    side->Comm_free(&comm);
}

static void duplicate(const struct side *side, size_t calls)
{
    MPI_Comm comm;
    side->Comm_dup(MPI_COMM_WORLD, &comm);
    use_and_free(side, comm, calls);
}

static void begin_duplicate(const struct side *side, size_t calls)
{
    MPI_Comm comm;
    MPI_Request request;
    side->Comm_idup(MPI_COMM_WORLD, &comm, &request);
    side->Wait(&request, MPI_STATUS_IGNORE);
    use_and_free(side, comm, calls);
}

static void create_group(const struct side *side, size_t calls)
{
    MPI_Comm comm;
    MPI_Group group;
    MPI_Comm_group(MPI_COMM_WORLD, &group);
    side->Comm_create_group(MPI_COMM_WORLD, group, 0, &comm);
    MPI_Group_free(&group);
    use_and_free(side, comm, calls);
}

static void split(const struct side *side, size_t calls)
{
    MPI_Comm comm;
    side->Comm_split(MPI_COMM_WORLD, 0, rank, &comm);
    use_and_free(side, comm, calls);
}

static void split_and_broadcast(const struct side *side, size_t calls)
{
    MPI_Comm comm;
    side->Comm_split(MPI_COMM_WORLD, 0, rank, &comm);
    for (size_t i = 0; i < calls; i++)
        side->Bcast(in, 1, MPI_DOUBLE, 0, comm);
    side->Comm_free(&comm);
}

static void reach_waiting_rank(const struct side *side, size_t fetches)
{
    long one = 1, before;
    for (size_t i = 0; rank == 0 && i < fetches; i++) {
        side->Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
        MPI_Fetch_and_op(&one, &before, MPI_LONG, 1, 0, MPI_SUM, window);
        side->Win_unlock(1, window);
    }
    side->Barrier(MPI_COMM_WORLD);
}

static void start_and_wait(const struct side *side, size_t count)
{
    MPI_Request request;
    side->Iallreduce(in, out, (int)count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
    side->Wait(&request, MPI_STATUS_IGNORE);
}

static void ping_pong(const struct side *side, size_t count)
{
    for (int sender = 0; rank < 2 && sender < 2; sender++)
        if (rank == sender)
            side->Send(in, (int)count, MPI_DOUBLE, !rank, 0, MPI_COMM_WORLD);
        else
            side->Recv(out, (int)count, MPI_DOUBLE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void swap_messages(const struct side *side, size_t count)
{
    MPI_Request requests[2];
    MPI_Status statuses[2];
    int peer = rank < 2 ? !rank : MPI_PROC_NULL;
    MPI_Irecv(out, (int)count, MPI_DOUBLE, peer, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Isend(in, (int)count, MPI_DOUBLE, peer, 0, MPI_COMM_WORLD, &requests[1]);
    side->Waitall(2, requests, statuses);
}

static void allocate_and_fill(const struct side *side, size_t bytes)
{
    void *memory = side->is_host ? malloc(bytes) : NULL;
    if (!memory)
        MPI_Alloc_mem((MPI_Aint)bytes, MPI_INFO_NULL, &memory);
    explicit_bzero(memory, bytes);
    if (side->is_host)
        free(memory);
    else
        MPI_Free_mem(memory);
}

static const struct row rows[] = {
    {"fresh vector type, bcast, 80 B", fresh_vector, 10, 200, 1.5},
    {"fresh contiguous type, bcast, 80 B", fresh_contiguous, 10, 200, 1.5},
    {"fresh indexed type, bcast, 160 kB", fresh_indexed, PLACES, 2, 1.5},
    {"fresh ragged type, bcast, 240 kB", fresh_ragged, PLACES, 2, 1.5},
    {"bcast, every other double, 64 KiB", broadcast_strided, 1, 20, 1.5},
    {"one rank, bcast, indexed type, 160 kB", broadcast_alone, 1, 200, 1.5},
    {"one rank, allreduce, 8 B", reduce_alone, 1, 200, 1.5},
    {"one rank, gather, 8 KiB", gather_alone, KIB, 200, 1.5},
    {"empty allreduce", reduce, 0, 200, 1.5},
    {"empty bcast", broadcast, 0, 200, 1.5},
    {"empty alltoall", exchange, 0, 200, 1.5},
    {"allreduce, MAXLOC of one pair", locate_maxima, 1, 200, 1.5},
    {"allreduce, MAXLOC of 65,536 pairs", locate_maxima, DOUBLES / 2, 1, 1.5},
    {"allreduce, user's sum, 8 B", reduce_by_user, 1, 200, 1.5},
    {"allreduce, user's sum, 1 MiB", reduce_by_user, DOUBLES, 2, 1.5},
    {"dup, free", duplicate, 0, 50, 1.25},
    {"split, free", split, 0, 50, 1.25},
    {"create_group, free", create_group, 0, 50, 1.25},
    {"dup, 1 allreduce, free", duplicate, 1, 50, 1.25},
    {"idup, 1 allreduce, free", begin_duplicate, 1, 50, 1.25},
    {"split, 1 allreduce, free", split, 1, 50, 1.25},
    {"split, 1 bcast, free", split_and_broadcast, 1, 50, 1.25},
    {"create_group, 1 allreduce, free", create_group, 1, 50, 1.25},
    {"split, 4 allreduces, free", split, 4, 50, 1.5},
    {"split, 100 bcasts, free", split_and_broadcast, 100, 20, 1.5},
    {"100 locks and fetches into a barrier", reach_waiting_rank, 100, 2, 1.5},
    {"iallreduce, wait, 8 B", start_and_wait, 1, 1000, 1.5},
    {"send and recv, there and back, 8 B", ping_pong, 1, 1000, 1},
    {"irecv, isend, waitall, 8 B", swap_messages, 1, 1000, 1},
    {"MPI_Alloc_mem or malloc, fill, free, 8 KiB", allocate_and_fill, 8 * KIB, 200, 3},
    {"MPI_Alloc_mem or malloc, fill, free, 32 KiB", allocate_and_fill, 32 * KIB, 200, 3},
    {"MPI_Alloc_mem or malloc, fill, free, 256 KiB", allocate_and_fill, 256 * KIB, 20, 3},
    {"MPI_Alloc_mem or malloc, fill, free, 1 MiB", allocate_and_fill, MIB, 10, 3},
    {"MPI_Alloc_mem or malloc, fill, free, 16 MiB", allocate_and_fill, 16 * MIB, 2, 3},
};

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    const char *filter = argc > 1 ? argv[1] : "";
    /* startup.sh times jobs that do no more than this. */
    if (strcmp(filter, "--start-only") == 0)
        return MPI_Finalize();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int i = 0; i < PLACES; i++) {
        places[i] = 4 * i + i % 3;
        lengths[i] = 1 + i % 2;
    }
    for (int i = 0; i < DOUBLES; i++)
        in[i] = i;
    static long counter;
    MPI_Win_create(&counter, sizeof counter, sizeof counter, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Op_create(add, 1, &user_sum);
    strided = every_other_double(8 * KIB);
    scattered = scattered_doubles(PLACES);
    int over = compare_rows(rows, LMI_COUNT(rows), filter);
    MPI_Type_free(&scattered);
    MPI_Type_free(&strided);
    MPI_Op_free(&user_sum);
    MPI_Win_free(&window);
    MPI_Finalize();
    return over > 0;
}
