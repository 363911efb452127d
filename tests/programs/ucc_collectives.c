// Sums, gathers and exchanges numbers through UCC's own interface, in messages of 8 bytes to 2 MiB. The MPI only
// introduces the ranks to each other.
#include "check.h"
#include <mpi.h>
#include <ucc/api/ucc.h>

static int me, ranks;
static ucc_context_h context;
static ucc_team_h team;

#define AWAIT(call)                                                                     \
    do {                                                                                \
        ucc_status_t status;                                                            \
        while ((status = (call)) == UCC_INPROGRESS) ucc_context_progress(context);      \
        CHECK(status == UCC_OK);                                                        \
    } while (0)

static ucc_status_t introduce(void *mine, void *everyones, size_t size, void *argument, void **request) {
    *request = mine;
    MPI_Allgather(mine, size, MPI_BYTE, everyones, size, MPI_BYTE, MPI_COMM_WORLD);
    return UCC_OK;
}

static ucc_status_t is_over(void *request) { return UCC_OK; }

static ucc_lib_h join(void) {
    ucc_oob_coll_t introduction = {introduce, is_over, is_over, .n_oob_eps = ranks, .oob_ep = me};
    ucc_lib_config_h settings;
    ucc_lib_h library;
    CHECK(ucc_lib_config_read(NULL, NULL, &settings) == UCC_OK);
    CHECK(ucc_init(&(ucc_lib_params_t){.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE}, settings, &library) == UCC_OK);
    ucc_lib_config_release(settings);

    ucc_context_config_h context_settings;
    ucc_context_params_t for_context = {.mask = UCC_CONTEXT_PARAM_FIELD_OOB, .oob = introduction};
    CHECK(ucc_context_config_read(library, NULL, &context_settings) == UCC_OK);
    CHECK(ucc_context_create(library, &for_context, context_settings, &context) == UCC_OK);
    ucc_context_config_release(context_settings);

    ucc_team_params_t for_team = {.mask = UCC_TEAM_PARAM_FIELD_OOB, .oob = introduction};
    CHECK(ucc_team_create_post(&context, 1, &for_team, &team) == UCC_OK);
    AWAIT(ucc_team_create_test(team));
    return library;
}

// Returns what this rank receives, which the caller frees.
static uint32_t *collective(ucc_coll_type_t type, size_t sent, size_t received) {
    ucc_coll_args_t arguments = {.coll_type = type, .op = UCC_OP_SUM};
    arguments.src.info = (ucc_coll_buffer_info_t){patterned(me, sent), sent, UCC_DT_UINT32, UCC_MEMORY_TYPE_HOST};
    arguments.dst.info = (ucc_coll_buffer_info_t){patterned(-1, received), received, UCC_DT_UINT32, UCC_MEMORY_TYPE_HOST};
    ucc_coll_req_h request;
    CHECK(ucc_collective_init(&arguments, &request, team) == UCC_OK && ucc_collective_post(request) == UCC_OK);
    AWAIT(ucc_collective_test(request));
    CHECK(ucc_collective_finalize(request) == UCC_OK);
    free(arguments.src.info.buffer);
    return arguments.dst.info.buffer;
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    ucc_lib_h library = join();
    for (size_t count = 2; count <= 1 << 19; count *= 64) {
        uint32_t *sums = collective(UCC_COLL_TYPE_ALLREDUCE, count, count);
        uint32_t *gathered = collective(UCC_COLL_TYPE_ALLGATHER, count, count * ranks);
        uint32_t *exchanged = collective(UCC_COLL_TYPE_ALLTOALL, count * ranks, count * ranks);
        for (size_t i = 0; i < count; i++) {
            for (int rank = 0; rank < ranks; rank++) {
                sums[i] -= pattern(rank, i);
                CHECK(gathered[rank * count + i] == pattern(rank, i));
                CHECK(exchanged[rank * count + i] == pattern(rank, me * count + i));
            }
            CHECK(sums[i] == 0);
        }
        free(sums), free(gathered), free(exchanged);
    }
    AWAIT(ucc_team_destroy(team));
    CHECK(ucc_context_destroy(context) == UCC_OK && ucc_finalize(library) == UCC_OK);
    MPI_Finalize();
    if (me == 0) puts("ucc_collectives: ok");
}
