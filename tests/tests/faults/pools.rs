//! Shared memory's pools and heap, beside peers that are stopped or long gone.
