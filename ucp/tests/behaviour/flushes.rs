//! What a flush and a close promise.
