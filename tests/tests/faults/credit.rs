//! Flow control among many peers.
