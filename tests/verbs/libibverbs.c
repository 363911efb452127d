/* A stand-in for libibverbs.so.1: reliable queue pairs between the processes of one machine.
 *
 * FAKE_VERBS_DIR names a directory that they share. It holds the queues, a sysfs for each process and a log.
 * FAKE_VERBS_HOST is a number below 8 that gives the process's ports their addresses.
 * FAKE_VERBS_HASTE makes the cards' clock, by which they send again, run that many times as fast.
 * FAKE_VERBS_OLD_KERNEL, if set, says that a fork does not copy pinned pages.
 * FAKE_VERBS lists the process's devices, as "mlx5_0,fabric=1 mlx5_1,roce,cpus=0-3". A device's words:
 *
 *   fabric=N   Only devices on one fabric reach each other.
 *   roce       Ethernet, with a version 2 IPv4 address. Otherwise InfiniBand.
 *   net=N      That address is 10.0.N.x, and not 10.0.0.x. The x is 1 + 16 * the host + the device's place.
 *   tclass=N   The traffic class that the administrator has given the port.
 *   slow       It runs at 100 Gb/s, and not at 400.
 *   down       Its port is not active.
 *   cpus=LIST  Its local_cpulist.
 *   node=N     Its numa_node.
 *   grh        It sets IBV_QPF_GRH_REQUIRED, and neither sends nor takes packets with no routing header.
 *   limited    Its partitions are 0x7fff and 0x8001, and not 0xffff. Two limited members cannot talk.
 *   inline=N   It refuses a queue pair that asks for more, and leaves errno alone, as bnxt_re does.
 *   nosrq      It has no shared receive queues.
 *   noroute    It finds no route to any peer, as when RoCE cannot resolve a neighbour.
 *   strict     It refuses IBV_ACCESS_RELAXED_ORDERING, as an old library does.
 *   memlock    Regions, and send queues of mlx5's size, count against RLIMIT_MEMLOCK.
 *   pairs=N    It has room for N queue pairs in this process.
 *   eagain     It says EAGAIN, and not ENOMEM, when it has no more.
 *   undrained  It never says that a stopped queue pair is done with its receive buffers.
 *   lag        No work request ends inside its post. With lag=N, an idle queue waits for N ms first.
 *   renumber   Once its link has been down, it has another LID. On RoCE, its address is then at index 2 of its table,
 *              and a version 1 entry that reaches nobody has taken index 0.
 *   cut=N      Its link goes down after N work requests,
 *   flap=N     and comes back after N seconds,
 *   again=N    only to go down again after each N more.
 *   atomics    Only atomics count for that.
 *   transfers  Only reads and writes that have data do.
 *   unacked    The request at which it goes down has arrived. Only its acknowledgement, or a read's answer, is lost.
 *   unacked=N  The same for the next N packets of that queue pair, which may end in the middle of a write.
 *   frozen     Asked which sequence number it expects, it gives the first one of all.
 *   miscount=N Once it has taken a packet, it gives one that is N too high.
 *
 * A link is also down while the directory has a file down.HOST.DEVICE. Each line of verbs.log is the host, the device,
 * what happened and an amount. A queue pair with no shared receive queue is "bare": it takes no messages, only its making
 * is logged, and its requests do not count towards a cut.
 *
 * Like a card, it checks keys, rights, addresses, partitions, sequence numbers and the depth of each queue; and it
 * sends again until its retries are spent. What a card would answer with a fault ends the process. Work is done inside
 * the post, or later by a thread. It has no rdma_cm, and does not use a queue's number twice.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova2

enum { HOSTS = 8, DEVICES = 16, QUEUES = 1024, PAIRS = 4096, REGIONS = 16384 };
enum { COMPLETIONS = 8192, RECEIVES = 4096, PIECES = 30, MOST_INLINE = 828, FULL_MEMBER = 0x8000 };

/* What all the processes see. */
static struct fabric {
    pthread_mutex_t lock;
    bool is_made;
    unsigned queues, pairs, keys;
    struct port {
        char down_file[96];
        int fabric;
        bool is_roce, needs_header, renumbers, is_renumbered;
        union ibv_gid gid;
        double down_until;
    } port[HOSTS * DEVICES];
    struct completions {
        unsigned head, tail, room, channel;
        bool is_armed;
        /* `frees` is how many of the send queue's requests have left it once this is polled. */
        struct completion { struct ibv_wc wc; unsigned frees; } entries[COMPLETIONS];
    } cq[QUEUES];
    struct receives {
        unsigned head, tail, room;
        struct receive { uint64_t id; struct ibv_sge into; } entries[RECEIVES];
    } srq[QUEUES];
    struct end {
        pid_t pid;
        void *heartbeat;
        unsigned port, events, cq, srq, peer, state, access, first_sent, first_received;
        long mtu, taken; /* In bytes, and in packets. */
        uint16_t partition;
        struct ibv_ah_attr path;
        bool has_received, is_bare;
    } qp[PAIRS];
    struct region {
        unsigned key, port, access;
        pid_t pid;
        uint64_t start, len, shift; /* The processor finds its bytes `shift` further on. See gpudirect.c. */
    } mr[REGIONS];
} *fabric;

struct device {
    struct ibv_device listed;
    char words[256];
    unsigned port;
    long carried, pairs;
};

struct context {
    struct ibv_context opened;
    unsigned events;
};

struct request {
    struct ibv_send_wr wr;
    long before, packets; /* How many packets the earlier requests have, and this one. */
    struct ibv_sge pieces[PIECES];
    char inlined[MOST_INLINE];
};

struct pair {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    size_t pinned;
    struct request *requests;
    unsigned posted, ended, freed, retries, retries_left, unacknowledged_events;
    double timeout, retry_at;
    long packets, unacked; /* How many have been posted, and how many more will arrive though the link is down. */
    bool is_drained;
};

static struct device devices[DEVICES];
static struct pair *pairs[PAIRS];
static int device_count, host, log_fd;
static const char *dir;
static size_t pinned;
static double haste;
static bool has_registered, has_thread;

static void die(const char *why) { fprintf(stderr, "the stand-in for libibverbs: %s\n", why), abort(); }
static void unlock(void) { pthread_mutex_unlock(&fabric->lock); }
static struct device *of(struct ibv_context *context) { return (struct device *)context->device; }

static void lock(void) {
    if (pthread_mutex_lock(&fabric->lock) == EOWNERDEAD) pthread_mutex_consistent(&fabric->lock);
}

static double seconds(void) {
    struct timespec now;
    return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec + now.tv_nsec * 1e-9;
}

static double card_clock(void) { return seconds() * haste; }

/* What follows ",name" or ",name=" among a device's words, or null. */
static const char *word(struct device *device, const char *name) {
    size_t len = strlen(name);
    for (const char *at = device->words; (at = strchr(at, ','));)
        if (!strncmp(++at, name, len) && strchr(",=", at[len])) return at + len + (at[len] == '=');
    return NULL;
}

static long number(struct device *device, const char *name, long otherwise) {
    return word(device, name) ? atol(word(device, name)) : otherwise;
}

static void note(struct ibv_context *context, const char *what, size_t amount) {
    dprintf(log_fd, "%d %s %s %zu\n", host, context ? context->device->name : "-", what, amount);
}

static void note_pair(struct pair *pair, const char *what, size_t amount) {
    if (!fabric->qp[pair->qp.qp_num].is_bare) note(pair->qp.context, what, amount);
}

/* Opens a file under the directory, making its parents. One that does not block is a FIFO. */
static int open_under(int flags, const char *format, ...) {
    char path[512];
    va_list arguments;
    va_start(arguments, format);
    int start = snprintf(path, sizeof path, "%s/", dir);
    vsnprintf(path + start, sizeof path - start, format, arguments);
    va_end(arguments);
    for (char *slash = path + start; (slash = strchr(slash, '/')); *slash++ = '/') *slash = 0, mkdir(path, 0700);
    if (flags & O_NONBLOCK) mkfifo(path, 0600);
    int fd = open(path, flags | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0) die(strerror(errno));
    return fd;
}

static int open_channel(unsigned channel) { return open_under(O_RDWR | O_NONBLOCK, "channel.%u", channel); }

static void signal_channel(unsigned channel, const void *bytes, size_t len) {
    int fd = open_channel(channel);
    if (write(fd, bytes, len) != (ssize_t)len) die("a channel overflowed");
    close(fd);
}

static void publish(struct device *device, const char *file, const char *label, const char *text) {
    if (!text) return;
    int fd = open_under(O_WRONLY, "sys.%d/class/infiniband/%s/%s", host, device->listed.name, file);
    dprintf(fd, "%s%.*s\n", label, (int)strcspn(text, ","), text);
    close(fd);
}

/* The data path. All of it runs under the lock. */

static void complete(unsigned queue, struct ibv_wc wc, unsigned frees) {
    struct completions *cq = &fabric->cq[queue];
    if (cq->tail - cq->head == cq->room) die("a completion queue overflowed");
    cq->entries[cq->tail++ % COMPLETIONS] = (struct completion){wc, frees};
    if (cq->is_armed) signal_channel(cq->channel, "", 1);
    cq->is_armed = false;
}

static void raise_event(struct end *end, enum ibv_event_type kind) {
    signal_channel(end->events, (unsigned[]){kind, end - fabric->qp}, 2 * sizeof(unsigned));
}

static void enter_error(struct end *end) {
    if (end->state != IBV_QPS_ERR && !end->is_bare) raise_event(end, IBV_EVENT_QP_LAST_WQE_REACHED);
    end->state = IBV_QPS_ERR;
}

static bool is_up(struct port *port) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", dir, port->down_file);
    bool is_up = card_clock() >= port->down_until && access(path, F_OK);
    if (!is_up && port->renumbers) port->is_renumbered = true;
    return is_up;
}

static unsigned lid(struct port *port) { return port->is_roce ? 0 : port - fabric->port + 1 + 1000 * port->is_renumbered; }
static int gid_index(struct port *port) { return port->is_roce && port->is_renumbered ? 2 : 0; }

static bool leads_to(struct end *near, struct end *far) {
    struct port *to = &fabric->port[far->port];
    bool is_addressed = near->path.is_global ? !memcmp(&near->path.grh.dgid, &to->gid, sizeof to->gid) : !to->needs_header;
    if (near->path.is_global && near->path.grh.sgid_index != gid_index(&fabric->port[near->port])) return false;
    return is_addressed && (to->is_roce || near->path.dlid == lid(to)) && &fabric->qp[near->peer] == far;
}

/* Whether a packet would arrive, and its acknowledgement come back, if both links were up. */
static bool is_answered(struct end *near, struct end *far) {
    struct port *from = &fabric->port[near->port], *to = &fabric->port[far->port];
    bool share_partition = !((near->partition ^ far->partition) & ~FULL_MEMBER) && (near->partition | far->partition) & FULL_MEMBER;
    return (far->state == IBV_QPS_RTR || far->state == IBV_QPS_RTS) && from->fabric == to->fabric &&
           from->is_roce == to->is_roce && share_partition && leads_to(near, far) && leads_to(far, near) &&
           near->first_sent == far->first_received &&
           process_vm_readv(far->pid, &(struct iovec){&(char){0}, 1}, 1, &(struct iovec){far->heartbeat, 1}, 1, 0) == 1;
}

static bool allows(struct end *end, unsigned key, uint64_t start, uint64_t len, unsigned access) {
    struct region *mr = &fabric->mr[key % REGIONS];
    return key && mr->key == key && mr->pid == end->pid && mr->port == end->port && (mr->access & access) == access &&
           start >= mr->start && len <= mr->len && start - mr->start <= mr->len - len;
}

static enum ibv_wc_status refuse(struct end *far, enum ibv_wc_status status) {
    raise_event(far, status == IBV_WC_REM_ACCESS_ERR ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR);
    return enter_error(far), status;
}

static enum ibv_wc_status apply_atomic(struct end *far, struct ibv_send_wr *wr, struct iovec *old) {
    struct iovec remote = {(void *)wr->wr.atomic.remote_addr, 8};
    if (wr->num_sge != 1 || old->iov_len != 8 || wr->wr.atomic.remote_addr % 8) return refuse(far, IBV_WC_REM_INV_REQ_ERR);
    if (!(far->access & IBV_ACCESS_REMOTE_ATOMIC) ||
        !allows(far, wr->wr.atomic.rkey, wr->wr.atomic.remote_addr, 8, IBV_ACCESS_REMOTE_ATOMIC) ||
        process_vm_readv(far->pid, old, 1, &remote, 1, 0) != 8)
        return refuse(far, IBV_WC_REM_ACCESS_ERR);
    uint64_t was = *(uint64_t *)old->iov_base, operand = wr->wr.atomic.compare_add;
    uint64_t now = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? was + operand : was == operand ? wr->wr.atomic.swap : was;
    if (now != was) process_vm_writev(far->pid, &(struct iovec){&now, 8}, 1, &remote, 1, 0);
    return IBV_WC_SUCCESS;
}

/* Leaves only the bytes between two offsets. */
static void narrow(struct iovec *parts, int count, size_t from, size_t to) {
    for (; count--; parts++) {
        size_t len = parts->iov_len, start = MIN(from, len), end = MIN(to, len);
        *parts = (struct iovec){parts->iov_base + start, end - start}, from -= start, to -= end;
    }
}

/* One try, which gets no answer if it `is_unacked`. The two statuses for spent retries say why another is needed. */
static enum ibv_wc_status carry(struct pair *pair, struct request *request, bool is_unacked) {
    struct ibv_send_wr *wr = &request->wr;
    struct end *near = &fabric->qp[pair->qp.qp_num], *far = &fabric->qp[near->peer];
    bool is_send = wr->opcode == IBV_WR_SEND_WITH_IMM, is_outward = is_send || wr->opcode == IBV_WR_RDMA_WRITE;
    struct iovec local[PIECES], remote = {(void *)wr->wr.rdma.remote_addr, 0};
    if (near->state != IBV_QPS_RTS) return IBV_WC_WR_FLUSH_ERR;
    for (int index = 0; index < wr->num_sge; index++) {
        struct ibv_sge piece = wr->sg_list[index];
        if (!(wr->send_flags & IBV_SEND_INLINE) &&
            !allows(near, piece.lkey, piece.addr, piece.length ?: 1U << 31, is_outward ? 0 : IBV_ACCESS_LOCAL_WRITE))
            return IBV_WC_LOC_PROT_ERR;
        if (!(wr->send_flags & IBV_SEND_INLINE)) piece.addr += fabric->mr[piece.lkey % REGIONS].shift;
        local[index] = (struct iovec){(void *)piece.addr, piece.length}, remote.iov_len += piece.length;
    }
    if (!is_answered(near, far)) return IBV_WC_RETRY_EXC_ERR;
    if (!is_unacked && !(is_up(&fabric->port[near->port]) && is_up(&fabric->port[far->port]))) return IBV_WC_RETRY_EXC_ERR;
    /* No packet is taken twice, but a read is answered again. */
    long had = MIN(far->taken - request->before, request->packets);
    long fresh = MIN(request->packets - had, is_unacked ? pair->unacked : LONG_MAX);
    pair->unacked = is_unacked ? pair->unacked - fresh : 0;
    if (!fresh && (is_unacked || wr->opcode != IBV_WR_RDMA_READ)) return IBV_WC_SUCCESS;
    if (had + fresh < request->packets && wr->opcode != IBV_WR_RDMA_WRITE) return IBV_WC_RETRY_EXC_ERR;
    if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        enum ibv_wc_status status = apply_atomic(far, wr, local);
        return far->taken += !status, note_pair(pair, "atomic", 8), status;
    }
    struct ibv_wc arrival = {.opcode = IBV_WC_RECV, .byte_len = remote.iov_len, .qp_num = near->peer,
                             .wc_flags = IBV_WC_WITH_IMM, .imm_data = wr->imm_data};
    if (is_send) {
        struct receives *srq = &fabric->srq[far->srq];
        if (far->is_bare || srq->head == srq->tail) return IBV_WC_RNR_RETRY_EXC_ERR;
        struct receive buffer = srq->entries[srq->head++ % RECEIVES];
        if (buffer.into.length < remote.iov_len) return refuse(far, IBV_WC_REM_INV_REQ_ERR);
        if (!allows(far, buffer.into.lkey, buffer.into.addr, buffer.into.length, IBV_ACCESS_LOCAL_WRITE))
            return refuse(far, IBV_WC_REM_OP_ERR);
        arrival.wr_id = buffer.id, remote.iov_base = (void *)buffer.into.addr;
    } else {
        unsigned right = is_outward ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
        if (!(far->access & right) || (remote.iov_len && !allows(far, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, remote.iov_len, right)))
            return refuse(far, IBV_WC_REM_ACCESS_ERR);
        remote.iov_base += fabric->mr[wr->wr.rdma.rkey % REGIONS].shift;
        size_t from = is_outward ? had * near->mtu : 0, to = is_outward || !is_unacked ? (had + fresh) * near->mtu : 0;
        narrow(local, wr->num_sge, from, to), narrow(&remote, 1, from, to);
    }
    __auto_type copy = is_outward ? process_vm_writev : process_vm_readv;
    if (remote.iov_len && copy(far->pid, local, wr->num_sge, &remote, 1, 0) != (ssize_t)remote.iov_len)
        return errno == ESRCH ? IBV_WC_RETRY_EXC_ERR : refuse(far, IBV_WC_REM_ACCESS_ERR);
    far->taken += fresh, note_pair(pair, is_send ? "send" : "rdma", remote.iov_len);
    if (is_send) far->has_received = true, complete(far->cq, arrival, 0);
    return IBV_WC_SUCCESS;
}

/* Counts a request that is tried for the first time, and takes the link down if that is due. */
static void count(struct pair *pair, struct request *request) {
    struct ibv_send_wr *wr = &request->wr;
    struct device *device = of(pair->qp.context);
    if (fabric->qp[pair->qp.qp_num].is_bare) return;
    if (word(device, "atomics") && wr->opcode != IBV_WR_ATOMIC_FETCH_AND_ADD) return;
    if (word(device, "transfers") && (wr->opcode == IBV_WR_SEND_WITH_IMM || !wr->num_sge)) return;
    long cut = number(device, "cut", -1), again = number(device, "again", 0), past = device->carried++ - cut;
    if (cut < 0 || past < 0 || (again ? past % again : past)) return;
    if (word(device, "unacked")) pair->unacked = number(device, "unacked", 0) ?: request->packets;
    fabric->port[device->port].down_until = word(device, "flap") ? card_clock() + number(device, "flap", 0) : INFINITY;
    note(pair->qp.context, "cut", wr->opcode);
}

static void carry_unacked(struct pair *pair) {
    for (unsigned next = pair->ended; pair->unacked && next != pair->posted; next++)
        if (carry(pair, &pair->requests[next % pair->cap.max_send_wr], true)) pair->unacked = 0;
}

/* Ends as many of a queue's requests as can end now. */
static void work(struct pair *pair) {
    while (pair->ended != pair->posted) {
        struct request *request = &pair->requests[pair->ended % pair->cap.max_send_wr];
        struct ibv_send_wr *wr = &request->wr;
        if (!pair->retry_at && fabric->qp[pair->qp.qp_num].state == IBV_QPS_RTS) count(pair, request);
        carry_unacked(pair);
        bool is_due = pair->retry_at && card_clock() >= pair->retry_at;
        bool is_spent = is_due && !pair->retries_left && fabric->qp[pair->qp.qp_num].state == IBV_QPS_RTS;
        enum ibv_wc_status status = is_spent ? IBV_WC_RETRY_EXC_ERR : carry(pair, request, false);
        if (status == IBV_WC_RNR_RETRY_EXC_ERR) {
            pair->retry_at = card_clock(), pair->retries_left = pair->retries + 1;
            return;
        }
        if (status == IBV_WC_RETRY_EXC_ERR && !is_spent) {
            if (!pair->retry_at) pair->retries_left = pair->retries, note_pair(pair, "unanswered", 0);
            if (!pair->retry_at || is_due) pair->retry_at = card_clock() + pair->timeout;
            pair->retries_left -= is_due;
            return;
        }
        pair->retry_at = 0, pair->ended++;
        if (status) enter_error(&fabric->qp[pair->qp.qp_num]);
        if (status || wr->send_flags & IBV_SEND_SIGNALED)
            complete(pair->qp.send_cq->handle, (struct ibv_wc){.wr_id = wr->wr_id, .status = status, .qp_num = pair->qp.qp_num}, pair->ended);
    }
}

static void *send_again(void *unused) {
    for (;; usleep(2000)) {
        lock();
        for (unsigned index = 1; index <= fabric->pairs; index++) {
            struct pair *pair = pairs[index];
            if (pair && pair->retry_at && (card_clock() >= pair->retry_at || fabric->qp[index].state == IBV_QPS_ERR)) work(pair);
        }
        unlock();
    }
    return unused;
}

static void start_sending_again(void) {
    sigset_t all, before;
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&(pthread_t){0}, NULL, send_again, NULL)) die("cannot start a thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL), has_thread = true;
}

static int enqueue(struct pair *pair, struct ibv_send_wr *wr) {
    if (fabric->qp[pair->qp.qp_num].state < IBV_QPS_RTS || (unsigned)wr->num_sge > pair->cap.max_send_sge) return EINVAL;
    if (pair->posted - pair->freed == pair->cap.max_send_wr) return ENOMEM;
    struct request *request = &pair->requests[pair->posted % pair->cap.max_send_wr];
    request->wr = *wr, request->wr.sg_list = request->pieces;
    size_t inlined = 0, len = 0;
    for (int index = 0; index < wr->num_sge; index++) {
        struct ibv_sge *piece = &request->pieces[index];
        *piece = wr->sg_list[index], len += piece->length;
        if (!(wr->send_flags & IBV_SEND_INLINE)) continue;
        if (inlined + piece->length > pair->cap.max_inline_data) return ENOMEM;
        piece->addr = (uintptr_t)memcpy(request->inlined + inlined, (void *)piece->addr, piece->length);
        inlined += piece->length;
    }
    request->before = pair->packets, request->packets = len ? howmany(len, fabric->qp[pair->qp.qp_num].mtu) : 1;
    return pair->packets += request->packets, pair->posted++, 0;
}

/* A later packet that arrives has the peer ask for the earlier ones, so a post tries those again too. */
static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    struct pair *pair = (struct pair *)qp;
    int error = 0;
    for (lock(); wr && !(error = enqueue(pair, wr));) wr = wr->next;
    if (!word(of(qp->context), "lag")) work(pair);
    else if (!pair->retry_at)
        pair->retry_at = card_clock() + 1e-3 * number(of(qp->context), "lag", 0), pair->retries_left = pair->retries + 1;
    if (pair->retry_at && !has_thread) start_sending_again();
    return *bad = wr, unlock(), error;
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    struct receives *srq = &fabric->srq[queue->handle];
    for (lock(); wr && srq->tail - srq->head < srq->room; wr = wr->next)
        srq->entries[srq->tail++ % RECEIVES] = (struct receive){wr->wr_id, *wr->sg_list};
    return *bad = wr, unlock(), wr ? ENOMEM : 0;
}

static int poll_cq(struct ibv_cq *queue, int most, struct ibv_wc *into) {
    struct completions *cq = &fabric->cq[queue->handle];
    int count = 0;
    for (lock(); count < most && cq->head != cq->tail;) {
        struct completion entry = cq->entries[cq->head++ % COMPLETIONS];
        if (!pairs[entry.wc.qp_num]) continue;
        if (entry.frees) pairs[entry.wc.qp_num]->freed = entry.frees;
        into[count++] = entry.wc;
    }
    return unlock(), count;
}

static int arm(struct ibv_cq *cq, int solicited) { return lock(), fabric->cq[cq->handle].is_armed = true, unlock(), 0; }

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **context) {
    return read(channel->fd, &(char){0}, 1) == 1 ? 0 : -1;
}

/* A queue pair that has been receiving holds a buffer when it fails, and flushes it as late as a card may. */
int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    unsigned said[2];
    struct pair *pair = NULL;
    for (lock(); !pair && read(context->async_fd, said, sizeof said) == sizeof said;)
        if (said[0] != IBV_EVENT_QP_LAST_WQE_REACHED || !word(of(context), "undrained")) pair = pairs[said[1]];
    if (!pair) return unlock(), errno = EAGAIN, -1;
    *event = (struct ibv_async_event){.element.qp = &pair->qp, .event_type = said[0]};
    pair->unacknowledged_events++;
    struct end *end = &fabric->qp[said[1]];
    struct receives *srq = &fabric->srq[end->srq];
    if (said[0] == IBV_EVENT_QP_LAST_WQE_REACHED) {
        struct ibv_wc flushed = {srq->entries[srq->head % RECEIVES].id, IBV_WC_WR_FLUSH_ERR, IBV_WC_RECV, .qp_num = said[1]};
        if (end->has_received && srq->head != srq->tail) srq->head++, complete(end->cq, flushed, 0);
        pair->is_drained = true;
    }
    return unlock(), 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    lock(), ((struct pair *)event->element.qp)->unacknowledged_events--, unlock();
}

/* Devices. */

static void join_fabric(void) {
    int fd = open_under(O_RDWR, "fabric");
    if (flock(fd, LOCK_EX) || ftruncate(fd, sizeof *fabric)) die(strerror(errno));
    if ((fabric = mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)) == MAP_FAILED) die(strerror(errno));
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED), pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    if (!fabric->is_made) pthread_mutex_init(&fabric->lock, &kind);
    fabric->is_made = true;
    flock(fd, LOCK_UN), close(fd);
}

static void add_device(char *words) {
    struct device *device = &devices[device_count];
    struct ibv_device *listed = &device->listed;
    device->port = host * DEVICES + device_count++;
    snprintf(device->words, sizeof device->words, "%s", words);
    words[strcspn(words, ",")] = 0;
    snprintf(listed->name, sizeof listed->name, "%s", words);
    snprintf(listed->ibdev_path, sizeof listed->ibdev_path, "%s/sys.%d/class/infiniband/%s", dir, host, words);
    listed->node_type = IBV_NODE_CA, listed->transport_type = IBV_TRANSPORT_IB;

    struct port *port = &fabric->port[device->port];
    snprintf(port->down_file, sizeof port->down_file, "down.%d.%s", host, listed->name);
    port->fabric = number(device, "fabric", 0), port->is_roce = word(device, "roce");
    port->needs_header = port->is_roce || word(device, "grh"), port->renumbers = word(device, "renumber");
    port->gid = port->is_roce ? (union ibv_gid){{[10] = 255, 255, 10, 0, number(device, "net", 0), device->port + 1}}
                              : (union ibv_gid){{0xfe, 0x80, [15] = device->port + 1}};
    publish(device, "device/local_cpulist", "", word(device, "cpus"));
    publish(device, "device/numa_node", "", word(device, "node"));
    publish(device, "tc/1/traffic_class", "Global tclass=", word(device, "tclass"));
    publish(device, "ports/1/gid_attrs/types/0", "", port->is_roce ? "RoCE v2" : "IB/RoCE v1");
}

static void forget_parent(void) { memset(pairs, 0, sizeof pairs), has_thread = false; }

static void start_once(void) {
    if (!(dir = getenv("FAKE_VERBS_DIR"))) die("FAKE_VERBS_DIR is not set");
    host = atoi(getenv("FAKE_VERBS_HOST") ?: "0") % HOSTS, haste = atof(getenv("FAKE_VERBS_HASTE") ?: "1");
    join_fabric(), pthread_atfork(NULL, NULL, forget_parent);
    log_fd = open_under(O_WRONLY | O_APPEND, "verbs.log");
    char *list = strdup(getenv("FAKE_VERBS") ?: "");
    for (char *words; device_count < DEVICES && (words = strsep(&list, " ")) && *words;) add_device(words);
}

static void start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_once);
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return getenv("FAKE_VERBS_OLD_KERNEL") ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

int ibv_fork_init(void) {
    start();
    if (has_registered) return EINVAL;
    return note(NULL, "fork-init", 0), 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    start();
    struct ibv_device **list = calloc(device_count + 1, sizeof *list);
    for (int index = 0; index < device_count; index++) list[index] = &devices[index].listed;
    if (count) *count = device_count;
    return list;
}

static unsigned next_queue(void) {
    lock();
    unsigned number = fabric->queues++;
    if (number >= QUEUES) die("too many queues");
    return unlock(), number;
}

#define MAKE(type, ...) memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type))

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    unsigned events = next_queue();
    struct ibv_context_ops ops = {.post_send = post_send, .post_srq_recv = post_srq_recv, .poll_cq = poll_cq, .req_notify_cq = arm};
    return MAKE(struct context, {.device = device, .ops = ops, .cmd_fd = eventfd(0, EFD_CLOEXEC), .async_fd = open_channel(events)}, events);
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    *limits = (struct ibv_device_attr){
        .max_mr_size = -1, .max_qp = PAIRS, .max_qp_wr = 32768, .max_sge = PIECES, .max_sge_rd = PIECES,
        .max_cqe = COMPLETIONS, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .max_srq_wr = RECEIVES,
        .max_srq = word(of(context), "nosrq") ? 0 : QUEUES, .max_srq_sge = 1, .phys_port_cnt = 1, .atomic_cap = IBV_ATOMIC_HCA};
    return 0;
}

int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *into) {
    struct device *device = of(context);
    struct port *port = &fabric->port[device->port];
    struct ibv_port_attr attr = {
        .state = is_up(port) && !word(device, "down") ? IBV_PORT_ACTIVE : IBV_PORT_DOWN, .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096, .gid_tbl_len = 3, .max_msg_sz = 1 << 30, .pkey_tbl_len = 2,
        .lid = lid(port), .active_width = 2, .active_speed = word(device, "slow") ? 32 : 128,
        .link_layer = port->is_roce ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = port->needs_header ? IBV_QPF_GRH_REQUIRED : 0};
    return memcpy(into, &attr, offsetof(struct ibv_port_attr, flags) + 1), 0;
}

int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid) {
    struct device *device = of(context);
    struct port *ours = &fabric->port[device->port];
    if (gid_index(ours)) {
        publish(device, "ports/1/gid_attrs/types/0", "", "IB/RoCE v1");
        publish(device, "ports/1/gid_attrs/types/2", "", "RoCE v2");
    }
    *gid = !index || index == gid_index(ours) ? ours->gid : (union ibv_gid){0};
    return index < 3 ? 0 : -1;
}

static uint16_t partition(struct device *device, int index) {
    return (word(device, "limited") ? (uint16_t[]){0x7fff, 0x8001} : (uint16_t[]){0xffff, 0})[index % 2];
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *key) {
    return *key = htobe16(partition(of(context), index)), 0;
}

/* Memory. A registration takes 16 us, and 0.06 ns for each byte. */

static bool charge(struct ibv_context *context, size_t bytes) {
    struct rlimit limit;
    getrlimit(RLIMIT_MEMLOCK, &limit);
    lock();
    bool fits = !word(of(context), "memlock") || pinned + bytes <= limit.rlim_cur;
    pinned += fits ? bytes : 0, has_registered = true;
    return unlock(), fits;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t len, uint64_t iova, unsigned access) {
    double until = seconds() + 16e-6 + 0.06e-9 * len;
    size_t offset = (uintptr_t)start % getpagesize();
    bool is_relaxed = access & IBV_ACCESS_RELAXED_ORDERING;
    if (!len || iova != (uintptr_t)start || (is_relaxed && word(of(pd->context), "strict")) ||
        (access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) && !(access & IBV_ACCESS_LOCAL_WRITE)))
        return errno = EINVAL, NULL;
    if (msync((char *)start - offset, len + offset, MS_ASYNC)) return errno = EFAULT, NULL;
    if (!charge(pd->context, len)) return errno = ENOMEM, NULL;
    lock();
    for (int tried = 0; fabric->mr[++fabric->keys % REGIONS].key;)
        if (++tried == REGIONS) die("too many regions");
    unsigned key = fabric->keys;
    fabric->mr[key % REGIONS] = (struct region){key, of(pd->context)->port, access, getpid(), iova, len};
    unlock();
    note(pd->context, is_relaxed ? "register-relaxed" : "register", len);
    while (seconds() < until) {}
    return MAKE(struct ibv_mr, .context = pd->context, .pd = pd, .addr = start, .length = len, .lkey = key, .rkey = key);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *start, size_t len, int access) {
    return ibv_reg_mr_iova2(pd, start, len, (uintptr_t)start, access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    lock(), fabric->mr[mr->lkey % REGIONS].key = 0, pinned -= mr->length, unlock();
    return free(mr), 0;
}

/* Queues. */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    unsigned number = next_queue();
    return MAKE(struct ibv_comp_channel, context, open_channel(number), number);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int len, void *user, struct ibv_comp_channel *channel, int vector) {
    if (len > COMPLETIONS || !channel) return errno = EINVAL, NULL;
    unsigned number = next_queue();
    fabric->cq[number].channel = channel->refcnt, fabric->cq[number].room = len;
    return MAKE(struct ibv_cq, .context = context, .channel = channel, .handle = number, .cqe = len);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *shape) {
    if (word(of(pd->context), "nosrq")) return errno = EOPNOTSUPP, NULL;
    if (shape->attr.max_wr > RECEIVES) return errno = EINVAL, NULL;
    unsigned number = next_queue();
    fabric->srq[number].room = shape->attr.max_wr;
    return MAKE(struct ibv_srq, .context = pd->context, .pd = pd, .handle = number);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *shape) {
    struct ibv_qp_cap cap = shape->cap;
    if (cap.max_send_sge > PIECES) return errno = EINVAL, NULL;
    if (cap.max_inline_data > number(of(pd->context), "inline", MOST_INLINE)) return NULL;
    size_t gathered = 16 * cap.max_send_sge, inlined = cap.max_inline_data + 4, bytes = 4096;
    size_t entry = (192 + (gathered > inlined ? gathered : inlined) + 63) / 64 * 64;
    while (bytes < entry * cap.max_send_wr) bytes *= 2;
    if (of(pd->context)->pairs >= number(of(pd->context), "pairs", PAIRS) || !charge(pd->context, bytes))
        return errno = word(of(pd->context), "eagain") ? EAGAIN : ENOMEM, NULL;
    lock(), of(pd->context)->pairs++;
    unsigned index = ++fabric->pairs;
    if (index >= PAIRS) die("too many queue pairs");
    fabric->qp[index] = (struct end){.pid = getpid(), .heartbeat = &host, .mtu = 256, .port = of(pd->context)->port, .cq = shape->recv_cq->handle,
                                     .events = ((struct context *)pd->context)->events, .srq = shape->srq ? shape->srq->handle : 0,
                                     .is_bare = !shape->srq};
    pairs[index] = MAKE(struct pair, {.context = pd->context, .pd = pd, .send_cq = shape->send_cq, .qp_num = index}, cap, bytes,
                        calloc(cap.max_send_wr, sizeof(struct request)));
    unlock();
    if (!shape->srq) return note(pd->context, "bare", bytes), &pairs[index]->qp;
    note(pd->context, "pair", bytes), note(pd->context, "create", index);
    note(pd->context, "heap", sizeof(struct pair) + cap.max_send_wr * sizeof(struct request));
    return &pairs[index]->qp;
}

/* Whether the kernel would let a queue pair go from one state to another with these attributes. */
static bool is_transition(unsigned from, unsigned to, int mask) {
    const int init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const int rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const int rts = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
    if (to == IBV_QPS_ERR) return mask == IBV_QP_STATE;
    return to == from + 1 && to <= IBV_QPS_RTS && mask == (IBV_QP_STATE | (int[]){init, rtr, rts}[from]);
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int mask) {
    struct device *device = of(qp->context);
    struct pair *pair = (struct pair *)qp;
    struct end *end = &fabric->qp[qp->qp_num];
    if (!is_transition(end->state, to->qp_state, mask)) return EINVAL;
    if (mask & IBV_QP_AV && !to->ah_attr.is_global && fabric->port[device->port].needs_header) return EINVAL;
    if (mask & IBV_QP_AV && word(device, "noroute")) return ETIMEDOUT;
    if (mask & IBV_QP_AV) note_pair(pair, "traffic-class", to->ah_attr.grh.traffic_class);
    if (mask & IBV_QP_RNR_RETRY && to->rnr_retry != 7) die("a limit on waiting for receive buffers is not modelled");
    lock();
    if (mask & IBV_QP_PKEY_INDEX) end->partition = partition(device, to->pkey_index), end->access = to->qp_access_flags;
    if (mask & IBV_QP_AV) end->path = to->ah_attr, end->peer = to->dest_qp_num % PAIRS, end->first_received = to->rq_psn;
    if (mask & IBV_QP_PATH_MTU) end->mtu = 128 << to->path_mtu;
    if (mask & IBV_QP_TIMEOUT) {
        end->first_sent = to->sq_psn, pair->retries = to->retry_cnt;
        pair->timeout = to->timeout ? 4.096e-6 * (1L << to->timeout) : INFINITY;
    }
    if (to->qp_state == IBV_QPS_ERR) enter_error(end);
    end->state = to->qp_state;
    return unlock(), 0;
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *shape) {
    struct end *end = &fabric->qp[qp->qp_num];
    if (mask != IBV_QP_RQ_PSN) die("only the expected sequence number can be asked for");
    lock();
    long counted = word(of(qp->context), "frozen") || !end->taken ? 0 : end->taken + number(of(qp->context), "miscount", 0);
    attr->rq_psn = (end->first_received + counted) % (1 << 24);
    return unlock(), 0;
}

/* As mlx5 does, it discards the completions that have not been polled, and their receive buffers with them. */
int ibv_destroy_qp(struct ibv_qp *qp) {
    struct pair *pair = (struct pair *)qp;
    struct end *end = &fabric->qp[qp->qp_num];
    struct completions *cq = &fabric->cq[end->cq];
    for (lock(); pair->unacknowledged_events; lock()) unlock(), usleep(100);
    size_t lost = end->has_received && !pair->is_drained;
    for (unsigned at = cq->head; at != cq->tail; at++)
        lost += cq->entries[at % COMPLETIONS].wc.qp_num == qp->qp_num && !cq->entries[at % COMPLETIONS].frees;
    end->state = IBV_QPS_ERR, pairs[qp->qp_num] = NULL, pinned -= pair->pinned, of(qp->context)->pairs--;
    unlock();
    note_pair(pair, "destroy-losing", lost), note_pair(pair, "destroy", qp->qp_num);
    return free(pair->requests), free(pair), 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return MAKE(struct ibv_pd, context); }
int ibv_dealloc_pd(struct ibv_pd *pd) { return free(pd), 0; }
int ibv_destroy_cq(struct ibv_cq *cq) { return free(cq), 0; }
int ibv_destroy_srq(struct ibv_srq *srq) { return free(srq), 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return close(channel->fd), free(channel), 0; }
int ibv_close_device(struct ibv_context *it) { return close(it->cmd_fd), close(it->async_fd), free(it), 0; }
void ibv_free_device_list(struct ibv_device **list) { free(list); }
void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {}
const char *ibv_event_type_str(enum ibv_event_type type) { return "an event"; }
const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_RETRY_EXC_ERR ? "retries exceeded" : "a failed work request";
}
