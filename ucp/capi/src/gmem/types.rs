//! The constants and structs of the header.
#![allow(dead_code, reason = "some constants are only for C")]

use std::ffi::{c_char, c_int, c_void};

/// Which memory a rank contributes.
#[repr(C)]
pub enum rucx_gmem_memory {
    RUCX_GMEM_HOST = 0,
    /// A GPU's: in the calling thread's CUDA context or, if it has none, on the first device.
    RUCX_GMEM_DEVICE = 1,
}

/// L is private device memory, H private host memory, G either part of the pool and GH its host part.
#[repr(C)]
pub enum rucx_gmem_direction {
    RUCX_GMEM_L2G = 0,
    RUCX_GMEM_G2L = 1,
    RUCX_GMEM_G2H = 2,
    RUCX_GMEM_H2G = 3,
    RUCX_GMEM_L2GH = 4,
    RUCX_GMEM_GH2L = 5,
    RUCX_GMEM_GH2H = 6,
    RUCX_GMEM_H2GH = 7,
    RUCX_GMEM_G2G = 8,
    /// Whichever the addresses say.
    RUCX_GMEM_AUTO = 9,
}

#[repr(C)]
pub enum rucx_gmem_copy_flags {
    /// The copy may go on after the call, even one that fails. Its buffers are in use until rucx_gmem_pool_wait.
    RUCX_GMEM_COPY_ASYNC = 1,
}

/// The ways in which this rank reaches another's memory.
#[repr(C)]
pub enum rucx_gmem_reach {
    RUCX_GMEM_REACH_LOAD_STORE = 1,
    RUCX_GMEM_REACH_RDMA = 2,
    RUCX_GMEM_REACH_MESSAGES = 4,
}

#[repr(C)]
pub enum rucx_gmem_group_flags {
    /// The rank is the one in the parameters. Without this it is the launcher's, or else the lowest that is free.
    RUCX_GMEM_GROUP_RANK_GIVEN = 1,
    /// The rank is the lowest that is free, even under a launcher.
    RUCX_GMEM_GROUP_RANK_FROM_STORE = 2,
    /// No rank serves the store: rucx_gmem_server_start does.
    RUCX_GMEM_GROUP_STANDALONE_STORE = 4,
}

/// Zero it first, and then set struct_size. Later versions only add fields, whose default is zero.
#[repr(C)]
pub struct rucx_gmem_group_params {
    /// sizeof(rucx_gmem_group_params)
    pub struct_size: usize,
    /// tcp://host:port or tcp://[ipv6]:port
    pub url: *const c_char,
    /// Bytes that every rank knows, or NULL for the value of RUCX_GMEM_SECRET.
    /// With neither, the URL must name a loopback address.
    pub secret: *const c_void,
    pub secret_length: usize,
    /// The number of ranks, or 0 for the launcher's.
    pub size: u32,
    pub rank: u32,
    /// For the store, collectives and copies that have stopped moving. 0 stands for two minutes.
    pub timeout_ms: u32,
    /// Of rucx_gmem_group_flags.
    pub flags: u32,
}

#[repr(C)]
pub enum rucx_gmem_pool_flags {
    /// The host share is the start of the shared-memory file host_fd, which the caller may close on return.
    /// The file must not shrink while this rank is a member.
    RUCX_GMEM_POOL_HOST_FD = 1,
}

/// Zero it first, and then set struct_size. Sizes are rounded up to multiples of 2 MiB.
#[repr(C)]
pub struct rucx_gmem_pool_params {
    /// sizeof(rucx_gmem_pool_params)
    pub struct_size: usize,
    /// The bytes that this rank contributes.
    pub host_share: usize,
    pub device_share: usize,
    /// The most that any rank contributes, or 0 for this rank's share. All members must have the same.
    pub host_stride: usize,
    pub device_stride: usize,
    /// Of rucx_gmem_pool_flags.
    pub flags: u32,
    pub host_fd: c_int,
}

/// Runs on a thread of its own, with the rank that called rucx_gmem_exit and its status.
pub type rucx_gmem_exit_handler =
    Option<unsafe extern "C" fn(argument: *mut c_void, rank: u32, status: c_int)>;
