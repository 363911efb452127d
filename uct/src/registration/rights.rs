//! What a region may be used for, and what it is called.

use std::fmt;

use rucx_ucs::rcache::Class;

/// The most buffers that one region is made from.
pub const MAX_BUFFERS: usize = 1;

bitflags::bitflags! {
    /// What a region may be used for.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Access: u32 {
        /// The source of a message.
        const SEND = 1 << 0;
        /// The destination of a message.
        const RECV = 1 << 1;
        /// The destination of a get from a peer.
        const READ = 1 << 2;
        /// The source of a put to a peer.
        const WRITE = 1 << 3;
        /// What a peer gets from.
        const REMOTE_READ = 1 << 4;
        /// What a peer puts to, or applies atomics to.
        const REMOTE_WRITE = 1 << 5;
    }
}

impl Access {
    /// Whether these rights let the device write the memory.
    #[inline]
    pub fn class(self) -> Class {
        if self.intersects(Access::RECV | Access::READ | Access::REMOTE_WRITE) {
            Class::ReadWrite
        } else {
            Class::ReadOnly
        }
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// The name of a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub u64);

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
