/* Global memory. Generated from the Rust source: do not edit.
 *
 * Build with `pkg-config --cflags --libs rucx-gmem`. Any thread may make any call, but none may use a handle while
 * another destroys it. A call that fails leaves its outputs alone, and rucx_gmem_last_error() gives the cause. */

#ifndef RUCX_GMEM_H
#define RUCX_GMEM_H

#include <stddef.h>
#include <stdint.h>
#include <ucs/type/status.h>

typedef enum rucx_gmem_copy_flags {
    // The copy may go on after the call, even one that fails. Its buffers are in use until rucx_gmem_pool_wait.
    RUCX_GMEM_COPY_ASYNC = 1,
} rucx_gmem_copy_flags;

// L is private device memory, H private host memory, G either part of the pool and GH its host part.
typedef enum rucx_gmem_direction {
    RUCX_GMEM_L2G = 0,
    RUCX_GMEM_G2L = 1,
    RUCX_GMEM_G2H = 2,
    RUCX_GMEM_H2G = 3,
    RUCX_GMEM_L2GH = 4,
    RUCX_GMEM_GH2L = 5,
    RUCX_GMEM_GH2H = 6,
    RUCX_GMEM_H2GH = 7,
    RUCX_GMEM_G2G = 8,
    // Whichever the addresses say.
    RUCX_GMEM_AUTO = 9,
} rucx_gmem_direction;

typedef enum rucx_gmem_group_flags {
    // The rank is the one in the parameters. Without this it is the launcher's, or else the lowest that is free.
    RUCX_GMEM_GROUP_RANK_GIVEN = 1,
    // The rank is the lowest that is free, even under a launcher.
    RUCX_GMEM_GROUP_RANK_FROM_STORE = 2,
    // No rank serves the store: rucx_gmem_server_start does.
    RUCX_GMEM_GROUP_STANDALONE_STORE = 4,
} rucx_gmem_group_flags;

// Which memory a rank contributes.
typedef enum rucx_gmem_memory {
    RUCX_GMEM_HOST = 0,
    // A GPU's: in the calling thread's CUDA context or, if it has none, on the first device.
    RUCX_GMEM_DEVICE = 1,
} rucx_gmem_memory;

typedef enum rucx_gmem_pool_flags {
    // The host share is the start of the shared-memory file host_fd, which the caller may close on return.
    // The file must not shrink while this rank is a member.
    RUCX_GMEM_POOL_HOST_FD = 1,
} rucx_gmem_pool_flags;

// The ways in which this rank reaches another's memory.
typedef enum rucx_gmem_reach {
    RUCX_GMEM_REACH_LOAD_STORE = 1,
    RUCX_GMEM_REACH_RDMA = 2,
    RUCX_GMEM_REACH_MESSAGES = 4,
} rucx_gmem_reach;

// This process as one rank of many.
typedef struct rucx_gmem_group rucx_gmem_group;

// The memory of all ranks that have joined, behind one range of global addresses.
typedef struct rucx_gmem_pool rucx_gmem_pool;

// A part for every rank: rank r's starts at base + r * stride, and the base is the same in all.
typedef struct rucx_gmem_segment rucx_gmem_segment;

// A store that belongs to no rank.
typedef struct rucx_gmem_server rucx_gmem_server;

// What has happened to a key, or which ranks were lost. It keeps the last 1024 notices that have not been taken.
typedef struct rucx_gmem_watch rucx_gmem_watch;

// Zero it first, and then set struct_size. Later versions only add fields, whose default is zero.
typedef struct rucx_gmem_group_params {
    // sizeof(rucx_gmem_group_params)
    size_t struct_size;
    // tcp://host:port or tcp://[ipv6]:port
    const char *url;
    // Bytes that every rank knows, or NULL for the value of RUCX_GMEM_SECRET.
    // With neither, the URL must name a loopback address.
    const void *secret;
    size_t secret_length;
    // The number of ranks, or 0 for the launcher's.
    uint32_t size;
    uint32_t rank;
    // For the store, collectives and copies that have stopped moving. 0 stands for two minutes.
    uint32_t timeout_ms;
    // Of rucx_gmem_group_flags.
    uint32_t flags;
} rucx_gmem_group_params;

// Runs on a thread of its own, with the rank that called rucx_gmem_exit and its status.
typedef void (*rucx_gmem_exit_handler)(void *argument, uint32_t rank, int status);

// Zero it first, and then set struct_size. Sizes are rounded up to multiples of 2 MiB.
typedef struct rucx_gmem_pool_params {
    // sizeof(rucx_gmem_pool_params)
    size_t struct_size;
    // The bytes that this rank contributes.
    size_t host_share;
    size_t device_share;
    // The most that any rank contributes, or 0 for this rank's share. All members must have the same.
    size_t host_stride;
    size_t device_stride;
    // Of rucx_gmem_pool_flags.
    uint32_t flags;
    int host_fd;
} rucx_gmem_pool_params;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Why this thread's last failed call failed. The text is valid until its next failure.
const char *rucx_gmem_last_error(void);

// Serves a store until it is stopped. With port 0 the kernel chooses one.
// A NULL secret stands for RUCX_GMEM_SECRET. With neither, the URL must name a loopback address.
ucs_status_t rucx_gmem_server_start(const char *url,
                                    const void *secret,
                                    size_t secret_length,
                                    struct rucx_gmem_server **server);

// Where ranks find it.
const char *rucx_gmem_server_url(const struct rucx_gmem_server *server);

void rucx_gmem_server_stop(struct rucx_gmem_server *server);

// Waits for the store to admit this process, but not for the other ranks.
ucs_status_t rucx_gmem_group_connect(const struct rucx_gmem_group_params *params,
                                     struct rucx_gmem_group **group);

// The rank disconnects once its pools, segments and watches are destroyed too.
void rucx_gmem_group_destroy(struct rucx_gmem_group *group);

// UINT32_MAX for NULL.
uint32_t rucx_gmem_group_rank(const struct rucx_gmem_group *group);

// 0 for NULL.
uint32_t rucx_gmem_group_size(const struct rucx_gmem_group *group);

// Returns once every rank has called it. If it fails, it does for all who wait, and can be tried again.
ucs_status_t rucx_gmem_barrier(const struct rucx_gmem_group *group);

// Gives every rank's 1 to 65536 bytes in the order of the ranks. The output has exactly room for them.
ucs_status_t rucx_gmem_allgather(const struct rucx_gmem_group *group,
                                 const void *input,
                                 size_t length,
                                 void *output,
                                 size_t output_length);

// A barrier among the `size` ranks that use this name, of which this one is `rank`.
ucs_status_t rucx_gmem_subgroup_barrier(const struct rucx_gmem_group *group,
                                        const char *name,
                                        uint32_t size,
                                        uint32_t rank);

ucs_status_t rucx_gmem_subgroup_allgather(const struct rucx_gmem_group *group,
                                          const char *name,
                                          uint32_t size,
                                          uint32_t rank,
                                          const void *input,
                                          size_t length,
                                          void *output,
                                          size_t output_length);

// Takes the lowest number below `limit` that no rank holds, until it is released or this rank disconnects.
ucs_status_t rucx_gmem_number_allocate(const struct rucx_gmem_group *group, uint32_t limit, uint32_t *number);

ucs_status_t rucx_gmem_number_release(const struct rucx_gmem_group *group, uint32_t number);

// Passes `status` to the exit handler of every rank, this one included. Only the group's first call counts.
ucs_status_t rucx_gmem_exit(const struct rucx_gmem_group *group, int status);

// Sets or replaces this rank's exit handler.
ucs_status_t rucx_gmem_on_exit(const struct rucx_gmem_group *group,
                               rucx_gmem_exit_handler handler,
                               void *argument);

// Describes a pool in this rank alone. The id is below 64.
ucs_status_t rucx_gmem_pool_create(const struct rucx_gmem_group *group,
                                   uint32_t id,
                                   const struct rucx_gmem_pool_params *params,
                                   struct rucx_gmem_pool **pool);

// Waits for its copies, and leaves.
void rucx_gmem_pool_destroy(struct rucx_gmem_pool *pool);

// Contributes this rank's shares, zeroed. The other members need call nothing, and joining twice is harmless.
ucs_status_t rucx_gmem_pool_join(const struct rucx_gmem_pool *pool);

// Waits for its copies, and frees this rank's shares. No other address moves.
// It also waits for a neighbour that is copying with the device share, even one that is stopped.
ucs_status_t rucx_gmem_pool_leave(const struct rucx_gmem_pool *pool);

// The global address of a rank's share of a rucx_gmem_memory. It is for copies, and cannot be dereferenced.
// NULL for a rank outside the group, or for memory that the pool lacks.
void *rucx_gmem_pool_ptr(const struct rucx_gmem_pool *pool, uint32_t memory, uint32_t rank);

// Where this rank's own share lies in this process until it leaves, or NULL if it has none.
void *rucx_gmem_pool_local(const struct rucx_gmem_pool *pool, uint32_t memory);

// The bytes from one rank's share to the next one's.
size_t rucx_gmem_pool_stride(const struct rucx_gmem_pool *pool, uint32_t memory);

// The bytes that a rank contributes. UCS_ERR_NOT_CONNECTED for another rank that is no member.
ucs_status_t rucx_gmem_pool_share(const struct rucx_gmem_pool *pool,
                                  uint32_t memory,
                                  uint32_t rank,
                                  size_t *share);

// The rank whose stride holds a global address.
ucs_status_t rucx_gmem_pool_owner(const struct rucx_gmem_pool *pool, const void *address, uint32_t *rank);

// Gives flags of rucx_gmem_reach.
ucs_status_t rucx_gmem_pool_can_reach(const struct rucx_gmem_pool *pool, uint32_t rank, uint32_t *reach);

// Copies in a rucx_gmem_direction, with rucx_gmem_copy_flags. Once it has ended, every rank can read the result.
// UCS_ERR_NOT_CONNECTED unless both this rank and the owner are members.
// A put that fails with UCS_ERR_TIMED_OUT never lands later. So one whose owner stops after its bytes have left
// does not time out, but waits until the owner runs again or has gone. If the connection itself breaks, nobody
// can tell what had crossed it: any part of a put may have landed, or may still be about to.
ucs_status_t rucx_gmem_pool_copy(const struct rucx_gmem_pool *pool,
                                 void *to,
                                 const void *from,
                                 size_t length,
                                 uint32_t direction,
                                 uint32_t copy_flags);

// Many copies at once, in no order. If one is invalid, none is started. The arrays are free on return.
ucs_status_t rucx_gmem_pool_copy_batch(const struct rucx_gmem_pool *pool,
                                       void *const *to,
                                       void *const *from,
                                       const size_t *lengths,
                                       size_t count,
                                       uint32_t direction,
                                       uint32_t copy_flags);

// Waits for the asynchronous copies of every thread, and reports one that failed.
// The thread that started a failed copy hears of it in its next wait, even if another thread has already.
ucs_status_t rucx_gmem_pool_wait(const struct rucx_gmem_pool *pool);

// Keeps a private buffer registered with the RDMA devices and the GPU. Repeating it with the same length is harmless.
ucs_status_t rucx_gmem_pool_register(const struct rucx_gmem_pool *pool,
                                     void *buffer,
                                     size_t length);

// A buffer that is not registered is harmless.
ucs_status_t rucx_gmem_pool_unregister(const struct rucx_gmem_pool *pool, void *buffer);

// Creates zeroed parts of a rucx_gmem_memory. Every rank must call this alike. The id is below 64.
ucs_status_t rucx_gmem_segment_create(const struct rucx_gmem_group *group,
                                      uint32_t id,
                                      uint32_t memory,
                                      size_t length,
                                      struct rucx_gmem_segment **segment);

// It is not collective. The others' loads and stores to this rank's part of a host segment still do not
// fault, and find zeros. Their kernels must have finished with its part of a device segment.
void rucx_gmem_segment_destroy(struct rucx_gmem_segment *segment);

// In a host segment it is a real address, from which the parts of the ranks on this host are mapped.
void *rucx_gmem_segment_base(const struct rucx_gmem_segment *segment);

// The length, rounded up to a multiple of 64 KiB.
size_t rucx_gmem_segment_stride(const struct rucx_gmem_segment *segment);

// Where loads and stores reach a rank's part, or NULL if they do not.
// A load or store cannot fail, so it does not tell that the owner has gone: in a host segment it then finds zeros,
// or the last bytes of an owner that died. Those that come before a successful rucx_gmem_segment_can_reach were good.
// A device's address may be used only until the part's owner destroys its segment or dies.
void *rucx_gmem_segment_pointer(const struct rucx_gmem_segment *segment,
                                uint32_t rank);

// Gives flags of rucx_gmem_reach.
ucs_status_t rucx_gmem_segment_can_reach(const struct rucx_gmem_segment *segment,
                                         uint32_t rank,
                                         uint32_t *reach);

// Copies in a rucx_gmem_direction, where G is the segment. It reaches the parts on other hosts too.
ucs_status_t rucx_gmem_segment_copy(const struct rucx_gmem_segment *segment,
                                    void *to,
                                    const void *from,
                                    size_t length,
                                    uint32_t direction);

// Keeps 1 to 65536 host bytes in the segment's kind of memory, for this rank's kernels.
ucs_status_t rucx_gmem_segment_set_extra_context(const struct rucx_gmem_segment *segment,
                                                 const void *context,
                                                 size_t length);

// Where the extra context is kept, or NULL if there is none.
ucs_status_t rucx_gmem_segment_extra_context(const struct rucx_gmem_segment *segment,
                                             const void **context,
                                             size_t *length);

// A key is 1 to 255 bytes of UTF-8, and a value at most 1 MiB.
ucs_status_t rucx_gmem_store_set(const struct rucx_gmem_group *group,
                                 const char *key,
                                 const void *value,
                                 size_t length);

// Waits until the key has a value. Here and below, a value is followed by a zero byte, and is released by free().
ucs_status_t rucx_gmem_store_get(const struct rucx_gmem_group *group,
                                 const char *key,
                                 uint32_t timeout_ms,
                                 void **value,
                                 size_t *length);

// Does not wait: the value is NULL if the key has none.
ucs_status_t rucx_gmem_store_peek(const struct rucx_gmem_group *group,
                                  const char *key,
                                  void **value,
                                  size_t *length);

// Adds to a number, which is kept as decimal text and starts at 0.
ucs_status_t rucx_gmem_store_add(const struct rucx_gmem_group *group,
                                 const char *key,
                                 int64_t amount,
                                 int64_t *sum);

ucs_status_t rucx_gmem_store_append(const struct rucx_gmem_group *group,
                                    const char *key,
                                    const void *more,
                                    size_t length,
                                    size_t *new_length);

// Sets the key if its value is `expected`, and gives the value that it had. NULL stands for having none.
ucs_status_t rucx_gmem_store_compare_swap(const struct rucx_gmem_group *group,
                                          const char *key,
                                          const void *expected,
                                          size_t expected_length,
                                          const void *value,
                                          size_t length,
                                          void **old,
                                          size_t *old_length);

// UCS_ERR_NO_ELEM if the key had no value.
ucs_status_t rucx_gmem_store_remove(const struct rucx_gmem_group *group, const char *key);

// Follows a key's value, starting with the present one if there is one.
ucs_status_t rucx_gmem_store_watch(const struct rucx_gmem_group *group,
                                   const char *key,
                                   struct rucx_gmem_watch **watch);

// Follows the ranks that disconnect, starting with those that already have.
ucs_status_t rucx_gmem_store_watch_lost_ranks(const struct rucx_gmem_group *group,
                                              struct rucx_gmem_watch **watch);

// Waits for the key's next value, which is NULL if it was removed.
ucs_status_t rucx_gmem_watch_next_value(const struct rucx_gmem_watch *watch,
                                        uint32_t timeout_ms,
                                        void **value,
                                        size_t *length);

// Waits for the next rank to disconnect. By then it is no member of any pool.
ucs_status_t rucx_gmem_watch_next_rank(const struct rucx_gmem_watch *watch,
                                       uint32_t timeout_ms,
                                       uint32_t *rank);

void rucx_gmem_watch_destroy(struct rucx_gmem_watch *watch);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RUCX_GMEM_H */
