/* The part of librucx-spawn.so for an MPICH that is linked statically, whose MPI_Comm_spawn no library can replace.
 *
 * MPICH asks its launcher for children in lines of text, on the socket that PMI_FD names. A small process is put in the
 * middle of that socket. It adds the prefix to each such request, and passes all else on as it is. A thread would not
 * do: it would lose a rank's last words, and would not outlive an exec.
 *
 * A static MPI that asks in another way, as Open MPI does through PMIx, cannot be reached, and the user is told. */
#pragma once
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUEST_START "mcmd=spawn\n"
#define REQUEST_END "\nendcmd\n"

static int send_all(int to, const char *bytes, size_t size)
{
    for (ssize_t sent; size; bytes += sent, size -= (size_t)sent)
        if ((sent = write(to, bytes, size)) <= 0) return 0;
    return 1;
}

/* A request's lines, each of which ends in a zero byte. */
struct request {
    const char *start, *end;
};

#define EACH_LINE(line, request) (const char *line = (request).start; line < (request).end; line += strlen(line) + 1)

/* What follows `key` in the first line that starts with it, or "". */
static const char *value_in(struct request request, const char *key)
{
    for EACH_LINE(line, request)
        if (strncmp(line, key, strlen(key)) == 0) return line + strlen(key);
    return "";
}

/* Whether the line is `key`, a number and an equals sign, and if so what follows those. */
static const char *numbered(const char *line, const char *key, long *number)
{
    char *rest;
    if (strncmp(line, key, strlen(key)) != 0) return NULL;
    *number = strtol(line + strlen(key), &rest, 10);
    return *rest == '=' ? rest + 1 : NULL;
}

static void write_prefixed(FILE *out, struct request request, const char *prefix)
{
    const char *command = value_in(request, "execname="), *path = NULL, *value;
    int rucx = (int)strcspn(prefix, " ");
    long number, path_number = -1, added = 0;
    if (strncmp(command, prefix, rucx) == 0 && !command[rucx]) {
        for EACH_LINE(line, request) fprintf(out, "%s\n", line);
        return;
    }
    /* The launcher puts the info's "path" before the command, so that has to move to the real one. */
    for EACH_LINE(line, request) {
        if ((value = numbered(line, "info_key_", &number)) && strcmp(value, "path") == 0) path_number = number;
        if ((value = numbered(line, "info_val_", &number)) && number == path_number) path = value;
    }
    for EACH_LINE(line, request) {
        if (strncmp(line, "execname=", strlen("execname=")) == 0) {
            fprintf(out, "execname=%.*s\n", rucx, prefix);
        } else if (strncmp(line, "argcnt=", strlen("argcnt=")) == 0) {
            for (const char *word = prefix + rucx; *word++; word += strcspn(word, " "))
                fprintf(out, "arg%ld=%.*s\n", ++added, (int)strcspn(word, " "), word);
            fprintf(out, "arg%ld=%s%s%s\n", ++added, path ? path : "", path ? "/" : "", command);
            for EACH_LINE(other, request)
                if ((value = numbered(other, "arg", &number))) fprintf(out, "arg%ld=%s\n", ++added, value);
            fprintf(out, "argcnt=%ld\n", added);
        } else if (numbered(line, "info_key_", &number) && number == path_number) {
            fprintf(out, "info_key_%ld=rucx_path\n", number);
        } else if (!numbered(line, "arg", &number)) {
            fprintf(out, "%s\n", line);
        }
    }
}

/* In one write, as the rank sent it. */
static int send_prefixed(int launcher, char *lines, size_t size, const char *prefix)
{
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    if (!out) return 0;
    for (size_t i = 0; i < size; i++)
        if (lines[i] == '\n') lines[i] = 0;
    write_prefixed(out, (struct request){lines, lines + size}, prefix);
    int is_sent = fclose(out) == 0 && send_all(launcher, text, length);
    free(text);
    return is_sent;
}

/* Passes on all that the rank has said but an unfinished request, which stays in `said`. */
static int pass_on(int launcher, char *said, size_t *size, const char *prefix)
{
    while (*size) {
        int is_request = memcmp(said, REQUEST_START, *size < strlen(REQUEST_START) ? *size : strlen(REQUEST_START)) == 0;
        const char *ending = is_request ? REQUEST_END : "\n", *end = memmem(said, *size, ending, strlen(ending));
        if (is_request && !end) break;
        size_t length = end ? (size_t)(end - said) + strlen(ending) : *size;
        if (!(is_request ? send_prefixed(launcher, said, length, prefix) : send_all(launcher, said, length))) return 0;
        memmove(said, said + length, *size -= length);
    }
    return 1;
}

/* Until either side hangs up, which the other then sees. */
static void relay(int rank, int launcher, const char *prefix)
{
    enum { CHUNK = 65536 };
    struct pollfd sides[] = {{rank, POLLIN, 0}, {launcher, POLLIN, 0}};
    char *said = NULL;
    for (size_t size = 0; (said = realloc(said, size + CHUNK)) && poll(sides, 2, -1) > 0;) {
        int from = sides[0].revents ? rank : launcher;
        ssize_t got = read(from, said + size, CHUNK);
        if (got <= 0) return;
        if (from == launcher) {
            /* A rank that has gone may have left words behind, so this failure ends nothing. */
            send_all(rank, said + size, (size_t)got);
        } else if (size += (size_t)got, !pass_on(launcher, said, &size, prefix)) {
            return;
        }
    }
}

/* The relay must not keep the program's pipes open. */
static void close_all_but(int one, int another)
{
    DIR *all = opendir("/proc/self/fd");
    for (struct dirent *entry; all && (entry = readdir(all));) {
        int fd = atoi(entry->d_name);
        if (*entry->d_name != '.' && fd != one && fd != another && fd != dirfd(all)) close(fd);
    }
    if (all) closedir(all);
}

/* Makes `launcher` lead to a new relay. That is a grandchild, so that the program's own waits never meet it. */
static int start_relay(int launcher, const char *prefix)
{
    int ends[2];
    char is_ready = 0;
    sigset_t all, before;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return 0;
    /* The launcher signals the rank's whole group, and the rank may live on. */
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    pid_t child = fork();
    if (child == 0) {
        if (fork() == 0) {
            prctl(PR_SET_NAME, "rucx-relay");
            close(ends[0]);
            close_all_but(ends[1], launcher);
            if (send_all(ends[1], "y", 1)) relay(ends[1], launcher, prefix);
        }
        _exit(0);
    }
    close(ends[1]);
    if (child > 0) waitpid(child, NULL, 0);
    int is_started = read(ends[0], &is_ready, 1) == 1 && dup2(ends[0], launcher) == launcher;
    close(ends[0]);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return is_started;
}

static int defines(const struct dl_phdr_info *object, void *function)
{
    Dl_info found;
    return function && dladdr(function, &found) && strcmp(found.dli_fname, object->dlpi_name) == 0;
}

static int names_symbol(const struct dl_phdr_info *object, const char *symbol)
{
    uintptr_t names = 0, size = 0;
    for (const Elf64_Phdr *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++) {
        if (part->p_type != PT_DYNAMIC) continue;
        for (const Elf64_Dyn *item = (void *)(object->dlpi_addr + part->p_vaddr); item->d_tag != DT_NULL; item++) {
            /* The loader has already added the object's address wherever it could write. */
            if (item->d_tag == DT_STRTAB) names = item->d_un.d_ptr + (part->p_flags & PF_W ? 0 : object->dlpi_addr);
            if (item->d_tag == DT_STRSZ) size = item->d_un.d_val;
        }
    }
    return names && memmem((void *)names, size, symbol, strlen(symbol) + 1);
}

struct inquiry {
    const char *text;
    /* Functions of the two objects that do not count: UCX itself, and an MPI whose calls come through this library. */
    void *ucx, *mpi;
};

/* Whether the object calls UCX and has the text, which even a stripped one keeps. */
static int has_inside(struct dl_phdr_info *object, size_t size, void *data)
{
    const struct inquiry *inquiry = data;
    (void)size;
    if (!names_symbol(object, "ucp_init_version") || defines(object, inquiry->ucx) || defines(object, inquiry->mpi))
        return 0;
    for (const Elf64_Phdr *part = object->dlpi_phdr; part < object->dlpi_phdr + object->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && (part->p_flags & (PF_R | PF_W)) == PF_R &&
            memmem((void *)(object->dlpi_addr + part->p_vaddr), part->p_filesz, inquiry->text, strlen(inquiry->text)))
            return 1;
    return 0;
}

/* The socket to a launcher that is spoken to in version 1 of PMI, or -1. */
static int launcher_socket(void)
{
    const char *number = getenv("PMI_FD"), *version = getenv("MPIR_CVAR_PMI_VERSION");
    struct stat file;
    /* A program that a rank starts may have the variable without the socket. */
    int is_socket = number && fstat(atoi(number), &file) == 0 && S_ISSOCK(file.st_mode);
    return is_socket && (!version || strcmp(version, "1") == 0) ? atoi(number) : -1;
}

__attribute__((constructor)) static void reach_static_mpi(void)
{
    const char *prefix = getenv("RUCX_SPAWN_PREFIX");
    int errno_before = errno, launcher = launcher_socket(), advises = getenv("RUCX_SPAWN_ADVICE") != NULL;
    if (prefix && *prefix && (launcher >= 0 || advises)) {
        void *ucx = dlsym(RTLD_NEXT, "ucp_init_version"), *mpi = dlsym(RTLD_NEXT, "PMPI_Comm_spawn");
        /* The program must not find our error. */
        dlerror();
        int is_unreached = launcher >= 0 && dl_iterate_phdr(has_inside, &(struct inquiry){"mcmd=", ucx, mpi})
                               ? !start_relay(launcher, prefix)
                               : advises && !mpi && dl_iterate_phdr(has_inside, &(struct inquiry){"MPI_Comm_spawn", ucx, mpi});
        if (is_unreached)
            dprintf(STDERR_FILENO,
                    "rucx: %s has its MPI linked in, so any children that it spawns will start on UCX and fail. "
                    "If it spawns any, put `rucx run` before the launcher\n",
                    program_invocation_name);
    }
    errno = errno_before;
}
