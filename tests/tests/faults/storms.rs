//! Many callers at once, with few descriptors.
