// Asks the launcher for three children through the PMI client of a static MPICH, as MPI_Comm_spawn_multiple does.
// Debian's MPICH refuses that call itself over UCX. Each child prints its UCX and its arguments. It must be ./app.
// If BEFORE names the launcher's socket, it says whether PMI_FD is still that.
#define _GNU_SOURCE
#include "../check.h"
#include <dlfcn.h>
#include <errno.h>
#include <mpi.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    const char *key, *value;
} pair_t;

int PMI_Init(int *is_spawned), PMI_Barrier(void), PMI_Finalize(void);
int PMI_Spawn_multiple(int count, const char **commands, const char ***arguments, const int *processes,
                       const int *info_sizes, const pair_t **infos, int preput_size, const pair_t *preput, int *errors);

int main(int argc, char **argv) {
    // It is never called, and links in the rest of MPICH.
    if (argc > 9) MPI_Init(NULL, NULL);
    CHECK(wait(NULL) < 0 && errno == ECHILD);
    if (getenv("BEFORE")) {
        char path[64], socket[64] = "";
        snprintf(path, sizeof path, "/proc/self/fd/%s", getenv("PMI_FD"));
        CHECK(readlink(path, socket, sizeof socket - 1) > 0);
        puts(strcmp(socket, getenv("BEFORE")) == 0 ? "same socket" : "another socket");
    }
#ifndef WITHOUT_PMI
    int is_spawned, errors[3];
    CHECK(PMI_Init(&is_spawned) == 0);
    if (is_spawned) {
        Dl_info ucx;
        CHECK(dladdr(dlsym(RTLD_DEFAULT, "ucp_init_version"), &ucx));
        // In one write, since the children share an output that is not buffered.
        char line[4096];
        int length = snprintf(line, sizeof line, "%s", ucx.dli_fname);
        for (int i = 0; i < argc; i++) length += snprintf(line + length, sizeof line - length, "|%s", argv[i]);
        line[length++] = '\n';
        CHECK(fwrite(line, length, 1, stdout) == 1 && fflush(stdout) == 0);
    } else if (argc > 1) {
        const char *commands[] = {"./app", "./app", "app"}, *two[] = {"--help", "two", NULL}, *one[] = {"one", NULL};
        const char **arguments[] = {NULL, two, one};
        const pair_t path = {"path", "."}, *infos[] = {NULL, NULL, &path};
        CHECK(PMI_Spawn_multiple(3, commands, arguments, (int[]){1, 1, 1}, (int[]){0, 0, 1}, infos, 0, NULL, errors) == 0);
    }
    CHECK(PMI_Barrier() == 0);
    return PMI_Finalize();
#endif
}
