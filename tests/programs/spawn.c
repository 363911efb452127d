// Two ranks start one child with MPI_Comm_spawn and two with MPI_Comm_spawn_multiple. Each child sends its argument to
// both. It must be started as ./spawn. With the argument "missing", it asks for a program that does not exist.
#include "check.h"
#include <mpi.h>
#include <string.h>

static void expect_from(MPI_Comm children, int child, const char *word) {
    char said[16];
    MPI_Recv(said, sizeof said, MPI_CHAR, child, 0, children, MPI_STATUS_IGNORE);
    CHECK(strcmp(said, word) == 0);
}

int main(int argc, char **argv) {
    int me;
    MPI_Comm parents, first, others;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_get_parent(&parents);
    if (parents != MPI_COMM_NULL) {
        const char *word = argc > 1 ? argv[1] : "nothing";
        for (int parent = 0; parent < 2; parent++) MPI_Send(word, strlen(word) + 1, MPI_CHAR, parent, 0, parents);
        MPI_Comm_disconnect(&parents);
        return MPI_Finalize();
    }

    if (argc > 1 && strcmp(argv[1], "missing") == 0) {
        MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
        CHECK(MPI_Comm_spawn("./missing", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, &first,
                             MPI_ERRCODES_IGNORE) != MPI_SUCCESS);
        puts("spawn: refused"), fflush(stdout);
        return MPI_Finalize();
    }

    // Only the root's command counts.
    MPI_Comm_spawn(me == 1 ? "./spawn" : NULL, MPI_ARGV_NULL, 1, MPI_INFO_NULL, 1, MPI_COMM_WORLD, &first,
                   MPI_ERRCODES_IGNORE);
    expect_from(first, 0, "nothing");

    // A bare name is found through "path" by MPICH, and in the working directory by Open MPI.
    MPI_Info infos[2] = {MPI_INFO_NULL};
    MPI_Info_create(&infos[1]);
#ifdef MPICH
    MPI_Info_set(infos[1], "path", ".");
#endif
    char *commands[] = {"./spawn", "spawn"}, *one[] = {"--help", NULL}, *two[] = {"two", NULL}, **arguments[] = {one, two};
    MPI_Comm_spawn_multiple(2, commands, arguments, (int[]){1, 1}, infos, 0, MPI_COMM_WORLD, &others, MPI_ERRCODES_IGNORE);
    expect_from(others, 0, "--help");
    expect_from(others, 1, "two");

    MPI_Info_free(&infos[1]);
    MPI_Comm_disconnect(&first);
    MPI_Comm_disconnect(&others);
    MPI_Finalize();
    if (me == 0) puts("spawn: ok");
}
