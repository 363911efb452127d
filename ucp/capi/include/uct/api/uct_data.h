/* The calls of UCT that move data. <uct/api/uct.h> ends by including this.
 *
 * rucx moves data only through UCP, so each call that has a status gives UCS_ERR_UNSUPPORTED. They are declared because
 * Open MPI 5 compiles its btl/uct wherever it finds UCX. */
#ifndef RUCX_UCT_DATA_H
#define RUCX_UCT_DATA_H

BEGIN_C_DECLS

typedef void *uct_mem_h;
typedef uintptr_t uct_rkey_t;
typedef struct uct_device_addr uct_device_addr_t;
typedef struct uct_iface_addr uct_iface_addr_t;
typedef struct uct_ep_addr uct_ep_addr_t;
typedef struct uct_completion uct_completion_t;

typedef ucs_status_t (*uct_am_callback_t)(void *arg, void *data, size_t length, unsigned flags);
typedef void (*uct_completion_callback_t)(uct_completion_t *self);
typedef size_t (*uct_pack_callback_t)(void *to, void *arg);
typedef void (*uct_unpack_callback_t)(void *arg, const void *data, size_t length);

enum uct_progress_types { UCT_PROGRESS_SEND = 1 << 0, UCT_PROGRESS_RECV = 1 << 1, UCT_PROGRESS_THREAD_SAFE = 1 << 7 };

enum uct_cb_flags { UCT_CB_FLAG_ASYNC = 1 << 2 };

enum uct_md_mem_flags {
    UCT_MD_MEM_ACCESS_REMOTE_PUT = 1 << 5,
    UCT_MD_MEM_ACCESS_REMOTE_GET = 1 << 6,
    UCT_MD_MEM_ACCESS_REMOTE_ATOMIC = 1 << 7,
    UCT_MD_MEM_ACCESS_LOCAL_READ = 1 << 8,
    UCT_MD_MEM_ACCESS_LOCAL_WRITE = 1 << 9,
    UCT_MD_MEM_ACCESS_ALL = 0x1f << 5
};

enum uct_ep_params_field {
    UCT_EP_PARAM_FIELD_IFACE = 1 << 0,
    UCT_EP_PARAM_FIELD_USER_DATA = 1 << 1,
    UCT_EP_PARAM_FIELD_DEV_ADDR = 1 << 2,
    UCT_EP_PARAM_FIELD_IFACE_ADDR = 1 << 3
};

/* The fields that the bits above announce. UCX has more after them. */
typedef struct {
    uint64_t field_mask;
    uct_iface_h iface;
    void *user_data;
    const uct_device_addr_t *dev_addr;
    const uct_iface_addr_t *iface_addr;
} uct_ep_params_t;

typedef struct uct_iov {
    void *buffer;
    size_t length;
    uct_mem_h memh;
    size_t stride;
    unsigned count;
} uct_iov_t;

typedef struct uct_rkey_bundle {
    uct_rkey_t rkey;
    void *handle;
    void *type;
} uct_rkey_bundle_t;

struct uct_completion {
    uct_completion_callback_t func;
    int count;
    ucs_status_t status;
};

ucs_status_t uct_md_mem_reg(uct_md_h md, void *address, size_t length, unsigned flags, uct_mem_h *memh_p);
ucs_status_t uct_md_mem_dereg(uct_md_h md, uct_mem_h memh);
ucs_status_t uct_md_mkey_pack(uct_md_h md, uct_mem_h memh, void *packed);
ucs_status_t uct_rkey_unpack(uct_component_h component, const void *packed, uct_rkey_bundle_t *bundle);
ucs_status_t uct_rkey_release(uct_component_h component, const uct_rkey_bundle_t *bundle);

ucs_status_t uct_iface_get_device_address(uct_iface_h iface, uct_device_addr_t *address);
ucs_status_t uct_iface_get_address(uct_iface_h iface, uct_iface_addr_t *address);
int uct_iface_is_reachable(const uct_iface_h iface, const uct_device_addr_t *device, const uct_iface_addr_t *address);
ucs_status_t uct_iface_set_am_handler(uct_iface_h iface, uint8_t id, uct_am_callback_t handler, void *arg, uint32_t flags);

ucs_status_t uct_ep_create(const uct_ep_params_t *params, uct_ep_h *ep_p);
ucs_status_t uct_ep_get_address(uct_ep_h ep, uct_ep_addr_t *address);
ucs_status_t uct_ep_connect_to_ep(uct_ep_h ep, const uct_device_addr_t *device, const uct_ep_addr_t *address);
void uct_ep_destroy(uct_ep_h ep);

/* The rest are inline in UCX too. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define RUCX_RETURNS(result, function) \
    static inline function;            \
    static inline function { return result; }

/* Nothing is ever under way, so there is nothing to progress or to wait for. */
RUCX_RETURNS(0, unsigned uct_worker_progress(uct_worker_h worker))
RUCX_RETURNS(0, unsigned uct_iface_progress(uct_iface_h iface))
RUCX_RETURNS(, void uct_iface_progress_enable(uct_iface_h iface, unsigned flags))
RUCX_RETURNS(, void uct_iface_progress_disable(uct_iface_h iface, unsigned flags))
RUCX_RETURNS(UCS_OK, ucs_status_t uct_iface_flush(uct_iface_h iface, unsigned flags, uct_completion_t *done))
RUCX_RETURNS(UCS_OK, ucs_status_t uct_iface_fence(uct_iface_h iface, unsigned flags))

#define RUCX_FAILS(function) RUCX_RETURNS(UCS_ERR_UNSUPPORTED, function)

RUCX_FAILS(ucs_status_t uct_ep_flush(uct_ep_h ep, unsigned flags, uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_am_short(uct_ep_h ep, uint8_t id, uint64_t header, const void *data, unsigned length))
RUCX_FAILS(ucs_status_t uct_ep_am_short_iov(uct_ep_h ep, uint8_t id, const uct_iov_t *iov, size_t count))
RUCX_FAILS(ssize_t uct_ep_am_bcopy(uct_ep_h ep, uint8_t id, uct_pack_callback_t pack, void *arg, unsigned flags))
RUCX_FAILS(ucs_status_t uct_ep_am_zcopy(uct_ep_h ep, uint8_t id, const void *header, unsigned header_length,
                                        const uct_iov_t *iov, size_t count, unsigned flags, uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_put_short(uct_ep_h ep, const void *data, unsigned length, uint64_t to, uct_rkey_t key))
RUCX_FAILS(ssize_t uct_ep_put_bcopy(uct_ep_h ep, uct_pack_callback_t pack, void *arg, uint64_t to, uct_rkey_t key))
RUCX_FAILS(ucs_status_t uct_ep_put_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count, uint64_t to, uct_rkey_t key,
                                         uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_get_bcopy(uct_ep_h ep, uct_unpack_callback_t unpack, void *arg, size_t length,
                                         uint64_t from, uct_rkey_t key, uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_get_zcopy(uct_ep_h ep, const uct_iov_t *iov, size_t count, uint64_t from, uct_rkey_t key,
                                         uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_atomic32_fetch(uct_ep_h ep, uct_atomic_op_t op, uint32_t value, uint32_t *old,
                                              uint64_t at, uct_rkey_t key, uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_atomic64_fetch(uct_ep_h ep, uct_atomic_op_t op, uint64_t value, uint64_t *old,
                                              uint64_t at, uct_rkey_t key, uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_atomic_cswap32(uct_ep_h ep, uint32_t expected, uint32_t value, uint64_t at,
                                              uct_rkey_t key, uint32_t *old, uct_completion_t *done))
RUCX_FAILS(ucs_status_t uct_ep_atomic_cswap64(uct_ep_h ep, uint64_t expected, uint64_t value, uint64_t at,
                                              uct_rkey_t key, uint64_t *old, uct_completion_t *done))

#undef RUCX_FAILS
#undef RUCX_RETURNS
#pragma GCC diagnostic pop

END_C_DECLS

#endif
