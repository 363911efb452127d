/* The queries of UCT, as rucx implements them. Generated from the Rust source: do not edit. */

#ifndef RUCX_UCT_H
#define RUCX_UCT_H

#include <ucp/api/ucp.h>
#include <ucs/async/async_fwd.h>
#include <ucs/sys/topo/base/topo.h>
#include <uct/api/version.h>

#define UCT_COMPONENT_NAME_MAX 16

#define UCT_MD_NAME_MAX 16

#define UCT_MD_GLOBAL_ID_MAX 256

#define UCT_TL_NAME_MAX 10

#define UCT_DEVICE_NAME_MAX 32

// Bits of `uct_iface_attr_t::cap.flags`.
#define UCT_IFACE_FLAG_AM_SHORT (1ull << 0)

#define UCT_IFACE_FLAG_AM_BCOPY (1ull << 1)

#define UCT_IFACE_FLAG_AM_ZCOPY (1ull << 2)

#define UCT_IFACE_FLAG_PENDING (1ull << 3)

#define UCT_IFACE_FLAG_PUT_SHORT (1ull << 4)

#define UCT_IFACE_FLAG_PUT_BCOPY (1ull << 5)

#define UCT_IFACE_FLAG_PUT_ZCOPY (1ull << 6)

#define UCT_IFACE_FLAG_GET_SHORT (1ull << 8)

#define UCT_IFACE_FLAG_GET_BCOPY (1ull << 9)

#define UCT_IFACE_FLAG_GET_ZCOPY (1ull << 10)

#define UCT_IFACE_FLAG_ATOMIC_CPU (1ull << 30)

#define UCT_IFACE_FLAG_ATOMIC_DEVICE (1ull << 31)

#define UCT_IFACE_FLAG_ERRHANDLE_SHORT_BUF (1ull << 32)

#define UCT_IFACE_FLAG_ERRHANDLE_BCOPY_BUF (1ull << 33)

#define UCT_IFACE_FLAG_ERRHANDLE_ZCOPY_BUF (1ull << 34)

#define UCT_IFACE_FLAG_ERRHANDLE_AM_ID (1ull << 35)

#define UCT_IFACE_FLAG_ERRHANDLE_REMOTE_MEM (1ull << 36)

#define UCT_IFACE_FLAG_ERRHANDLE_BCOPY_LEN (1ull << 37)

#define UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE (1ull << 38)

#define UCT_IFACE_FLAG_EP_CHECK (1ull << 39)

#define UCT_IFACE_FLAG_CONNECT_TO_IFACE (1ull << 40)

#define UCT_IFACE_FLAG_CONNECT_TO_EP (1ull << 41)

#define UCT_IFACE_FLAG_CONNECT_TO_SOCKADDR (1ull << 42)

#define UCT_IFACE_FLAG_AM_DUP (1ull << 43)

#define UCT_IFACE_FLAG_CB_SYNC (1ull << 44)

#define UCT_IFACE_FLAG_CB_ASYNC (1ull << 45)

#define UCT_IFACE_FLAG_EP_KEEPALIVE (1ull << 46)

#define UCT_IFACE_FLAG_PUT_AM_ORDER (1ull << 47)

#define UCT_IFACE_FLAG_TAG_EAGER_SHORT (1ull << 50)

#define UCT_IFACE_FLAG_TAG_EAGER_BCOPY (1ull << 51)

#define UCT_IFACE_FLAG_TAG_EAGER_ZCOPY (1ull << 52)

#define UCT_IFACE_FLAG_TAG_RNDV_ZCOPY (1ull << 53)

#define UCT_IFACE_FLAG_INTER_NODE (1ull << 54)

#define UCT_IFACE_FLAG_DEVICE_EP (1ull << 55)

#define UCT_IFACE_FLAG_DEVICE_LKEY (1ull << 56)

// Bits of `uct_iface_attr_t::cap.event_flags`.
#define UCT_IFACE_FLAG_EVENT_SEND_COMP (1ull << 0)

#define UCT_IFACE_FLAG_EVENT_RECV (1ull << 1)

#define UCT_IFACE_FLAG_EVENT_RECV_SIG (1ull << 2)

#define UCT_IFACE_FLAG_EVENT_FD (1ull << 3)

#define UCT_IFACE_FLAG_EVENT_ASYNC_CB (1ull << 4)

// What a transport runs on: a network, shared memory, an accelerator, or its own worker.
enum uct_device_type {
    UCT_DEVICE_TYPE_NET,
    UCT_DEVICE_TYPE_SHM,
    UCT_DEVICE_TYPE_ACC,
    UCT_DEVICE_TYPE_SELF,
    UCT_DEVICE_TYPE_LAST,
};

// The atomic operations. Each has the bit of its number in `uct_atomic_cap`.
enum uct_atomic_op {
    UCT_ATOMIC_OP_ADD,
    UCT_ATOMIC_OP_AND,
    UCT_ATOMIC_OP_OR,
    UCT_ATOMIC_OP_XOR,
    UCT_ATOMIC_OP_SWAP,
    UCT_ATOMIC_OP_CSWAP,
    UCT_ATOMIC_OP_LAST,
};

// Bits of `uct_component_attr_t::field_mask`.
enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME = (1 << 0),
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = (1 << 1),
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = (1 << 2),
    UCT_COMPONENT_ATTR_FIELD_FLAGS = (1 << 3),
};

// Bits of `uct_component_attr_t::flags`. No component has `UCT_COMPONENT_FLAG_CM`.
enum uct_component_flags {
    UCT_COMPONENT_FLAG_CM = (1 << 0),
    UCT_COMPONENT_FLAG_RKEY_PTR = (1 << 1),
};

// Bits of `uct_iface_params_t::open_mode`. Only the first is supported.
enum uct_iface_open_mode {
    UCT_IFACE_OPEN_MODE_DEVICE = (1 << 0),
    UCT_IFACE_OPEN_MODE_SOCKADDR_SERVER = (1 << 1),
    UCT_IFACE_OPEN_MODE_SOCKADDR_CLIENT = (1 << 2),
    UCT_IFACE_OPEN_MODE_STUB = (1 << 3),
};

// Bits of `uct_iface_params_t::field_mask`.
enum uct_iface_params_field {
    UCT_IFACE_PARAM_FIELD_CPU_MASK = (1 << 0),
    UCT_IFACE_PARAM_FIELD_OPEN_MODE = (1 << 1),
    UCT_IFACE_PARAM_FIELD_DEVICE = (1 << 2),
    UCT_IFACE_PARAM_FIELD_SOCKADDR = (1 << 3),
    UCT_IFACE_PARAM_FIELD_STATS_ROOT = (1 << 4),
    UCT_IFACE_PARAM_FIELD_RX_HEADROOM = (1 << 5),
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_ARG = (1 << 6),
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER = (1 << 7),
    UCT_IFACE_PARAM_FIELD_ERR_HANDLER_FLAGS = (1 << 8),
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_ARG = (1 << 9),
    UCT_IFACE_PARAM_FIELD_HW_TM_EAGER_CB = (1 << 10),
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_ARG = (1 << 11),
    UCT_IFACE_PARAM_FIELD_HW_TM_RNDV_CB = (1 << 12),
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_ARG = (1 << 13),
    UCT_IFACE_PARAM_FIELD_ASYNC_EVENT_CB = (1 << 14),
    UCT_IFACE_PARAM_FIELD_KEEPALIVE_INTERVAL = (1 << 15),
    UCT_IFACE_PARAM_FIELD_AM_ALIGNMENT = (1 << 16),
    UCT_IFACE_PARAM_FIELD_AM_ALIGN_OFFSET = (1 << 17),
    UCT_IFACE_PARAM_FIELD_FEATURES = (1 << 18),
};

// Bits of `uct_md_attr_v2_t::field_mask`.
enum uct_md_attr_field {
    UCT_MD_ATTR_FIELD_MAX_ALLOC = (1 << 0),
    UCT_MD_ATTR_FIELD_MAX_REG = (1 << 1),
    UCT_MD_ATTR_FIELD_FLAGS = (1 << 2),
    UCT_MD_ATTR_FIELD_REG_MEM_TYPES = (1 << 3),
    UCT_MD_ATTR_FIELD_REG_NONBLOCK_MEM_TYPES = (1 << 4),
    UCT_MD_ATTR_FIELD_CACHE_MEM_TYPES = (1 << 5),
    UCT_MD_ATTR_FIELD_DETECT_MEM_TYPES = (1 << 6),
    UCT_MD_ATTR_FIELD_ALLOC_MEM_TYPES = (1 << 7),
    UCT_MD_ATTR_FIELD_ACCESS_MEM_TYPES = (1 << 8),
    UCT_MD_ATTR_FIELD_DMABUF_MEM_TYPES = (1 << 9),
    UCT_MD_ATTR_FIELD_REG_COST = (1 << 10),
    UCT_MD_ATTR_FIELD_COMPONENT_NAME = (1 << 11),
    UCT_MD_ATTR_FIELD_RKEY_PACKED_SIZE = (1 << 12),
    UCT_MD_ATTR_FIELD_LOCAL_CPUS = (1 << 13),
    UCT_MD_ATTR_FIELD_EXPORTED_MKEY_PACKED_SIZE = (1 << 14),
    UCT_MD_ATTR_FIELD_GLOBAL_ID = (1 << 15),
    UCT_MD_ATTR_FIELD_REG_ALIGNMENT = (1 << 16),
    UCT_MD_ATTR_FIELD_GVA_MEM_TYPES = (1 << 17),
    UCT_MD_ATTR_FIELD_REQUIRED_MEM_FLAGS = (1 << 18),
};

// What a memory domain supports.
enum uct_md_flags {
    UCT_MD_FLAG_ALLOC = (1 << 0),
    UCT_MD_FLAG_REG = (1 << 1),
    UCT_MD_FLAG_NEED_MEMH = (1 << 2),
    UCT_MD_FLAG_NEED_RKEY = (1 << 3),
    UCT_MD_FLAG_ADVISE = (1 << 4),
    UCT_MD_FLAG_FIXED = (1 << 5),
    UCT_MD_FLAG_RKEY_PTR = (1 << 6),
    UCT_MD_FLAG_SOCKADDR = (1 << 7),
    UCT_MD_FLAG_INVALIDATE = (1 << 8),
    UCT_MD_FLAG_EXPORTED_MKEY = (1 << 9),
    UCT_MD_FLAG_REG_DMABUF = (1 << 10),
};

struct ucs_stats_node;

struct uct_ep;

typedef struct uct_component *uct_component_h;

// The name of a memory domain.
struct uct_md_resource_desc {
    char md_name[UCT_MD_NAME_MAX];
};

typedef struct uct_md_resource_desc uct_md_resource_desc_t;

// What a component is. `md_resources` is the caller's room for `md_resource_count` names.
struct uct_component_attr {
    uint64_t field_mask;
    char name[UCT_COMPONENT_NAME_MAX];
    unsigned int md_resource_count;
    uct_md_resource_desc_t *md_resources;
    uint64_t flags;
};

typedef struct uct_component_attr uct_component_attr_t;

typedef struct ucp_config uct_md_config_t;

typedef struct uct_md *uct_md_h;

// A domain's limits. `flags` has `UCT_MD_FLAG_*`, and each set of types a bit for each `ucs_memory_type_t`.
struct uct_md_cap {
    uint64_t max_alloc;
    size_t max_reg;
    uint64_t flags;
    uint64_t reg_mem_types;
    uint64_t detect_mem_types;
    uint64_t alloc_mem_types;
    uint64_t access_mem_types;
};

// The function `c + m * x`.
struct ucs_linear_func {
    double c;
    double m;
};

typedef struct ucs_linear_func ucs_linear_func_t;

// What a memory domain can do. `reg_cost` is the seconds that registering x bytes takes.
struct uct_md_attr {
    struct uct_md_cap cap;
    ucs_linear_func_t reg_cost;
    char component_name[UCT_COMPONENT_NAME_MAX];
    size_t rkey_packed_size;
    ucs_cpu_set_t local_cpus;
};

typedef struct uct_md_attr uct_md_attr_t;

// `uct_md_attr_t` with a mask, and with more fields.
struct uct_md_attr_v2 {
    uint64_t field_mask;
    uint64_t max_alloc;
    size_t max_reg;
    uint64_t flags;
    uint64_t reg_mem_types;
    uint64_t reg_nonblock_mem_types;
    uint64_t cache_mem_types;
    uint64_t gva_mem_types;
    uint64_t detect_mem_types;
    uint64_t alloc_mem_types;
    uint64_t access_mem_types;
    uint64_t dmabuf_mem_types;
    ucs_linear_func_t reg_cost;
    char component_name[UCT_COMPONENT_NAME_MAX];
    size_t rkey_packed_size;
    ucs_cpu_set_t local_cpus;
    size_t exported_mkey_packed_size;
    char global_id[UCT_MD_GLOBAL_ID_MAX];
    size_t reg_alignment;
    uint8_t required_mem_flags;
};

typedef struct uct_md_attr_v2 uct_md_attr_v2_t;

typedef enum uct_device_type uct_device_type_t;

// A transport on one device.
struct uct_tl_resource_desc {
    char tl_name[UCT_TL_NAME_MAX];
    char dev_name[UCT_DEVICE_NAME_MAX];
    uct_device_type_t dev_type;
    ucs_sys_device_t sys_device;
};

typedef struct uct_tl_resource_desc uct_tl_resource_desc_t;

typedef struct ucp_config uct_iface_config_t;

typedef struct uct_worker *uct_worker_h;

// The names in a `uct_tl_resource_desc_t`.
struct uct_iface_device {
    const char *tl_name;
    const char *dev_name;
};

typedef struct uct_iface *uct_iface_h;

typedef void (*uct_sockaddr_conn_request_callback_t)(uct_iface_h iface,
                                                     void *arg,
                                                     void *request,
                                                     const void *data,
                                                     size_t length);

struct uct_iface_sockaddr {
    ucs_sock_addr_t listen_sockaddr;
    void *conn_request_arg;
    uct_sockaddr_conn_request_callback_t conn_request_cb;
    uint32_t cb_flags;
};

struct uct_iface_stub {
    ucs_status_t status;
};

// What to open, by `open_mode`.
union uct_iface_mode {
    struct uct_iface_device device;
    struct uct_iface_sockaddr sockaddr;
    struct uct_iface_stub stub;
};

typedef struct ucs_stats_node ucs_stats_node_t;

typedef struct uct_ep *uct_ep_h;

typedef ucs_status_t (*uct_error_handler_t)(void *arg, uct_ep_h ep, ucs_status_t status);

typedef ucs_status_t (*uct_tag_unexp_eager_cb_t)(void *arg,
                                                 void *data,
                                                 size_t length,
                                                 unsigned int flags,
                                                 uint64_t tag,
                                                 uint64_t immediate,
                                                 void **context);

typedef ucs_status_t (*uct_tag_unexp_rndv_cb_t)(void *arg,
                                                unsigned int flags,
                                                uint64_t tag,
                                                const void *header,
                                                unsigned int header_length,
                                                uint64_t address,
                                                size_t length,
                                                const void *key);

typedef void (*uct_async_event_cb_t)(void *arg, unsigned int flags);

typedef unsigned long ucs_time_t;

// Which interface to open. `open_mode` and `mode.device` are needed, and the rest has no effect.
struct uct_iface_params {
    uint64_t field_mask;
    ucs_cpu_set_t cpu_mask;
    uint64_t open_mode;
    union uct_iface_mode mode;
    ucs_stats_node_t *stats_root;
    size_t rx_headroom;
    void *err_handler_arg;
    uct_error_handler_t err_handler;
    uint32_t err_handler_flags;
    void *eager_arg;
    uct_tag_unexp_eager_cb_t eager_cb;
    void *rndv_arg;
    uct_tag_unexp_rndv_cb_t rndv_cb;
    void *async_event_arg;
    uct_async_event_cb_t async_event_cb;
    ucs_time_t keepalive_interval;
    size_t am_alignment;
    size_t am_align_offset;
    uint64_t features;
};

typedef struct uct_iface_params uct_iface_params_t;

// The largest put or get by each method, in bytes. It is 0 for a method that is absent.
struct uct_rma_cap {
    size_t max_short;
    size_t max_bcopy;
    size_t min_zcopy;
    size_t max_zcopy;
    size_t opt_zcopy_align;
    size_t align_mtu;
    size_t max_iov;
};

// The same for active messages.
struct uct_am_cap {
    size_t max_short;
    size_t max_bcopy;
    size_t min_zcopy;
    size_t max_zcopy;
    size_t opt_zcopy_align;
    size_t align_mtu;
    size_t max_hdr;
    size_t max_iov;
};

struct uct_tag_recv_cap {
    size_t min_recv;
    size_t max_zcopy;
    size_t max_iov;
    size_t max_outstanding;
};

struct uct_tag_eager_cap {
    size_t max_short;
    size_t max_bcopy;
    size_t max_zcopy;
    size_t max_iov;
};

struct uct_tag_rndv_cap {
    size_t max_zcopy;
    size_t max_hdr;
    size_t max_iov;
};

// Tag matching by the device, which no transport has.
struct uct_tag_cap {
    struct uct_tag_recv_cap recv;
    struct uct_tag_eager_cap eager;
    struct uct_tag_rndv_cap rndv;
};

// The atomics of one width that return nothing, and those that return the old value.
struct uct_atomic_cap {
    uint64_t op_flags;
    uint64_t fop_flags;
};

// An interface's operations.
struct uct_iface_cap {
    struct uct_rma_cap put;
    struct uct_rma_cap get;
    struct uct_am_cap am;
    struct uct_tag_cap tag;
    struct uct_atomic_cap atomic32;
    struct uct_atomic_cap atomic64;
    uint64_t flags;
    uint64_t event_flags;
};

// Bytes a second for each process, and for all the machine's processes together.
struct uct_ppn_bandwidth {
    double dedicated;
    double shared;
};

typedef struct uct_ppn_bandwidth uct_ppn_bandwidth_t;

// What a transport can do for UCP, and what that costs a typical peer. Times are in seconds.
struct uct_iface_attr {
    struct uct_iface_cap cap;
    size_t device_addr_len;
    size_t iface_addr_len;
    size_t ep_addr_len;
    size_t max_conn_priv;
    struct sockaddr_storage listen_sockaddr;
    double overhead;
    uct_ppn_bandwidth_t bandwidth;
    ucs_linear_func_t latency;
    uint8_t priority;
    size_t max_num_eps;
    unsigned int dev_num_paths;
    ucs_sys_device_t ctl_device;
};

typedef struct uct_iface_attr uct_iface_attr_t;

typedef enum uct_atomic_op uct_atomic_op_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Lists every component, whatever `UCX_TLS` says. One that cannot work on this machine has no memory domain.
//
// In a process that has Open MPI's `btl/uct` loaded, the list is empty.
ucs_status_t uct_query_components(uct_component_h **components_p, unsigned int *num_components_p);

// Frees the list. The handles in it stay valid.
void uct_release_component_list(uct_component_h *components);

// A component's name and flags, and the number or the names of its memory domains.
ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *attr);

// Reads the settings as `ucp_config_read` does. They are the same for every component.
ucs_status_t uct_md_config_read(uct_component_h _component,
                                const char *env_prefix,
                                const char *filename,
                                uct_md_config_t **config_p);

// Frees the settings of a memory domain or of an interface.
void uct_config_release(void *config);

// Opens one of a component's memory domains, and shows it in the mounted tree.
ucs_status_t uct_md_open(uct_component_h component,
                         const char *md_name,
                         const uct_md_config_t *config,
                         uct_md_h *md_p);

// Frees a memory domain.
void uct_md_close(uct_md_h md);

// Asks the live domain what it can do, and what registering memory costs.
ucs_status_t uct_md_query(uct_md_h md, uct_md_attr_t *attr);

// `uct_md_query`, for the fields that the mask names.
ucs_status_t uct_md_query_v2(uct_md_h md, uct_md_attr_v2_t *attr);

// Lists the domain's transport, which has its component's name, once for each of its devices.
ucs_status_t uct_md_query_tl_resources(uct_md_h md,
                                       uct_tl_resource_desc_t **resources_p,
                                       unsigned int *num_resources_p);

// Frees that list.
void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources);

// Reads the settings as `ucp_config_read` does. An interface takes its own from its memory domain.
ucs_status_t uct_md_iface_config_read(uct_md_h _md,
                                      const char *_tl_name,
                                      const char *env_prefix,
                                      const char *filename,
                                      uct_iface_config_t **config_p);

// Opens an interface on one of the domain's transport resources, and shows it in the mounted tree.
ucs_status_t uct_iface_open(uct_md_h md,
                            uct_worker_h worker,
                            const uct_iface_params_t *params,
                            const uct_iface_config_t *_config,
                            uct_iface_h *iface_p);

// Frees an interface.
void uct_iface_close(uct_iface_h iface);

// What the transport can do, and what that costs. The operations are there for UCP: UCT's own data calls fail.
ucs_status_t uct_iface_query(uct_iface_h iface,
                             uct_iface_attr_t *attr);

// Makes a worker. `async_context` may be NULL, and any thread may use the worker, whatever the mode.
ucs_status_t uct_worker_create(ucs_async_context_t *_async_context,
                               unsigned int _thread_mode,
                               uct_worker_h *worker_p);

// Frees a worker.
void uct_worker_destroy(uct_worker_h worker);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RUCX_UCT_H */

#include <uct/api/uct_data.h>
