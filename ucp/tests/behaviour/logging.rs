//! A program's own subscriber.
