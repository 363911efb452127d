// The helpers outside UCP that MPIs and ucx_perftest call. Most have no header in rucx.
#include "harness.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <ucm/api/ucm.h>
#include <ucs/debug/log_def.h>
#include <ucs/memory/memtype_cache.h>

typedef struct {
    char *start;
    size_t length, capacity;
} buffer_t;

void ucs_snprintf_safe(char *, size_t, const char *, ...), ucs_snprintf_zero(char *, size_t, const char *, ...);
char *ucs_strncpy_safe(char *, const char *, size_t);
void ucs_strncpy_zero(char *, const char *, size_t);
void ucs_string_buffer_appendf(buffer_t *, const char *, ...), ucs_string_buffer_rtrim(buffer_t *, const char *);
const char *ucs_string_buffer_cstr(const buffer_t *);
void ucs_string_buffer_cleanup(buffer_t *);

OWN_CASE(text_helpers_keep_within_their_room) {
    char text[8] = "#######";
    ucs_snprintf_safe(text, 6, "%s%d%.1f", "a", 12, 0.5);
    CHECK(memcmp(text, "a120.\0#", 8) == 0);
    ucs_snprintf_zero(text, 6, "%d", 7);
    CHECK(memcmp(text, "7\0\0\0\0\0#", 8) == 0);
    CHECK(strcmp(ucs_strncpy_safe(text, "abcdefgh", 5), "abcd") == 0);
    ucs_strncpy_zero(text, "x", 6);
    CHECK(memcmp(text, "x\0\0\0\0\0#", 8) == 0);

    buffer_t growing = {0}, fixed[] = {{text, 0, 6 | 1}, {text, 0, 6 | (size_t)1 << 63}};
    for (int i = 0; i < 1000; i++) ucs_string_buffer_appendf(&growing, "%03d, ", i);
    ucs_string_buffer_rtrim(&growing, ", ");
    CHECK(strcmp(ucs_string_buffer_cstr(&growing) + 4990, "998, 999") == 0);
    ucs_string_buffer_cleanup(&growing);
    for (size_t i = 0; i < COUNT(fixed); i++) {
        ucs_string_buffer_appendf(&fixed[i], "%zu234567", i);
        CHECK(text[0] == '0' + i && strlen(text) == 5 && text[6] == '#');
    }
}

void ucs_fatal_error_format(const char *, unsigned, const char *, const char *, ...);

OWN_CASE(a_programs_log_lines_and_last_words_come_out) {
    int output = memfd_create("output", 0), status;
    pid_t child = fork();
    if (!child) {
        dup2(output, STDOUT_FILENO);
        dup2(output, STDERR_FILENO);
        ucs_log_dispatch("dir/file.c", 12, "f", 1, NULL, "error %d", 34);
        ucs_log_dispatch("dir/file.c", 13, "f", 5, NULL, "chatter");
        ucs_fatal_error_format("file.c", 14, "f", "fatal %s", "words");
        _Exit(0);
    }
    char said[1024] = "";
    CHECK(waitpid(child, &status, 0) == child && status != 0 && pread(output, said, sizeof said - 1, 0) > 0);
    CHECK(strstr(said, "file.c:12: error 34") && !strstr(said, "chatter") && strstr(said, "fatal words"));
}

size_t ucs_get_page_size(void);
long ucs_sys_get_num_cpus(void);
int ucs_sys_getaffinity(cpu_set_t *), ucs_sys_setaffinity(cpu_set_t *);
uint64_t ucs_generate_uuid(uint64_t);
void *ucs_malloc(size_t, const char *), ucs_free(void *), ucs_close_fd(int *);
ucs_status_t ucs_socket_setopt(int, int, int, const void *, socklen_t),
    ucs_sock_port_from_string(const char *, uint16_t *);
const char *ucs_sockaddr_str(const void *, char *, size_t);
extern int ucs_global_opts;
extern const char *ucs_memory_type_descs[];

OWN_CASE(system_helpers_agree_with_the_system) {
    CHECK(ucs_get_page_size() == getpagesize() && ucs_generate_uuid(1) != ucs_generate_uuid(1));
    cpu_set_t one, now;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(ucs_sys_setaffinity(&one) == 0 && ucs_sys_getaffinity(&now) == 0 && CPU_EQUAL(&one, &now));
    CHECK(sched_getcpu() < ucs_sys_get_num_cpus());
    ucs_free(memset(ucs_malloc(100, "name"), 1, 100));
    CHECK(ucs_global_opts == 2 && strcmp(ucs_memory_type_names[UCS_MEMORY_TYPE_CUDA], "cuda") == 0);
    CHECK(strstr(ucs_memory_type_descs[UCS_MEMORY_TYPE_HOST], "host"));

    int fd = socket(AF_INET, SOCK_STREAM, 0), closed = fd, on = 1;
    OK(ucs_socket_setopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on));
    ucs_close_fd(&fd);
    CHECK(fd == -1 && ucs_socket_setopt(closed, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != UCS_OK);
    uint16_t port;
    EXPECT(ucs_sock_port_from_string("65536", &port), UCS_ERR_INVALID_PARAM);
    OK(ucs_sock_port_from_string("13337", &port));
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    CHECK(strcmp(ucs_sockaddr_str(&address, zeroed(64), 64), "127.0.0.1:13337") == 0);
}

#ifdef __x86_64__
extern int ucs_arch_x86_enable_rdtsc;
void ucs_x86_init_tsc_freq(void);

static uint64_t ticks(void) {
    if (ucs_arch_x86_enable_rdtsc != 1) return 0;
    return ucs_x86_init_tsc_freq(), __builtin_ia32_rdtsc();
}
#else
static uint64_t ticks(void) {
    uint64_t count;
    __asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(count));
    return count;
}
#endif

double ucs_get_cpu_clocks_per_sec(void);

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

// The counter's reading lies between an inner and an outer one of the system's clock, however busy the machine is.
OWN_CASE(the_clock_rate_is_that_of_the_counter) {
    CHECK(ticks() > 0);
    double outer = -seconds();
    uint64_t start = ticks();
    double inner = -seconds();
    usleep(20000);
    inner += seconds();
    double counted = (ticks() - start) / ucs_get_cpu_clocks_per_sec();
    outer += seconds();
    CHECK(counted > 0.98 * inner && counted < 1.02 * outer);
}

ucs_status_t ucs_empty_function_return_success(void);
void ucs_load_modules(const char *, const char *), ucs_empty_function(void), ucp_device_mem_list_release(void *);
void *ucs_stats_get_root(void);

OWN_CASE(hooks_succeed_and_lists_are_empty) {
    ucm_set_external_event(1);
    OK(ucm_test_events(1));
    OK(ucm_test_external_events(1));
    ucm_vm_munmap(&a, sizeof a);
    ucs_memtype_cache_update(&a, sizeof a, UCS_MEMORY_TYPE_CUDA, UCS_SYS_DEVICE_ID_UNKNOWN, 0);
    EXPECT(ucs_memtype_cache_lookup(&a, sizeof a, NULL), UCS_ERR_NO_ELEM);
    ucs_load_modules("uct", "ib");
    ucs_empty_function();
    ucp_device_mem_list_release(NULL);
    OK(ucs_empty_function_return_success());
    CHECK(!ucs_stats_get_root());
}
