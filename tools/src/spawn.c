/* librucx-spawn.so, which `rucx run` preloads: makes MPI_Comm_spawn start its children under `rucx run` too, and
 * speaks up in a process that the audit library has not reached.
 *
 * A launcher gives a spawned process its own environment, not the parent's, so the child would load UCX. Each call is
 * therefore passed on with the words in RUCX_SPAWN_PREFIX before its command. spawn_relay.h does the same for an MPICH
 * that is linked statically.
 *
 * It is a library of its own so that libucp, which programs link to, defines none of MPI's names. It is built without
 * an MPI's header: a handle is an int in MPICH and a pointer in Open MPI, and either is passed as one word. */
#define _GNU_SOURCE
#include "spawn_relay.h"
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define AUDIT_NAME "librucx-audit.so"
#define KEPT_NAME "RUCX_PROCESS_NAME="

typedef uintptr_t handle_t;
typedef int spawn_t(const char *, char **, int, handle_t, int, handle_t, void *, int *);
typedef int spawn_multiple_t(int, char **, char ***, const int *, const void *, int, handle_t, void *, int *);

/* MPI_ERR_OTHER in MPICH and MPI_ERR_TRUNCATE in Open MPI: an error in either. */
enum { FAILED = 15 };
enum { MPICH_INFO_NULL = 0x1c000000, LONGEST_INFO = 1024 };

/* Whether the first UCX in the process lies in an installation of rucx, as when rucx is preloaded. */
static int has_rucx(void)
{
    Dl_info ucx;
    char neighbour[PATH_MAX];
    void *function = dlsym(RTLD_DEFAULT, "ucp_init_version");
    /* The program must not find our error. */
    dlerror();
    const char *slash = function && dladdr(function, &ucx) ? strrchr(ucx.dli_fname, '/') : NULL;
    if (!slash) return 0;
    snprintf(neighbour, sizeof neighbour, "%.*s/" AUDIT_NAME, (int)(slash - ucx.dli_fname), ucx.dli_fname);
    return access(neighbour, F_OK) == 0;
}

__attribute__((constructor)) static void start_unaudited(void)
{
    const char *auditors = getenv("LD_AUDIT");
    if (auditors && strstr(auditors, AUDIT_NAME)) return;
    /* The audit library may have restarted the process without itself: see finish_restart in audit/restart.c. */
    for (char **item = environ; item && *item; item++)
        if (strncmp(*item, KEPT_NAME, strlen(KEPT_NAME)) == 0) {
            prctl(PR_SET_NAME, *item + strlen(KEPT_NAME));
            *item = "RUCX_RESTARTED=y";
        }
    /* `rucx run` is the remedy, and sets the variable for its program. */
    if (strcmp(program_invocation_short_name, "rucx") != 0 && !has_rucx())
        dprintf(STDERR_FILENO,
                "rucx: %s was given rucx's LD_PRELOAD without its LD_AUDIT, so it will not use rucx. "
                "Have the launcher forward both, or start the program with `rucx run`\n",
                program_invocation_name);
}

struct search {
    size_t skipped, wanted;
    const char *file;
};

static int nth_file(struct dl_phdr_info *object, size_t size, void *data)
{
    struct search *search = data;
    (void)size;
    search->file = object->dlpi_name;
    return search->skipped++ == search->wanted;
}

/* The definition of `name` that would be used without this library, also where Python has loaded the MPI privately. */
static void *in_mpi(const char *name)
{
    void *found = dlsym(RTLD_NEXT, name);
    for (struct search search = {0}; !found && dl_iterate_phdr(nth_file, &search); search.skipped = 0, search.wanted++) {
        void *library = strstr(search.file, "libmpi") ? dlopen(search.file, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (library) {
            found = dlsym(library, name);
            dlclose(library);
        }
    }
    return found;
}

#define CALL(name, parameters, ...) ((int(*) parameters)in_mpi(name))(__VA_ARGS__)

static int is_mpich(void) { return in_mpi("MPIR_Dup_fn") != NULL; }

/* The address that is Open MPI's MPI_INFO_NULL, or 0 in another MPI. The program may hold a copy of the object. */
static handle_t open_mpi_info_null(void)
{
    void *found = dlsym(RTLD_DEFAULT, "ompi_mpi_info_null");
    return (handle_t)(found ? found : in_mpi("ompi_mpi_info_null"));
}

/* Whether `info` has `key`. Its value goes to `value`, which has room for LONGEST_INFO characters. */
static int has_key(handle_t info, const char *key, char *value)
{
    int is_given = 0;
    if (is_mpich() ? (int)info != MPICH_INFO_NULL : info != open_mpi_info_null())
        CALL("PMPI_Info_get", (handle_t, const char *, int, char *, int *), info, key, LONGEST_INFO, value, &is_given);
    return is_given;
}

/* Open MPI reports a program that it cannot find, but waits for ever for a child that `rucx run` could not start. */
static int is_missing(const char *command, handle_t info)
{
    static const char *const elsewhere[] = {"wdir", "path", "host", "hostfile", "add-host", "add-hostfile"};
    char text[PATH_MAX];
    if (!open_mpi_info_null() || access(command, X_OK) == 0) return 0;
    for (size_t i = 0; i < sizeof elsewhere / sizeof *elsewhere; i++)
        if (has_key(info, elsewhere[i], text)) return 0;
    for (const char *folder = strchr(command, '/') ? NULL : getenv("PATH"); folder && *folder;) {
        int length = (int)strcspn(folder, ":");
        snprintf(text, sizeof text, "%.*s/%s", length, folder, command);
        if (access(text, X_OK) == 0) return 0;
        folder += length + (folder[length] == ':');
    }
    return 1;
}

/* The prefix, if this rank has to add it. The commands of any rank but the root may be garbage. */
static const char *prefix_for(int root, handle_t communicator)
{
    const char *prefix = getenv("RUCX_SPAWN_PREFIX");
    int rank;
    return prefix && *prefix && CALL("PMPI_Comm_rank", (handle_t, int *), communicator, &rank) == 0 && rank == root
               ? prefix
               : NULL;
}

/* A command line with the prefix before it, and the MPI_Info to start it with. */
struct line {
    char **words, *prefix, *program;
    handle_t info;
    int owns_info;
};

static void release(struct line *line)
{
    int info = (int)line->info;
    if (line->owns_info) CALL("PMPI_Info_free", (int *), &info);
    free(line->words), free(line->prefix), free(line->program);
}

/* MPICH's launcher puts the info's "path" before the command, so that has to move to the real one. */
static int take_path(struct line *line, char *path)
{
    int copy;
    if (!is_mpich() || !has_key(line->info, "path", path)) return 0;
    if (CALL("PMPI_Info_dup", (handle_t, int *), line->info, &copy) != 0) return 0;
    line->info = (handle_t)copy, line->owns_info = 1;
    return CALL("PMPI_Info_delete", (handle_t, const char *), line->info, "path") == 0;
}

/* Returns 0 if there is no memory. The line must be released in either case. */
static int wrap(struct line *line, const char *prefix, const char *command, char **arguments, handle_t info)
{
    size_t count = 0, length = 0;
    char path[LONGEST_INFO + 1], *rest;
    while (arguments && arguments[count]) count++;
    *line = (struct line){calloc(strlen(prefix) + count + 2, sizeof(char *)), strdup(prefix), NULL, info, 0};
    int has_path = take_path(line, path);
    if (asprintf(&line->program, "%s%s%s", has_path ? path : "", has_path ? "/" : "", command) < 0) line->program = NULL;
    if (!(rest = line->prefix) || !line->words || !line->program) return 0;

    /* A profiler passes MPI_Comm_spawn on to PMPI_Comm_spawn, which has then been wrapped already. */
    char *rucx = strsep(&rest, " ");
    if (strcmp(command, rucx) != 0 && !is_missing(command, info)) {
        line->words[length++] = rucx;
        while (rest) line->words[length++] = strsep(&rest, " ");
    }
    line->words[length++] = line->program;
    for (size_t i = 0; i < count; i++) line->words[length++] = arguments[i];
    return 1;
}

static int spawn(const char *name, const char *command, char **arguments, int processes, handle_t info, int root,
                 handle_t communicator, void *children, int *errors)
{
    spawn_t *next = (spawn_t *)in_mpi(name);
    if (!next) return FAILED;
    const char *prefix = prefix_for(root, communicator);
    if (!prefix || !command) return next(command, arguments, processes, info, root, communicator, children, errors);

    struct line line;
    int status = wrap(&line, prefix, command, arguments, info)
                     ? next(line.words[0], line.words + 1, processes, line.info, root, communicator, children, errors)
                     : FAILED;
    release(&line);
    return status;
}

static int spawn_multiple(const char *name, int count, char **commands, char ***arguments, const int *processes,
                          const void *infos, int root, handle_t communicator, void *children, int *errors)
{
    spawn_multiple_t *next = (spawn_multiple_t *)in_mpi(name);
    if (!next) return FAILED;
    const char *prefix = prefix_for(root, communicator);
    int is_wrapped = prefix && count > 0 && commands && infos;
    for (int i = 0; is_wrapped && i < count; i++) is_wrapped = commands[i] != NULL;
    if (!is_wrapped) return next(count, commands, arguments, processes, infos, root, communicator, children, errors);

    struct line *lines = calloc(count, sizeof *lines);
    char **new_commands = calloc(count, sizeof *new_commands), ***new_arguments = calloc(count, sizeof *new_arguments);
    int *mpich_infos = calloc(count, sizeof *mpich_infos), mpich = is_mpich(), status = FAILED;
    is_wrapped = lines && new_commands && new_arguments && mpich_infos;
    for (int i = 0; is_wrapped && i < count; i++) {
        handle_t info = mpich ? (handle_t)((const int *)infos)[i] : ((const handle_t *)infos)[i];
        if (!(is_wrapped = wrap(&lines[i], prefix, commands[i], arguments ? arguments[i] : NULL, info))) break;
        new_commands[i] = lines[i].words[0], new_arguments[i] = lines[i].words + 1, mpich_infos[i] = (int)lines[i].info;
    }
    if (is_wrapped)
        status = next(count, new_commands, new_arguments, processes, mpich ? mpich_infos : infos, root, communicator,
                      children, errors);
    for (int i = 0; lines && i < count; i++) release(&lines[i]);
    free(lines), free(new_commands), free(new_arguments), free(mpich_infos);
    return status;
}

/* Fortran's bindings call the profiling names. */
#define EXPORTS(PREFIX)                                                                                                 \
    int PREFIX##_Comm_spawn(const char *command, char **arguments, int processes, handle_t info, int root,              \
                            handle_t communicator, void *children, int *errors)                                         \
    {                                                                                                                   \
        return spawn(__func__, command, arguments, processes, info, root, communicator, children, errors);              \
    }                                                                                                                   \
    int PREFIX##_Comm_spawn_multiple(int count, char **commands, char ***arguments, const int *processes,               \
                                     const void *infos, int root, handle_t communicator, void *children, int *errors)   \
    {                                                                                                                   \
        return spawn_multiple(__func__, count, commands, arguments, processes, infos, root, communicator, children,     \
                              errors);                                                                                  \
    }

EXPORTS(MPI)
EXPORTS(PMPI)
