//! The names of UCX 1.22's own variables, so that a job script written for it draws no warnings.

use super::{Ternary, Value};

/// Transports and subsystems with too many variables to list.
const PREFIXES: &str = "\
    IB RC UD DC SRD GGA EFA MLX5 RDMA_CM CUDA ROCM ZE GAUDI GDR_COPY KNEM XPMEM UGNI MM SM POSIX SYSV CMA \
    SELF CM TCP_CM TCP_RX TCP_TX MEM MEMTRACK PROFILE STATS TM GVA";

/// Those that take a number, with or without a unit.
const NUMBERS: &str = "\
    BCOPY_BW BUILTIN_MEMCPY_MAX BUILTIN_MEMCPY_MIN DYNAMIC_TL_PROGRESS_FACTOR DYNAMIC_TL_SWITCH_INTERVAL \
    KEEPALIVE_INTERVAL KEEPALIVE_NUM_EPS LISTENER_BACKLOG LOG_BUFFER LOG_DATA_SIZE LOG_FILE_ROTATE \
    LOG_FILE_SIZE MAX_COMPONENT_MDS MAX_EAGER_LANES MAX_EAGER_RAILS MAX_HCA_PER_GPU MAX_PRIORITY_EPS \
    MAX_RMA_LANES MAX_RMA_RAILS MAX_RNDV_LANES MAX_WORKER_ADDRESS_NAME MAX_WORKER_NAME MIN_RMA_CHUNK_SIZE \
    MIN_RNDV_CHUNK_SIZE MULTI_LANE_MAX_RATIO MULTI_PATH_RATIO NODE_LOCAL_ID NT_BUFFER_TRANSFER_MIN NUM_EPS \
    NUM_PPN RECOVERY_RETRIES RKEY_MPOOL_MAX_MD RKEY_PTR_SEG_SIZE RMA_ZCOPY_MAX_SEG_SIZE RNDV_ALIGN_THRESH \
    RNDV_MEMTYPE_DIRECT_SIZE RNDV_PERF_DIFF RNDV_PIPELINE_SEND_THRESH RNDV_THRESH_FALLBACK SEG_SIZE";

/// Those that take yes or no.
const SWITCHES: &str = "\
    ADAPTIVE_PROGRESS ADDRESS_DEBUG_INFO CM_USE_ALL_DEVICES CONNECT_ALL_TO_ALL FLUSH_WORKER_EPS \
    LOG_PRINT_ENABLE MEMTYPE_CACHE MEMTYPE_COPY_ENABLE PREFER_OFFLOAD PRINT_TRANSPORT_TABLES \
    PROTO_EMULATION_ENABLE PROTO_ENABLE PROTO_INDIRECT_ID PROTO_REQUEST_RESET REG_NONBLOCK_FALLBACK \
    RESOLVE_REMOTE_EP_ID RMA_PPLN_ENABLE RNDV_PIPELINE_ERROR_HANDLING RNDV_PIPELINE_SHM_ENABLE \
    RNDV_PUT_FORCE_FLUSH SINGLE_NET_DEVICE UNIFIED_MODE USE_MT_MUTEX VFS_THREAD_AFFINITY WIREUP_VIA_AM_LANE";

/// Those that take something else, that rucx has too, or that UCX checks only when it opens a transport.
const OTHERS: &str = "\
    ACC_DEVICES ADDRESS_VERSION ALLOC_PRIO ASYNC_MAX_EVENTS ASYNC_SIGNO ATOMIC_MODE DEBUG_SIGNO DISTANCE_BW \
    DISTANCE_LAT ERROR_MAIL_FOOTER ERROR_MAIL_TO ERROR_SIGNALS EXTRA_OP_ATTR_FLAGS FENCE_MODE GDB_COMMAND \
    GGA_MEM_REG_GROWTH GGA_MEM_REG_OVERHEAD HANDLE_ERRORS IB_MEM_REG_GROWTH IB_MEM_REG_OVERHEAD LOG_FILE \
    LOG_FILE_FILTER LOG_LEVEL LOG_LEVEL_TRIGGER MAX_RNDV_RAILS MEMTYPE_REG_WHOLE_ALLOC_TYPES MODULES \
    MODULE_DIR MODULE_LOG_LEVEL NET_DEVICES PLUGIN_PATH PROTOS PROTO_INFO PROTO_INFO_DIR PROTO_OVERHEAD \
    RCACHE_ADDR_ALIGN RCACHE_CHECK_PFN RCACHE_ENABLE RCACHE_MAX_REGIONS RCACHE_MAX_SIZE \
    RCACHE_MAX_UNRELEASED RCACHE_MEM_PRIO RCACHE_OVERHEAD RCACHE_PURGE_ON_FORK RCACHE_STAT_MAX \
    RCACHE_STAT_MIN REG_NONBLOCK_MEM_TYPES RNDV_FRAG_ALLOC_COUNT RNDV_FRAG_MEM_TYPE RNDV_FRAG_MEM_TYPES \
    RNDV_FRAG_SIZE RNDV_SCHEME RNDV_SEND_NBR_THRESH RNDV_THRESH RX_MPOOL_SIZES SA_DATA_VERSION \
    SELECT_DISTANCE_MD SHM_DEVICES SOCKADDR_AUX_TLS SOCKADDR_CM_ENABLE SOCKADDR_TLS_PRIORITY TCP_AF_PRIO \
    TCP_ALLOC TCP_BRIDGE_ENABLE TCP_CONN_NB TCP_EP_BIND_SRC_ADDR TCP_FAILURE TCP_KEEPCNT TCP_KEEPIDLE \
    TCP_KEEPINTVL TCP_MAX_BW TCP_MAX_CONN_RETRIES TCP_MAX_IOV TCP_MAX_NUM_EPS TCP_MAX_POLL TCP_NODELAY \
    TCP_PORT_RANGE TCP_PREFER_DEFAULT TCP_PUT_ENABLE TCP_RCVBUF TCP_SENDV_THRESH TCP_SNDBUF TCP_SYN_CNT \
    TCP_USER_TIMEOUT TLS TOPO_PRIO VFS_ENABLE VFS_SOCK_PATH WARN_INVALID_CONFIG WARN_UNUSED_ENV_VARS \
    ZCOPY_THRESH";

/// Every transport and alias of `UCX_TLS`.
const TRANSPORTS: &str = "\
    cma cuda cuda_copy cuda_ipc dc dc_mlx5 dc_x gaudi gaudi_gdr gdr_copy gga gga_mlx5 ib knem mm posix rc \
    rc_gda rc_mlx5 rc_v rc_verbs rc_x rdmacm rocm rocm_copy rocm_gdr rocm_ipc self shm sm sockcm srd sysv \
    tcp ud ud_mlx5 ud_v ud_verbs ud_x ugni ugni_rdma ugni_smsg ugni_udt xpmem ze ze_copy ze_ipc";

/// Set by environment modules and build scripts, or read before the settings are.
const NOT_SETTINGS: &str = "CONFIG_DIR DIR HOME ROOT PATH PREFIX VERSION LIB INC";

pub(super) fn names<'a>() -> impl Iterator<Item = &'a str> {
    [NUMBERS, SWITCHES, OTHERS].into_iter().flat_map(|names| names.split(' '))
}

/// What the variable `name` takes, if `text` is plainly not that. Whatever UCX might read is let through.
pub(super) fn expected(name: &str, text: &str) -> Option<&'static str> {
    let is_in = |names: &str| names.split(' ').any(|known| known == name);
    let starts_as_number = text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c));
    if is_in(NUMBERS) && !starts_as_number {
        Some("a number")
    } else if is_in(SWITCHES) && Ternary::parse(text).is_none() {
        Some("y or n")
    } else {
        None
    }
}

/// The names that UCX accepts in `UCX_TLS`, whether or not rucx has such a transport.
pub fn ucx_transports<'a>() -> impl Iterator<Item = &'a str> {
    TRANSPORTS.split(' ')
}

pub(super) fn has_ucx_prefix(name: &str) -> bool {
    PREFIXES.split(' ').any(|prefix| name.strip_prefix(prefix).is_some_and(|rest| rest.starts_with('_')))
}

pub(super) fn is_not_a_setting(name: &str) -> bool {
    NOT_SETTINGS.split(' ').any(|known| known == name)
}
