// The types and constants of `infiniband/verbs.h` and `rdma/rdma_cma.h`. `mod.rs` explains the macros.

opaque!(ibv_pd, _compat_ibv_port_attr);

// Devices and ports.

values!(ibv_transport_type: i32 {
    IBV_TRANSPORT_IB = 0,
});

values!(ibv_atomic_cap: u32 {
    IBV_ATOMIC_HCA = 1,
    IBV_ATOMIC_GLOB = 2,
});

values!(ibv_port_state: u32 {
    IBV_PORT_ACTIVE = 4,
});

values!(ibv_mtu: u32 {
    IBV_MTU_256 = 1,
    IBV_MTU_4096 = 5,
});

layout!(start struct ibv_device {
    _ops: [usize; 2],
    _node_type = node_type: c_int,
    transport_type: ibv_transport_type::Type,
    name: [c_char; 64],
    _character_device = dev_name..dev_path: [c_char; 320],
    ibdev_path: [c_char; 256],
});

layout!(start struct ibv_context {
    device: *mut ibv_device,
    ops: ibv_context_ops,
    cmd_fd: c_int,
    async_fd: c_int,
});

layout!(whole struct ibv_context_ops {
    _of_memory = _compat_query_device.._compat_create_cq: [usize; 11],
    poll_cq: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    req_notify_cq: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    _of_shared_queues = _compat_cq_event.._compat_destroy_srq: [usize; 7],
    post_srq_recv: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    _of_queue_pairs = _compat_create_qp.._compat_destroy_qp: [usize; 4],
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    _others = post_recv.._compat_async_event: [usize; 6],
});

layout!(whole struct ibv_device_attr {
    _identity = fw_ver..sys_image_guid: [u64; 10],
    max_mr_size: u64,
    _model = page_size_cap..max_qp: [u32; 6],
    max_qp_wr: c_int,
    _capabilities = device_cap_flags: c_uint,
    max_sge: c_int,
    max_sge_rd: c_int,
    _queues = max_cq: c_int,
    max_cqe: c_int,
    _regions = max_mr..max_pd: [c_int; 2],
    max_qp_rd_atom: c_int,
    _other_reads = max_ee_rd_atom..max_res_rd_atom: [c_int; 2],
    max_qp_init_rd_atom: c_int,
    _datagram_reads = max_ee_init_rd_atom: c_int,
    atomic_cap: ibv_atomic_cap::Type,
    _other_objects = max_ee..max_map_per_fmr: [c_int; 11],
    max_srq: c_int,
    max_srq_wr: c_int,
    _last_limits = max_srq_sge..local_ca_ack_delay: [u8; 7],
    phys_port_cnt: u8,
});

// Later headers put an extended speed after the last member. `ibv_query_port`, as a symbol, never writes that far.
layout!(start struct ibv_port_attr {
    state: ibv_port_state::Type,
    _largest_mtu = max_mtu: ibv_mtu::Type,
    active_mtu: ibv_mtu::Type,
    gid_tbl_len: c_int,
    _capabilities = port_cap_flags: u32,
    max_msg_sz: u32,
    _violations = bad_pkey_cntr..qkey_viol_cntr: [u32; 2],
    pkey_tbl_len: u16,
    lid: u16,
    _subnet = sm_lid..init_type_reply: [u8; 7],
    active_width: u8,
    active_speed: u8,
    _physical_state = phys_state: u8,
    link_layer: u8,
    flags: u8,
    _more_capabilities = port_cap_flags2: u16,
});

layout!(whole union ibv_gid {
    raw: [u8; 16],
    _halves = global: [u64; 2],
});

// Asynchronous events.

values!(ibv_event_type: u32 {
    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_PORT_ERR = 10,
    IBV_EVENT_SRQ_ERR = 14,
    IBV_EVENT_QP_LAST_WQE_REACHED = 16,
});

layout!(whole union EventObject = ibv_async_event_element_t {
    cq: *mut ibv_cq,
    qp: *mut ibv_qp,
    srq: *mut ibv_srq,
});

layout!(whole struct ibv_async_event {
    element: EventObject,
    event_type: ibv_event_type::Type,
});

// Registered memory.

flags!(ibv_access_flags {
    IBV_ACCESS_LOCAL_WRITE = 1 << 0,
    IBV_ACCESS_REMOTE_WRITE = 1 << 1,
    IBV_ACCESS_REMOTE_READ = 1 << 2,
    IBV_ACCESS_REMOTE_ATOMIC = 1 << 3,
    IBV_ACCESS_RELAXED_ORDERING = 1 << 20,
});

layout!(start struct ibv_mr {
    _extent = context..length: [usize; 4],
    _handle = handle: u32,
    lkey: u32,
    rkey: u32,
});

layout!(whole struct ibv_sge {
    addr: u64,
    length: u32,
    lkey: u32,
});

// Completions.

values!(ibv_wc_status: u32 {
    IBV_WC_SUCCESS = 0,
    IBV_WC_LOC_LEN_ERR = 1,
    IBV_WC_LOC_PROT_ERR = 4,
    IBV_WC_WR_FLUSH_ERR = 5,
    IBV_WC_REM_INV_REQ_ERR = 9,
    IBV_WC_REM_ACCESS_ERR = 10,
    IBV_WC_REM_OP_ERR = 11,
    IBV_WC_RETRY_EXC_ERR = 12,
});

layout!(start struct ibv_comp_channel {
    context: *mut ibv_context,
    fd: c_int,
});

layout!(start struct ibv_cq {
    context: *mut ibv_context,
});

layout!(whole struct ibv_wc {
    wr_id: u64,
    status: ibv_wc_status::Type,
    _operation = opcode: u32,
    vendor_err: u32,
    byte_len: u32,
    imm_data = imm_data_invalidated_rkey_union: u32,
    qp_num: u32,
    _source = src_qp..dlid_path_bits: [u8; 14],
});

// Shared receive queues.

layout!(start struct ibv_srq {
    context: *mut ibv_context,
});

layout!(whole struct ibv_srq_attr {
    max_wr: u32,
    max_sge: u32,
    srq_limit: u32,
});

layout!(whole struct ibv_srq_init_attr {
    srq_context: *mut c_void,
    attr: ibv_srq_attr,
});

layout!(whole struct ibv_recv_wr {
    wr_id: u64,
    next: *mut ibv_recv_wr,
    sg_list: *mut ibv_sge,
    num_sge: c_int,
});

// Queue pairs.

values!(ibv_qp_type: u32 {
    IBV_QPT_RC = 2,
});

values!(ibv_qp_state: u32 {
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPS_ERR = 6,
});

flags!(ibv_qp_attr_mask {
    IBV_QP_STATE = 1 << 0,
    IBV_QP_ACCESS_FLAGS = 1 << 3,
    IBV_QP_PKEY_INDEX = 1 << 4,
    IBV_QP_PORT = 1 << 5,
    IBV_QP_AV = 1 << 7,
    IBV_QP_PATH_MTU = 1 << 8,
    IBV_QP_TIMEOUT = 1 << 9,
    IBV_QP_RETRY_CNT = 1 << 10,
    IBV_QP_RNR_RETRY = 1 << 11,
    IBV_QP_RQ_PSN = 1 << 12,
    IBV_QP_MAX_QP_RD_ATOMIC = 1 << 13,
    IBV_QP_MIN_RNR_TIMER = 1 << 15,
    IBV_QP_SQ_PSN = 1 << 16,
    IBV_QP_MAX_DEST_RD_ATOMIC = 1 << 17,
    IBV_QP_DEST_QPN = 1 << 20,
});

layout!(start struct ibv_qp {
    context: *mut ibv_context,
    _parts = qp_context..srq: [usize; 5],
    _handle = handle: u32,
    qp_num: u32,
});

layout!(whole struct ibv_qp_cap {
    max_send_wr: u32,
    max_recv_wr: u32,
    max_send_sge: u32,
    max_recv_sge: u32,
    max_inline_data: u32,
});

layout!(whole struct ibv_qp_init_attr {
    qp_context: *mut c_void,
    send_cq: *mut ibv_cq,
    recv_cq: *mut ibv_cq,
    srq: *mut ibv_srq,
    cap: ibv_qp_cap,
    qp_type: ibv_qp_type::Type,
    sq_sig_all: c_int,
});

layout!(whole struct ibv_global_route {
    dgid: ibv_gid,
    flow_label: u32,
    sgid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
});

layout!(whole struct ibv_ah_attr {
    grh: ibv_global_route,
    dlid: u16,
    sl: u8,
    src_path_bits: u8,
    static_rate: u8,
    is_global: u8,
    port_num: u8,
});

layout!(whole struct ibv_qp_attr {
    qp_state: ibv_qp_state::Type,
    _present_state = cur_qp_state: ibv_qp_state::Type,
    path_mtu: ibv_mtu::Type,
    _migration_and_key = path_mig_state..qkey: [u32; 2],
    rq_psn: u32,
    sq_psn: u32,
    dest_qp_num: u32,
    qp_access_flags: c_uint,
    _sizes = cap: ibv_qp_cap,
    ah_attr: ibv_ah_attr,
    _other_path = alt_ah_attr: ibv_ah_attr,
    pkey_index: u16,
    _draining = alt_pkey_index..sq_draining: [u8; 4],
    max_rd_atomic: u8,
    max_dest_rd_atomic: u8,
    min_rnr_timer: u8,
    port_num: u8,
    timeout: u8,
    retry_cnt: u8,
    rnr_retry: u8,
    _other_port = alt_port_num..alt_timeout: [u8; 2],
    _rate = rate_limit: u32,
});

// Work requests.

values!(ibv_wr_opcode: u32 {
    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_SEND_WITH_IMM = 3,
    IBV_WR_RDMA_READ = 4,
    IBV_WR_ATOMIC_CMP_AND_SWP = 5,
    IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
});

flags!(ibv_send_flags {
    IBV_SEND_SIGNALED = 1 << 1,
    IBV_SEND_INLINE = 1 << 3,
});

layout!(whole struct RdmaTarget = rdma_t {
    remote_addr: u64,
    rkey: u32,
});

layout!(whole struct AtomicTarget = atomic_t {
    remote_addr: u64,
    compare_add: u64,
    swap: u64,
    rkey: u32,
});

layout!(whole union RemoteTarget = wr_t {
    rdma: RdmaTarget,
    atomic: AtomicTarget,
});

layout!(whole struct ibv_send_wr {
    wr_id: u64,
    next: *mut ibv_send_wr,
    sg_list: *mut ibv_sge,
    num_sge: c_int,
    opcode: ibv_wr_opcode::Type,
    send_flags: c_uint,
    imm_data = imm_data_invalidated_rkey_union: u32,
    wr: RemoteTarget,
    _of_other_requests = qp_type..bind_mw_tso_union: [u64; 7],
});

// The connection manager.

values!(rdma_port_space: u32 {
    RDMA_PS_TCP = 0x106,
});

values!(rdma_cm_event_type: u32 {
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
});

layout!(start struct rdma_event_channel {
    fd: c_int,
});

layout!(start struct rdma_cm_id {
    verbs: *mut ibv_context,
    channel: *mut rdma_event_channel,
    context: *mut c_void,
    _queue_and_route = qp..route: [u64; 40],
    ps: rdma_port_space::Type,
    port_num: u8,
});

layout!(whole struct rdma_conn_param {
    private_data: *const c_void,
    private_data_len: u8,
    responder_resources: u8,
    initiator_depth: u8,
    flow_control: u8,
    retry_count: u8,
    rnr_retry_count: u8,
    srq: u8,
    qp_num: u32,
});

layout!(start union EventTerms = param_t {
    conn: rdma_conn_param,
});

layout!(start struct rdma_cm_event {
    id: *mut rdma_cm_id,
    listen_id: *mut rdma_cm_id,
    event: rdma_cm_event_type::Type,
    status: c_int,
    param: EventTerms,
});
