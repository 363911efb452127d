/* Preloaded, it refuses TCP_RTO_MAX_MS as Linux does before 6.15. The pauses between retransmissions then keep doubling. */
#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int is_refused(int level, int name) { return level == IPPROTO_TCP && name == 44 && (errno = ENOPROTOOPT); }

int setsockopt(int fd, int level, int name, const void *value, socklen_t len) {
    return is_refused(level, name) ? -1 : syscall(SYS_setsockopt, fd, level, name, value, len);
}

int getsockopt(int fd, int level, int name, void *value, socklen_t *len) {
    return is_refused(level, name) ? -1 : syscall(SYS_getsockopt, fd, level, name, value, len);
}
