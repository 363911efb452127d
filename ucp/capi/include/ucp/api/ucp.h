/* UCP, as rucx implements it. Generated from the Rust source: do not edit. */

#ifndef RUCX_UCP_H
#define RUCX_UCP_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/types.h>

#define UCP_DATATYPE_SHIFT 3

#define UCP_DATATYPE_CLASS_MASK 7

// The version of UCP's interface that rucx implements.
#define UCP_API_MAJOR 1

#define UCP_API_MINOR 22

// The room for a name in a query's answer, with its terminator.
#define UCP_ENTITY_NAME_MAX 32

// Where a buffer lives.
enum ucs_memory_type {
    UCS_MEMORY_TYPE_HOST,
    UCS_MEMORY_TYPE_CUDA,
    UCS_MEMORY_TYPE_CUDA_MANAGED,
    UCS_MEMORY_TYPE_ROCM,
    UCS_MEMORY_TYPE_ROCM_MANAGED,
    UCS_MEMORY_TYPE_RDMA,
    UCS_MEMORY_TYPE_ZE_HOST,
    UCS_MEMORY_TYPE_ZE_DEVICE,
    UCS_MEMORY_TYPE_ZE_MANAGED,
    UCS_MEMORY_TYPE_GAUDI,
    UCS_MEMORY_TYPE_LAST,
};

// Which threads may use a worker: its creator, any one at a time, or many at once.
enum ucs_thread_mode {
    UCS_THREAD_MODE_SINGLE,
    UCS_THREAD_MODE_SERIALIZED,
    UCS_THREAD_MODE_MULTI,
    UCS_THREAD_MODE_LAST,
};

// Whether the program expects peers to fail. It never changes the choice of transport.
enum ucp_err_handling_mode {
    UCP_ERR_HANDLING_MODE_NONE,
    UCP_ERR_HANDLING_MODE_PEER,
    UCP_ERR_HANDLING_MODE_FAILOVER,
};

// How memory is about to be used.
enum ucp_mem_advice {
    UCP_MADV_NORMAL,
    UCP_MADV_WILLNEED,
};

// How a call or a request ended. Errors are negative.
enum ucs_status_t
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int8_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    UCS_OK = 0,
    UCS_INPROGRESS = 1,
    UCS_ERR_NO_MESSAGE = -1,
    UCS_ERR_NO_RESOURCE = -2,
    UCS_ERR_IO_ERROR = -3,
    UCS_ERR_NO_MEMORY = -4,
    UCS_ERR_INVALID_PARAM = -5,
    UCS_ERR_UNREACHABLE = -6,
    UCS_ERR_INVALID_ADDR = -7,
    UCS_ERR_NOT_IMPLEMENTED = -8,
    UCS_ERR_MESSAGE_TRUNCATED = -9,
    UCS_ERR_NO_PROGRESS = -10,
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    UCS_ERR_NO_ELEM = -12,
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    UCS_ERR_NO_DEVICE = -14,
    UCS_ERR_BUSY = -15,
    UCS_ERR_CANCELED = -16,
    UCS_ERR_SHMEM_SEGMENT = -17,
    UCS_ERR_ALREADY_EXISTS = -18,
    UCS_ERR_OUT_OF_RANGE = -19,
    UCS_ERR_TIMED_OUT = -20,
    UCS_ERR_EXCEEDS_LIMIT = -21,
    UCS_ERR_UNSUPPORTED = -22,
    UCS_ERR_REJECTED = -23,
    UCS_ERR_NOT_CONNECTED = -24,
    UCS_ERR_CONNECTION_RESET = -25,
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    UCS_ERR_LAST_LINK_FAILURE = -59,
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
    UCS_ERR_LAST = -100,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum ucs_status_t ucs_status_t;
#else
typedef int8_t ucs_status_t;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The flags of a handler. rucx always behaves as if both were set.
enum ucp_am_cb_flags {
    UCP_AM_FLAG_WHOLE_MSG = (1 << 0),
    UCP_AM_FLAG_PERSISTENT_DATA = (1 << 1),
};

// Bits of `ucp_am_handler_param_t::field_mask`.
enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = (1 << 0),
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = (1 << 1),
    UCP_AM_HANDLER_PARAM_FIELD_CB = (1 << 2),
    UCP_AM_HANDLER_PARAM_FIELD_ARG = (1 << 3),
};

// Bits of `ucp_am_recv_param_t::recv_attr`.
enum ucp_am_recv_attr {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = (1 << 0),
    UCP_AM_RECV_ATTR_FLAG_DATA = (1 << 16),
    UCP_AM_RECV_ATTR_FLAG_RNDV = (1 << 17),
};

// The operations of `ucp_atomic_fetch_nb`.
enum ucp_atomic_fetch_op {
    UCP_ATOMIC_FETCH_OP_FADD,
    UCP_ATOMIC_FETCH_OP_SWAP,
    UCP_ATOMIC_FETCH_OP_CSWAP,
    UCP_ATOMIC_FETCH_OP_FAND,
    UCP_ATOMIC_FETCH_OP_FOR,
    UCP_ATOMIC_FETCH_OP_FXOR,
    UCP_ATOMIC_FETCH_OP_LAST,
};

// The operations of `ucp_atomic_op_nbx`.
enum ucp_atomic_op {
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP,
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
    UCP_ATOMIC_OP_LAST,
};

// The operations of `ucp_atomic_post`.
enum ucp_atomic_post_op {
    UCP_ATOMIC_POST_OP_ADD,
    UCP_ATOMIC_POST_OP_AND,
    UCP_ATOMIC_POST_OP_OR,
    UCP_ATOMIC_POST_OP_XOR,
    UCP_ATOMIC_POST_OP_LAST,
};

// The flags that a `ucp_am_callback_t` is given.
enum ucp_cb_param_flags {
    UCP_CB_PARAM_FLAG_DATA = (1 << 0),
};

// Bits of `ucp_conn_request_attr_t::field_mask`.
enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = (1 << 0),
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = (1 << 1),
};

// Bits of `ucp_context_attr_t::field_mask`.
enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = (1 << 0),
    UCP_ATTR_FIELD_THREAD_MODE = (1 << 1),
    UCP_ATTR_FIELD_MEMORY_TYPES = (1 << 2),
    UCP_ATTR_FIELD_NAME = (1 << 3),
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = (1 << 4),
};

// Bits of `ucp_datatype_attr_t::field_mask`.
enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = (1 << 0),
    UCP_DATATYPE_ATTR_FIELD_BUFFER = (1 << 1),
    UCP_DATATYPE_ATTR_FIELD_COUNT = (1 << 2),
};

// Bits of `ucp_dt_local_sgl_t::field_mask`.
enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = (1 << 0),
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = (1 << 1),
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = (1 << 2),
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = (1 << 3),
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = (1 << 4),
};

// Bits of `ucp_dt_remote_sgl_t::field_mask`.
enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = (1 << 0),
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = (1 << 1),
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = (1 << 2),
};

// The classes of datatype.
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    UCP_DATATYPE_STRIDED = 1,
    UCP_DATATYPE_IOV = 2,
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,
};

// Bits of `ucp_ep_attr_t::field_mask`.
enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = (1 << 0),
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = (1 << 1),
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = (1 << 2),
    UCP_EP_ATTR_FIELD_TRANSPORTS = (1 << 3),
    UCP_EP_ATTR_FIELD_USER_DATA = (1 << 4),
};

// The flags of `ucp_ep_close_nbx`.
enum ucp_ep_close_flags {
    UCP_EP_CLOSE_FLAG_FORCE = (1 << 0),
};

// The modes of `ucp_ep_close_nb`.
enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE,
    UCP_EP_CLOSE_MODE_FLUSH,
};

// Bits of `ucp_ep_params_t::field_mask`.
enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = (1 << 0),
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = (1 << 1),
    UCP_EP_PARAM_FIELD_ERR_HANDLER = (1 << 2),
    UCP_EP_PARAM_FIELD_USER_DATA = (1 << 3),
    UCP_EP_PARAM_FIELD_SOCK_ADDR = (1 << 4),
    UCP_EP_PARAM_FIELD_FLAGS = (1 << 5),
    UCP_EP_PARAM_FIELD_CONN_REQUEST = (1 << 6),
    UCP_EP_PARAM_FIELD_NAME = (1 << 7),
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = (1 << 8),
};

// Bits of `ucp_ep_params_t::flags`.
enum ucp_ep_params_flags_field {
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = (1 << 0),
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = (1 << 1),
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = (1 << 2),
};

// Bits of `ucp_ep_evaluate_perf_attr_t::field_mask`.
enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = (1 << 0),
};

// Bits of `ucp_ep_evaluate_perf_param_t::field_mask`.
enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = (1 << 0),
};

// What a program means to use. rucx turns all that it has on, whatever is asked.
enum ucp_feature {
    UCP_FEATURE_TAG = (1 << 0),
    UCP_FEATURE_RMA = (1 << 1),
    UCP_FEATURE_AMO32 = (1 << 2),
    UCP_FEATURE_AMO64 = (1 << 3),
    UCP_FEATURE_WAKEUP = (1 << 4),
    UCP_FEATURE_STREAM = (1 << 5),
    UCP_FEATURE_AM = (1 << 6),
    UCP_FEATURE_EXPORTED_MEMH = (1 << 7),
    UCP_FEATURE_DEVICE = (1 << 8),
};

// Bits of `ucp_lib_attr_t::field_mask`.
enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = (1 << 0),
};

// Bits of `ucp_listener_attr_t::field_mask`.
enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = (1 << 0),
};

// Bits of `ucp_listener_params_t::field_mask`.
enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = (1 << 0),
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = (1 << 1),
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = (1 << 2),
};

// Bits of `ucp_mem_advise_params_t::field_mask`.
enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = (1 << 0),
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = (1 << 1),
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = (1 << 2),
};

// Bits of `ucp_mem_attr_t::field_mask`.
enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = (1 << 0),
    UCP_MEM_ATTR_FIELD_LENGTH = (1 << 1),
    UCP_MEM_ATTR_FIELD_MEM_TYPE = (1 << 2),
};

// Bits of `ucp_mem_map_params_t::flags`.
enum ucp_mem_map_flags {
    UCP_MEM_MAP_NONBLOCK = (1 << 0),
    UCP_MEM_MAP_ALLOCATE = (1 << 1),
    UCP_MEM_MAP_FIXED = (1 << 2),
    UCP_MEM_MAP_SYMMETRIC_RKEY = (1 << 3),
    UCP_MEM_MAP_LOCK = (1 << 4),
};

// Bits of `ucp_mem_map_params_t::field_mask`.
enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = (1 << 0),
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = (1 << 1),
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = (1 << 2),
    UCP_MEM_MAP_PARAM_FIELD_PROT = (1 << 3),
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = (1 << 4),
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = (1 << 5),
};

// Bits of `ucp_mem_map_params_t::prot`. Atomics need both remote rights.
enum ucp_mem_map_prot {
    UCP_MEM_MAP_PROT_LOCAL_READ = (1 << 0),
    UCP_MEM_MAP_PROT_LOCAL_WRITE = (1 << 1),
    UCP_MEM_MAP_PROT_REMOTE_READ = (1 << 8),
    UCP_MEM_MAP_PROT_REMOTE_WRITE = (1 << 9),
};

// Bits of `ucp_memh_pack_params_t::flags`.
enum ucp_memh_pack_flags {
    UCP_MEMH_PACK_FLAG_EXPORT = (1 << 0),
};

// Bits of `ucp_memh_pack_params_t::field_mask`.
enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = (1 << 0),
};

// Bits of `ucp_request_param_t::op_attr_mask`.
enum ucp_op_attr {
    UCP_OP_ATTR_FIELD_REQUEST = (1 << 0),
    UCP_OP_ATTR_FIELD_CALLBACK = (1 << 1),
    UCP_OP_ATTR_FIELD_USER_DATA = (1 << 2),
    UCP_OP_ATTR_FIELD_DATATYPE = (1 << 3),
    UCP_OP_ATTR_FIELD_FLAGS = (1 << 4),
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = (1 << 5),
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = (1 << 6),
    UCP_OP_ATTR_FIELD_RECV_INFO = (1 << 7),
    UCP_OP_ATTR_FIELD_MEMH = (1 << 8),
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = (1 << 9),
    UCP_OP_ATTR_FIELD_REMOTE = (1 << 10),
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = (1 << 11),
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = (1 << 16),
    UCP_OP_ATTR_FLAG_FAST_CMPL = (1 << 17),
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = (1 << 18),
    UCP_OP_ATTR_FLAG_MULTI_SEND = (1 << 19),
};

// Bits of `ucp_params_t::field_mask`.
enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = (1 << 0),
    UCP_PARAM_FIELD_REQUEST_SIZE = (1 << 1),
    UCP_PARAM_FIELD_REQUEST_INIT = (1 << 2),
    UCP_PARAM_FIELD_REQUEST_CLEANUP = (1 << 3),
    UCP_PARAM_FIELD_TAG_SENDER_MASK = (1 << 4),
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = (1 << 5),
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = (1 << 6),
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = (1 << 7),
    UCP_PARAM_FIELD_NAME = (1 << 8),
    UCP_PARAM_FIELD_NODE_LOCAL_ID = (1 << 9),
};

// Bits of `ucp_request_attr_t::field_mask`.
enum ucp_req_attr_field {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = (1 << 0),
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = (1 << 1),
    UCP_REQUEST_ATTR_FIELD_STATUS = (1 << 2),
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = (1 << 3),
};

// The flags of an active message. rucx always copies the header.
enum ucp_send_am_flags {
    UCP_AM_SEND_FLAG_REPLY = (1 << 0),
    UCP_AM_SEND_FLAG_EAGER = (1 << 1),
    UCP_AM_SEND_FLAG_RNDV = (1 << 2),
    UCP_AM_SEND_FLAG_COPY_HEADER = (1 << 3),
};

// The flags of a stream receive.
enum ucp_stream_recv_flags {
    UCP_STREAM_RECV_FLAG_WAITALL = (1 << 0),
};

// Bits of `ucp_worker_params_t::events`. rucx wakes a worker for every kind of event.
enum ucp_wakeup_event_types {
    UCP_WAKEUP_RMA = (1 << 0),
    UCP_WAKEUP_AMO = (1 << 1),
    UCP_WAKEUP_TAG_SEND = (1 << 2),
    UCP_WAKEUP_TAG_RECV = (1 << 3),
    UCP_WAKEUP_TX = (1 << 10),
    UCP_WAKEUP_RX = (1 << 11),
    UCP_WAKEUP_EDGE = (1 << 16),
};

// Bits of `ucp_worker_address_attr_t::field_mask`.
enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = (1 << 0),
};

// Bits of `ucp_worker_attr_t::address_flags`. A worker has one address, which serves near and far.
enum ucp_worker_address_flags {
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = (1 << 0),
};

// Bits of `ucp_worker_attr_t::field_mask`.
enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = (1 << 0),
    UCP_WORKER_ATTR_FIELD_ADDRESS = (1 << 1),
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = (1 << 2),
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = (1 << 3),
    UCP_WORKER_ATTR_FIELD_NAME = (1 << 4),
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = (1 << 5),
};

// Bits of `ucp_worker_params_t::flags`.
enum ucp_worker_flags {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = (1 << 0),
};

// Bits of `ucp_worker_params_t::field_mask`.
enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = (1 << 0),
    UCP_WORKER_PARAM_FIELD_CPU_MASK = (1 << 1),
    UCP_WORKER_PARAM_FIELD_EVENTS = (1 << 2),
    UCP_WORKER_PARAM_FIELD_USER_DATA = (1 << 3),
    UCP_WORKER_PARAM_FIELD_EVENT_FD = (1 << 4),
    UCP_WORKER_PARAM_FIELD_FLAGS = (1 << 5),
    UCP_WORKER_PARAM_FIELD_NAME = (1 << 6),
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = (1 << 7),
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = (1 << 8),
};

// What `ucp_config_print` shows.
enum ucs_config_print_flags {
    UCS_CONFIG_PRINT_CONFIG = (1 << 0),
    UCS_CONFIG_PRINT_HEADER = (1 << 1),
    UCS_CONFIG_PRINT_DOC = (1 << 2),
    UCS_CONFIG_PRINT_HIDDEN = (1 << 3),
    UCS_CONFIG_PRINT_COMMENT_DEFAULT = (1 << 4),
};

// A worker's address as bytes, which may be copied anywhere.
struct ucp_address;

struct ucp_config;

struct ucp_conn_request;

struct ucp_context;

struct ucp_ep;

struct ucp_listener;

struct ucp_mem;

// A message that a probe has claimed.
struct ucp_recv_desc;

struct ucp_rkey;

struct ucp_worker;

typedef struct ucp_worker *ucp_worker_h;

typedef struct ucp_ep *ucp_ep_h;

// Says whether `data` is the message or a descriptor to fetch it with, and where to reply.
struct ucp_am_recv_param {
    uint64_t recv_attr;
    ucp_ep_h reply_ep;
};

typedef struct ucp_am_recv_param ucp_am_recv_param_t;

// Handles a message of `ucp_am_send_nbx`. `UCS_INPROGRESS` keeps `data`; an error fails a rendezvous send.
typedef ucs_status_t (*ucp_am_recv_callback_t)(void *arg,
                                               const void *header,
                                               size_t header_length,
                                               void *data,
                                               size_t length,
                                               const ucp_am_recv_param_t *param);

// A handler for one id, up to 65535. A NULL `cb` removes it.
struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned int id;
    uint32_t flags;
    ucp_am_recv_callback_t cb;
    void *arg;
};

typedef struct ucp_am_handler_param ucp_am_handler_param_t;

// Handles a message of `ucp_am_send_nb`. `UCS_INPROGRESS` keeps `data`.
typedef ucs_status_t (*ucp_am_callback_t)(void *arg,
                                          void *data,
                                          size_t length,
                                          ucp_ep_h reply_ep,
                                          unsigned int flags);

// NULL (done), an error (`UCS_PTR_IS_ERR`) or a request.
typedef void *ucs_status_ptr_t;

// A send, put, get, atomic, flush or close has completed.
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);

typedef uint64_t ucp_tag_t;

// The sender's tag and the message's full length, also when it was truncated.
struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length;
};

typedef struct ucp_tag_recv_info ucp_tag_recv_info_t;

// A tagged receive has completed.
typedef void (*ucp_tag_recv_nbx_callback_t)(void *request,
                                            ucs_status_t status,
                                            const ucp_tag_recv_info_t *tag_info,
                                            void *user_data);

// A stream receive has completed.
typedef void (*ucp_stream_recv_nbx_callback_t)(void *request,
                                               ucs_status_t status,
                                               size_t length,
                                               void *user_data);

// An active message's data has arrived.
typedef void (*ucp_am_recv_data_nbx_callback_t)(void *request,
                                                ucs_status_t status,
                                                size_t length,
                                                void *user_data);

// The callback, in the form that the operation calls for.
union ucp_request_callback {
    ucp_send_nbx_callback_t send;
    ucp_tag_recv_nbx_callback_t recv;
    ucp_stream_recv_nbx_callback_t recv_stream;
    ucp_am_recv_data_nbx_callback_t recv_am;
};

// A class in the low bits, and above them an element size or a generic type.
typedef uint64_t ucp_datatype_t;

typedef enum ucs_memory_type ucs_memory_type_t;

// Where a receive that completes at once describes its message.
union ucp_request_recv_info {
    size_t *length;
    ucp_tag_recv_info_t *tag_info;
};

typedef struct ucp_mem *ucp_mem_h;

// The options of one operation. A caller's own `request` has the context's `request_size` bytes before it.
struct ucp_request_param {
    uint32_t op_attr_mask;
    uint32_t flags;
    void *request;
    union ucp_request_callback cb;
    ucp_datatype_t datatype;
    void *user_data;
    void *reply_buffer;
    ucs_memory_type_t memory_type;
    union ucp_request_recv_info recv_info;
    ucp_mem_h memh;
    ucp_datatype_t remote_datatype;
    const void *remote;
    size_t remote_count;
};

typedef struct ucp_request_param ucp_request_param_t;

// A send, put, get, atomic or flush has completed.
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);

typedef struct ucp_rkey *ucp_rkey_h;

typedef struct ucp_config ucp_config_t;

typedef enum ucs_thread_mode ucs_thread_mode_t;

// The answer of `ucp_lib_query`.
struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level;
};

typedef struct ucp_lib_attr ucp_lib_attr_t;

// Runs once for each request that a worker allocates, not for each use.
typedef void (*ucp_request_init_callback_t)(void *request);

// Runs once for each such request when its worker is destroyed.
typedef void (*ucp_request_cleanup_callback_t)(void *request);

// How to make a context.
struct ucp_params {
    uint64_t field_mask;
    uint64_t features;
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    uint64_t tag_sender_mask;
    int mt_workers_shared;
    size_t estimated_num_eps;
    size_t estimated_num_ppn;
    const char *name;
    size_t node_local_id;
};

typedef struct ucp_params ucp_params_t;

typedef struct ucp_context *ucp_context_h;

// The answer of `ucp_context_query`.
struct ucp_context_attr {
    uint64_t field_mask;
    size_t request_size;
    ucs_thread_mode_t thread_mode;
    uint64_t memory_types;
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
};

typedef struct ucp_context_attr ucp_context_attr_t;

// A datatype that packs itself. Offsets come in order, and `finish` follows each start exactly once.
struct ucp_generic_dt_ops {
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    size_t (*packed_size)(void *state);
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    void (*finish)(void *state);
};

typedef struct ucp_generic_dt_ops ucp_generic_dt_ops_t;

// The question (`buffer`, `count`) and the answer of `ucp_dt_query`.
struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size;
    const void *buffer;
    size_t count;
};

typedef struct ucp_datatype_attr ucp_datatype_attr_t;

typedef struct ucp_address ucp_address_t;

typedef enum ucp_err_handling_mode ucp_err_handling_mode_t;

// Runs once when an endpoint fails. The endpoint must still be closed.
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

// `arg` and the endpoint's `user_data` are one value; `user_data` wins.
struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
};

typedef struct ucp_err_handler ucp_err_handler_t;

// An IPv4 or IPv6 socket address.
struct ucs_sock_addr {
    const struct sockaddr *addr;
    socklen_t addrlen;
};

typedef struct ucs_sock_addr ucs_sock_addr_t;

typedef struct ucp_conn_request *ucp_conn_request_h;

// How to make an endpoint. One of `address`, `sockaddr` and `conn_request` is needed.
struct ucp_ep_params {
    uint64_t field_mask;
    const ucp_address_t *address;
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;
    unsigned int flags;
    ucs_sock_addr_t sockaddr;
    ucp_conn_request_h conn_request;
    const char *name;
    ucs_sock_addr_t local_sockaddr;
};

typedef struct ucp_ep_params ucp_ep_params_t;

// One lane of an endpoint. The names last until it is closed.
struct ucp_transport_entry {
    const char *transport_name;
    const char *device_name;
};

typedef struct ucp_transport_entry ucp_transport_entry_t;

// The caller's room for lanes. `num_entries` comes back as the number filled.
struct ucp_transports {
    ucp_transport_entry_t *entries;
    unsigned int num_entries;
    size_t entry_size;
};

typedef struct ucp_transports ucp_transports_t;

// The answer of `ucp_ep_query`.
struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    struct sockaddr_storage local_sockaddr;
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t transports;
    void *user_data;
};

typedef struct ucp_ep_attr ucp_ep_attr_t;

// The question of `ucp_ep_evaluate_perf`.
struct ucp_ep_evaluate_perf_param {
    uint64_t field_mask;
    size_t message_size;
};

typedef struct ucp_ep_evaluate_perf_param ucp_ep_evaluate_perf_param_t;

// The answer of `ucp_ep_evaluate_perf`, in seconds.
struct ucp_ep_evaluate_perf_attr {
    uint64_t field_mask;
    double estimated_time;
};

typedef struct ucp_ep_evaluate_perf_attr ucp_ep_evaluate_perf_attr_t;

// Hands over the endpoint to a client that was accepted without asking.
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

// Accepts every client.
struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
};

typedef struct ucp_listener_accept_handler ucp_listener_accept_handler_t;

// Hands over a client to pass to `ucp_ep_create` or `ucp_listener_reject`.
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

// Decides on each client.
struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
};

typedef struct ucp_listener_conn_handler ucp_listener_conn_handler_t;

// How to make a listener: an address, and exactly one of the handlers.
struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr;
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
};

typedef struct ucp_listener_params ucp_listener_params_t;

typedef struct ucp_listener *ucp_listener_h;

// The answer of `ucp_listener_query`.
struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr;
};

typedef struct ucp_listener_attr ucp_listener_attr_t;

// The answer of `ucp_conn_request_query`.
struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
};

typedef struct ucp_conn_request_attr ucp_conn_request_attr_t;

// What to map or allocate. `length` is needed.
struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    unsigned int flags;
    unsigned int prot;
    ucs_memory_type_t memory_type;
    const void *exported_memh_buffer;
};

typedef struct ucp_mem_map_params ucp_mem_map_params_t;

// The answer of `ucp_mem_query`.
struct ucp_mem_attr {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucs_memory_type_t mem_type;
};

typedef struct ucp_mem_attr ucp_mem_attr_t;

typedef enum ucp_mem_advice ucp_mem_advice_t;

// Advice on a part of a region. All fields are needed.
struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
};

typedef struct ucp_mem_advise_params ucp_mem_advise_params_t;

// How to pack a key.
struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags;
};

typedef struct ucp_memh_pack_params ucp_memh_pack_params_t;

// Has no fields yet.
struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
};

typedef struct ucp_memh_buffer_release_params ucp_memh_buffer_release_params_t;

// Has no fields yet; the mask must be 0.
struct ucp_rkey_compare_params {
    uint64_t field_mask;
};

typedef struct ucp_rkey_compare_params ucp_rkey_compare_params_t;

// The answer of `ucp_request_query`.
struct ucp_request_attr {
    uint64_t field_mask;
    char *debug_string;
    size_t debug_string_size;
    ucs_status_t status;
    ucs_memory_type_t mem_type;
};

typedef struct ucp_request_attr ucp_request_attr_t;

// A stream receive has completed.
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

// An endpoint whose stream holds data.
struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data;
    unsigned int flags;
    uint8_t reserved[16];
};

typedef struct ucp_stream_poll_ep ucp_stream_poll_ep_t;

// A tagged receive has completed.
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);

typedef struct ucp_recv_desc *ucp_tag_message_h;

typedef unsigned long ucs_cpu_mask_t;

// A bit for each of 1024 CPUs.
struct ucs_cpu_set {
    ucs_cpu_mask_t ucs_bits[16];
};

typedef struct ucs_cpu_set ucs_cpu_set_t;

// How to make a worker.
struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    ucs_cpu_set_t cpu_mask;
    unsigned int events;
    void *user_data;
    int event_fd;
    uint64_t flags;
    const char *name;
    size_t am_alignment;
    uint64_t client_id;
};

typedef struct ucp_worker_params ucp_worker_params_t;

// The answer of `ucp_worker_query`.
struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    uint32_t address_flags;
    ucp_address_t *address;
    size_t address_length;
    size_t max_am_header;
    char name[UCP_ENTITY_NAME_MAX];
    size_t max_debug_string;
};

typedef struct ucp_worker_attr ucp_worker_attr_t;

// The answer of `ucp_worker_address_query`.
struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid;
};

typedef struct ucp_worker_address_attr ucp_worker_address_attr_t;

typedef enum ucp_am_recv_attr ucp_am_recv_attr_t;

typedef enum ucp_atomic_fetch_op ucp_atomic_fetch_op_t;

typedef enum ucp_atomic_op ucp_atomic_op_t;

typedef enum ucp_atomic_post_op ucp_atomic_post_op_t;

// One piece of a scattered buffer.
struct ucp_dt_iov {
    void *buffer;
    size_t length;
};

typedef struct ucp_dt_iov ucp_dt_iov_t;

// The sources of a many-part put: `counts[i]` blocks of `lengths[i]` bytes, `strides[i]` apart.
struct ucp_dt_local_sgl {
    uint64_t field_mask;
    void *const *buffers;
    const size_t *lengths;
    const ucp_mem_h *memhs;
    const size_t *counts;
    const size_t *strides;
};

typedef struct ucp_dt_local_sgl ucp_dt_local_sgl_t;

// The targets of a many-part put.
struct ucp_dt_remote_sgl {
    uint64_t field_mask;
    const uint64_t *remote_addrs;
    const size_t *lengths;
    const ucp_rkey_h *rkeys;
};

typedef struct ucp_dt_remote_sgl ucp_dt_remote_sgl_t;

typedef enum ucp_ep_close_flags ucp_ep_close_flags_t;

typedef enum ucp_ep_perf_attr_field ucp_ep_perf_attr_field_t;

typedef enum ucp_ep_perf_param_field ucp_ep_perf_param_field_t;

typedef enum ucp_op_attr ucp_op_attr_t;

typedef enum ucp_stream_recv_flags ucp_stream_recv_flags_t;

typedef enum ucp_wakeup_event_types ucp_wakeup_event_t;

typedef enum ucp_worker_address_flags ucp_worker_address_flags_t;

typedef enum ucp_worker_flags ucp_worker_flags_t;

typedef enum ucs_config_print_flags ucs_config_print_flags_t;





#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Sets, replaces or removes the handler of an id.
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const ucp_am_handler_param_t *param);

// Sets, replaces or removes the handler for messages of `ucp_am_send_nb`. They always come whole.
ucs_status_t ucp_worker_set_am_handler(ucp_worker_h worker,
                                       uint16_t id,
                                       ucp_am_callback_t cb,
                                       void *arg,
                                       uint32_t flags);

// Sends an active message. Its data comes with it or by rendezvous, as the cost model or the flags say.
ucs_status_ptr_t ucp_am_send_nbx(ucp_ep_h ep,
                                 unsigned int id,
                                 const void *header,
                                 size_t header_length,
                                 const void *buffer,
                                 size_t count,
                                 const ucp_request_param_t *param);

// Sends an active message with no header, which arrives whole whatever its size.
ucs_status_ptr_t ucp_am_send_nb(ucp_ep_h ep,
                                uint16_t id,
                                const void *buffer,
                                size_t count,
                                ucp_datatype_t datatype,
                                ucp_send_callback_t cb,
                                unsigned int flags);

// Receives the data that a handler was given or told of, and uses up `data_desc`. For a rendezvous it never
// returns NULL.
ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker,
                                      void *data_desc,
                                      void *buffer,
                                      size_t count,
                                      const ucp_request_param_t *param);

// Gives back data that a handler kept. For a rendezvous descriptor, the send completes without its data.
void ucp_am_data_release(ucp_worker_h worker, void *data);

// Applies a `ucp_atomic_op_t` to one element of 4 or 8 bytes. The old value goes to `reply_buffer`, if given.
// A compare-and-swap expects `buffer`'s value, and takes the new one from `reply_buffer`. On a GPU's memory it is atomic
// against this library's other atomics, but not against kernels: it can overwrite a kernel's update of that word.
ucs_status_ptr_t ucp_atomic_op_nbx(ucp_ep_h ep,
                                   unsigned int opcode,
                                   const void *buffer,
                                   size_t count,
                                   uint64_t remote_addr,
                                   ucp_rkey_h rkey,
                                   const ucp_request_param_t *param);

// Applies a `ucp_atomic_fetch_op_t`. A compare-and-swap expects `value`, and takes the new one from `result`.
ucs_status_ptr_t ucp_atomic_fetch_nb(ucp_ep_h ep,
                                     unsigned int opcode,
                                     uint64_t value,
                                     void *result,
                                     size_t op_size,
                                     uint64_t remote_addr,
                                     ucp_rkey_h rkey,
                                     ucp_send_callback_t cb);

// Applies a `ucp_atomic_post_op_t`, with no result and no request. A flush says that it has landed.
ucs_status_t ucp_atomic_post(ucp_ep_h ep,
                             unsigned int opcode,
                             uint64_t value,
                             size_t op_size,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey);

// Adds to 32 bits, with no result. A flush says that it has landed.
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// Adds to 32 bits, progressing until the old value is in `result`.
ucs_status_t ucp_atomic_fadd32(ucp_ep_h ep,
                               uint32_t add,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint32_t *result);

// Replaces 32 bits, progressing until the old value is in `result`.
ucs_status_t ucp_atomic_swap32(ucp_ep_h ep,
                               uint32_t swap,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint32_t *result);

// Replaces 32 bits if they equal `compare`, progressing until the old value is in `result`.
ucs_status_t ucp_atomic_cswap32(ucp_ep_h ep,
                                uint32_t compare,
                                uint32_t swap,
                                uint64_t remote_addr,
                                ucp_rkey_h rkey,
                                uint32_t *result);

// Adds to 64 bits, with no result. A flush says that it has landed.
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);

// Adds to 64 bits, progressing until the old value is in `result`.
ucs_status_t ucp_atomic_fadd64(ucp_ep_h ep,
                               uint64_t add,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint64_t *result);

// Replaces 64 bits, progressing until the old value is in `result`.
ucs_status_t ucp_atomic_swap64(ucp_ep_h ep,
                               uint64_t swap,
                               uint64_t remote_addr,
                               ucp_rkey_h rkey,
                               uint64_t *result);

// Replaces 64 bits if they equal `compare`, progressing until the old value is in `result`.
ucs_status_t ucp_atomic_cswap64(ucp_ep_h ep,
                                uint64_t compare,
                                uint64_t swap,
                                uint64_t remote_addr,
                                ucp_rkey_h rkey,
                                uint64_t *result);

// Reads `ucx.conf`, then `filename` if it exists, then `UCX_*` and `<env_prefix>_UCX_*`. Both may be NULL.
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);

// Frees settings. Contexts made from them have their own copy.
void ucp_config_release(ucp_config_t *config);

// Changes a setting. One that only UCX has is accepted; any other unknown name gives `UCS_ERR_NO_ELEM`.
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

// Prints settings as `UCX_NAME=value` lines, with what `ucs_config_print_flags_t` adds as comments.
// Those that only UCX has follow the others, if they have been set.
void ucp_config_print(const ucp_config_t *config, FILE *stream, const char *title, unsigned int print_flags);

// The version of UCX whose interface this library has.
void ucp_get_version(unsigned int *major_version, unsigned int *minor_version, unsigned int *release_number);

// The version of `ucp_get_version`, as "major.minor.release".
const char *ucp_get_version_string(void);

// What holds for the whole library.
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

// What `ucp_init` calls. A NULL `config` reads the settings afresh.
ucs_status_t ucp_init_version(unsigned int api_major_version,
                              unsigned int api_minor_version,
                              const ucp_params_t *params,
                              const ucp_config_t *config,
                              ucp_context_h *context_p);

// Frees a context.
void ucp_cleanup(ucp_context_h context);

// A context's attributes. Any thread may use a context at any time.
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

// Makes a datatype that packs itself. `ops` is copied.
ucs_status_t ucp_dt_create_generic(const ucp_generic_dt_ops_t *ops,
                                   void *context,
                                   ucp_datatype_t *datatype_p);

// Frees a generic datatype; operations that use it go on. Other datatypes need no freeing, and are left alone.
void ucp_dt_destroy(ucp_datatype_t datatype);

// The packed size of `count` elements (1 by default) at `buffer`.
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

// Makes an endpoint. It can be used at once. It connects on first use, or at once if it handles errors or calls a
// listener. `UCP_ERR_HANDLING_MODE_FAILOVER` is taken as `UCP_ERR_HANDLING_MODE_PEER`: every endpoint fails over.
ucs_status_t ucp_ep_create(ucp_worker_h worker,
                           const ucp_ep_params_t *params,
                           ucp_ep_h *ep_p);

// Changes an endpoint's error handler and user data, which is all that can be changed.
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

// An endpoint's attributes. Until it has connected, its transports are those that it will try first. A client has
// none before the server has answered.
ucs_status_t ucp_ep_query(ucp_ep_h ep,
                          ucp_ep_attr_t *attr);

// The cost model's time for a tagged message of this size. Until the endpoint has connected, it is for
// the transport that will be tried first.
ucs_status_t ucp_ep_evaluate_perf(ucp_ep_h ep,
                                  const ucp_ep_evaluate_perf_param_t *param,
                                  ucp_ep_evaluate_perf_attr_t *attr);

// Closes an endpoint once all that it was given has been sent. That fails if anything was lost, or if the peer has no
// room for a send for `UCX_LINGER`; such a send goes on only if the program still has its request. With
// `UCP_EP_CLOSE_FLAG_FORCE` it cancels its operations, and completes once no peer or device uses their buffers. The
// receives meant for the sends that it cancels fail. The handle is gone on return, and the peer need not call progress.
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep,
                                  const ucp_request_param_t *param);

// `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`.
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned int mode);

// Closes an endpoint once its operations are done.
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);

// `ucp_disconnect_nb`, progressing until it is done.
void ucp_ep_destroy(ucp_ep_h ep);

// Listens for clients at a socket address. Port 0 picks a free one.
ucs_status_t ucp_listener_create(ucp_worker_h worker,
                                 const ucp_listener_params_t *params,
                                 ucp_listener_h *listener_p);

// Stops listening. Endpoints that came through the listener go on.
void ucp_listener_destroy(ucp_listener_h listener);

// The address that a listener is bound to.
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

// Turns a client away: its endpoint fails with `UCS_ERR_REJECTED`. This frees `conn_request`.
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

// Who a client is. Its id is 0 unless it sent one.
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

// Makes memory reachable by peers, allocating it first with `UCP_MEM_MAP_ALLOCATE`. An address is then a hint.
ucs_status_t ucp_mem_map(ucp_context_h context,
                         const ucp_mem_map_params_t *params,
                         ucp_mem_h *memh_p);

// Revokes the keys to a region, and returns once no peer can touch it. Frees it if it was allocated.
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

// Where a region lies.
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

// Says that a part of a region is about to be used.
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

// A region's key as bytes for a peer, for `ucp_memh_buffer_release` to free.
ucs_status_t ucp_memh_pack(ucp_mem_h memh,
                           const ucp_memh_pack_params_t *params,
                           void **buffer_p,
                           size_t *buffer_size_p);

// Frees a packed key.
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

// A region's key as bytes for a peer, for `ucp_rkey_buffer_release` to free.
ucs_status_t ucp_rkey_pack(ucp_context_h context, ucp_mem_h memh, void **rkey_buffer_p, size_t *size_p);

// Frees a packed key.
void ucp_rkey_buffer_release(void *rkey_buffer);

// Unpacks a key that the endpoint's peer packed. A damaged one is refused.
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

// A pointer to a peer's memory, valid while the key lives. `UCS_ERR_UNREACHABLE` unless the peer is on this
// host and the library allocated the region.
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p);

// Orders two keys. They are equal only if they name the same region of the same process.
ucs_status_t ucp_rkey_compare(ucp_worker_h worker,
                              ucp_rkey_h rkey1,
                              ucp_rkey_h rkey2,
                              const ucp_rkey_compare_params_t *params,
                              int *result);

// Frees a key. Operations that use it go on.
void ucp_rkey_destroy(ucp_rkey_h rkey);

// Prints a context's memory domains and transports.
void ucp_context_print_info(ucp_context_h context, FILE *stream);

// Prints a worker's name, thread mode and the size of its address.
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

// Prints an endpoint's peer, its lanes and the protocol for each size. Until it has connected, they are a forecast.
void ucp_ep_print_info(ucp_ep_h ep,
                       FILE *stream);

// Allocates a region as `mem_spec` says ("SIZE" or "SIZE,host"), prints what it got, and frees it.
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

// Moves data and runs the callbacks that are due. Non-zero if anything happened. A callback may call it.
unsigned int ucp_worker_progress(ucp_worker_h worker);

// The descriptor that becomes readable after `ucp_worker_arm`. The worker owns it.
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

// Asks for the descriptor to be woken by the next event. `UCS_ERR_BUSY` means: progress, then try again.
// Later events wake it too, if the program goes on progressing for as long as it is readable.
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

// Sleeps until there may be progress to make. A signal's handler does not end the sleep.
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

// Pauses the processor briefly in a loop that watches `address`. It may return with nothing changed.
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

// Wakes every thread that waits on the worker, or else the next. Any thread may call it in any thread mode.
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

// Gives a request back. If it is pending, the operation goes on and its callback does not run. Should it
// fail, or have failed unseen, so do its endpoint's next flush or close and the worker's next flush.
void ucp_request_free(void *request);

// Gives a request back. If it is pending, the operation goes on and its callback still runs.
void ucp_request_release(void *request);

// Always NULL, as in UCX: allocate your own requests as any other memory.
void *ucp_request_alloc(ucp_worker_h worker);

// `UCS_INPROGRESS`, or how the request ended.
ucs_status_t ucp_request_check_status(void *request);

// Non-zero once the request has ended, well or badly.
int ucp_request_is_completed(void *request);

// The request's status. A tagged receive that has ended also fills `info`.
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);

// A tagged receive's status and, once it has ended, its `info`.
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

// A stream receive's status and, once it has ended, the bytes that it received.
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

// Ends a receive that has no data yet with `UCS_ERR_CANCELED`, inside this call. Anything else goes on.
void ucp_request_cancel(ucp_worker_h worker, void *request);

// A request's status, and a line on its operation and lanes.
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

// Writes to a peer's memory. It is complete once `buffer` may be reused; a flush says that it has landed.
ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep,
                             const void *buffer,
                             size_t count,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

// Reads a peer's memory. It is complete once the data is in `buffer`.
ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep,
                             void *buffer,
                             size_t count,
                             uint64_t remote_addr,
                             ucp_rkey_h rkey,
                             const ucp_request_param_t *param);

// `ucp_put_nbx` of bytes, with a callback.
ucs_status_ptr_t ucp_put_nb(ucp_ep_h ep,
                            const void *buffer,
                            size_t length,
                            uint64_t remote_addr,
                            ucp_rkey_h rkey,
                            ucp_send_callback_t cb);

// `ucp_get_nbx` of bytes, with a callback.
ucs_status_ptr_t ucp_get_nb(ucp_ep_h ep,
                            void *buffer,
                            size_t length,
                            uint64_t remote_addr,
                            ucp_rkey_h rkey,
                            ucp_send_callback_t cb);

// A put with no request. After `UCS_INPROGRESS`, `buffer` is in use until a flush.
ucs_status_t ucp_put_nbi(ucp_ep_h ep,
                         const void *buffer,
                         size_t length,
                         uint64_t remote_addr,
                         ucp_rkey_h rkey);

// A get with no request. After `UCS_INPROGRESS`, the data is there after a flush.
ucs_status_t ucp_get_nbi(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// A put, progressing until `buffer` may be reused.
ucs_status_t ucp_put(ucp_ep_h ep, const void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// A get, progressing until the data is in `buffer`.
ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

// On each endpoint, operations issued before this call take effect, and gets and atomics end, before those issued after
// it start.
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

// Completes once the endpoint's earlier puts, gets and atomics have taken effect, and its earlier messages have
// completed, received or not. It does not wait for a synchronous send to be matched, nor for a send that the peer has no room for; if
// such a send's request has been freed, its data is copied, so that its buffer is free.
// On a client's endpoint it waits for the server's answer. It fails if an operation
// of this endpoint has failed with no request to say so, or if the peer has been lost.
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep,
                                  const ucp_request_param_t *param);

// `ucp_ep_flush_nbx`, with a callback.
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned int flags, ucp_send_callback_t cb);

// `ucp_ep_flush_nbx`, progressing until it is done.
ucs_status_t ucp_ep_flush(ucp_ep_h ep);

// Flushes all of the worker's endpoints. It also fails, once, after any operation has with no request to say so.
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker,
                                      const ucp_request_param_t *param);

// `ucp_worker_flush_nbx`, with a callback.
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned int flags, ucp_send_callback_t cb);

// `ucp_worker_flush_nbx`, progressing until it is done.
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

// A status in words.
const char *ucs_status_string(ucs_status_t status);

// Appends to the endpoint's stream. It is complete once `buffer` may be reused.
ucs_status_ptr_t ucp_stream_send_nbx(ucp_ep_h ep,
                                     const void *buffer,
                                     size_t count,
                                     const ucp_request_param_t *param);

// `ucp_stream_send_nbx`, with a datatype and a callback.
ucs_status_ptr_t ucp_stream_send_nb(ucp_ep_h ep,
                                    const void *buffer,
                                    size_t count,
                                    ucp_datatype_t datatype,
                                    ucp_send_callback_t cb,
                                    unsigned int flags);

// Receives some whole elements, or all with `UCP_STREAM_RECV_FLAG_WAITALL`. Sets `length` if it returns NULL.
ucs_status_ptr_t ucp_stream_recv_nbx(ucp_ep_h ep,
                                     void *buffer,
                                     size_t count,
                                     size_t *length,
                                     const ucp_request_param_t *param);

// `ucp_stream_recv_nbx`, with a datatype and a callback.
ucs_status_ptr_t ucp_stream_recv_nb(ucp_ep_h ep,
                                    void *buffer,
                                    size_t count,
                                    ucp_datatype_t datatype,
                                    ucp_stream_recv_callback_t cb,
                                    size_t *length,
                                    unsigned int flags);

// The next piece of the stream where it lies, for `ucp_stream_data_release` to free. NULL if none has arrived.
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep,
                                         size_t *length);

// Frees a piece that `ucp_stream_recv_data_nb` returned.
void ucp_stream_data_release(ucp_ep_h ep, void *data);

// Lists the endpoints on which stream data has arrived since they were last listed. Returns how many.
ptrdiff_t ucp_stream_worker_poll(ucp_worker_h worker,
                                 ucp_stream_poll_ep_t *poll_eps,
                                 size_t max_eps,
                                 unsigned int flags);

// Sends a tagged message. It is complete once `buffer` may be reused. With `UCP_OP_ATTR_FLAG_FAST_CMPL`, one below
// `UCX_RNDV_SEND_NBR_THRESH` does not wait for its receive.
ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep,
                                  const void *buffer,
                                  size_t count,
                                  ucp_tag_t tag,
                                  const ucp_request_param_t *param);

// `ucp_tag_send_nbx`, with a datatype and a callback.
ucs_status_ptr_t ucp_tag_send_nb(ucp_ep_h ep,
                                 const void *buffer,
                                 size_t count,
                                 ucp_datatype_t datatype,
                                 ucp_tag_t tag,
                                 ucp_send_callback_t cb);

// `ucp_tag_send_nbx`, in the caller's own request and with `UCP_OP_ATTR_FLAG_FAST_CMPL`.
ucs_status_t ucp_tag_send_nbr(ucp_ep_h ep,
                              const void *buffer,
                              size_t count,
                              ucp_datatype_t datatype,
                              ucp_tag_t tag,
                              void *req);

// Sends a tagged message that is complete only once a receive has matched it. Never returns NULL.
ucs_status_ptr_t ucp_tag_send_sync_nbx(ucp_ep_h ep,
                                       const void *buffer,
                                       size_t count,
                                       ucp_tag_t tag,
                                       const ucp_request_param_t *param);

// `ucp_tag_send_sync_nbx`, with a datatype and a callback.
ucs_status_ptr_t ucp_tag_send_sync_nb(ucp_ep_h ep,
                                      const void *buffer,
                                      size_t count,
                                      ucp_datatype_t datatype,
                                      ucp_tag_t tag,
                                      ucp_send_callback_t cb);

// Receives the first message, from any peer, whose tag equals `tag` in the bits of `tag_mask`. With
// `UCP_OP_ATTR_FLAG_NO_IMM_CMPL` the callback may run inside this call.
ucs_status_ptr_t ucp_tag_recv_nbx(ucp_worker_h worker,
                                  void *buffer,
                                  size_t count,
                                  ucp_tag_t tag,
                                  ucp_tag_t tag_mask,
                                  const ucp_request_param_t *param);

// `ucp_tag_recv_nbx`, with a datatype and a callback. Never returns NULL.
ucs_status_ptr_t ucp_tag_recv_nb(ucp_worker_h worker,
                                 void *buffer,
                                 size_t count,
                                 ucp_datatype_t datatype,
                                 ucp_tag_t tag,
                                 ucp_tag_t tag_mask,
                                 ucp_tag_recv_callback_t cb);

// Posts a receive in the caller's own request. `UCS_OK` says only that; test the request for its end.
ucs_status_t ucp_tag_recv_nbr(ucp_worker_h worker,
                              void *buffer,
                              size_t count,
                              ucp_datatype_t datatype,
                              ucp_tag_t tag,
                              ucp_tag_t tag_mask,
                              void *req);

// Looks for a message that has arrived. With `remove`, only `ucp_tag_msg_recv_nbx` can receive it.
ucp_tag_message_h ucp_tag_probe_nb(ucp_worker_h worker,
                                   ucp_tag_t tag,
                                   ucp_tag_t tag_mask,
                                   int remove,
                                   ucp_tag_recv_info_t *info);

// Receives a message that a probe has removed.
ucs_status_ptr_t ucp_tag_msg_recv_nbx(ucp_worker_h worker,
                                      void *buffer,
                                      size_t count,
                                      ucp_tag_message_h message,
                                      const ucp_request_param_t *param);

// `ucp_tag_msg_recv_nbx`, with a datatype and a callback. Never returns NULL.
ucs_status_ptr_t ucp_tag_msg_recv_nb(ucp_worker_h worker,
                                     void *buffer,
                                     size_t count,
                                     ucp_datatype_t datatype,
                                     ucp_tag_message_h message,
                                     ucp_tag_recv_callback_t cb);

// Makes a worker, in exactly the thread mode asked for.
ucs_status_t ucp_worker_create(ucp_context_h context,
                               const ucp_worker_params_t *params,
                               ucp_worker_h *worker_p);

// Gives the sends that are open `UCX_LINGER` to reach their peers, and warns of those that do not. Then frees the
// worker with its endpoints, listeners and requests. No completion callback runs.
void ucp_worker_destroy(ucp_worker_h worker);

// A worker's attributes. An address must go back to `ucp_worker_release_address`.
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);

// The worker's address, for `ucp_worker_release_address` to free.
ucs_status_t ucp_worker_get_address(ucp_worker_h worker, ucp_address_t **address_p, size_t *address_length_p);

// Frees an address that the worker gave out.
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);

// The id of the worker that an address, ours or a peer's, belongs to.
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* RUCX_UCP_H */

#include <ucp/api/ucp_macros.h>
