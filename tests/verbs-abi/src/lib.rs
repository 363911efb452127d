//! Holds the declarations in `uct/src/verbs/abi` to those that `rdma-sys` generates from the installed headers.
//!
//! The files are read a second time here, with macros that turn each line into a check.
#![cfg(test)]

#[allow(dead_code)]
#[path = "../../../uct/src/verbs/abi/mod.rs"]
mod ours;

use std::alloc::Layout;
use std::mem::offset_of;
use std::ops::Range;

/// The bytes that a member takes up in its structure.
macro_rules! bytes {
    ($structure:ty, $member:ident) => {{
        #[allow(unsafe_code, unused_unsafe)]
        // SAFETY: the closure is never called. Only its type is used.
        let size = size_of_result(|whole: &$structure| unsafe { &whole.$member });
        offset_of!($structure, $member)..offset_of!($structure, $member) + size
    }};
}

fn size_of_result<S, M>(_: fn(&S) -> &M) -> usize {
    size_of::<M>()
}

/// The same in the reference, for a field as `layout!` names it.
macro_rules! their_bytes {
    ($structure:ty, $field:ident) => {
        bytes!($structure, $field)
    };
    ($structure:ty, $field:ident, $other:ident) => {
        bytes!($structure, $other)
    };
    ($structure:ty, $field:ident, $first:ident, $last:ident) => {
        bytes!($structure, $first).start..bytes!($structure, $last).end
    };
}

/// The last member of a `start` may end early, being itself only a start.
#[track_caller]
fn check_member(member: &str, ours: Range<usize>, theirs: Range<usize>, may_end_early: bool) {
    let ends_well = ours.end == theirs.end || may_end_early && ours.end < theirs.end;
    assert!(ours.start == theirs.start && ends_well, "{member} is at {ours:?}, not {theirs:?}");
}

/// These have no layout to check.
macro_rules! opaque {
    ($($name:ident),*) => {};
}

macro_rules! values {
    ($name:ident: $integer:ty { $($constant:ident = $value:expr,)* }) => {
        #[test]
        fn $name() {$(
            let theirs = rdma_sys::$name::$constant;
            assert_eq!(size_of::<ours::$name::Type>(), size_of_val(&theirs));
            assert_eq!(i64::from(ours::$name::$constant), theirs as i64, stringify!($constant));
        )*}
    };
}

macro_rules! flags {
    ($name:ident { $($flag:ident = $value:expr,)* }) => {
        #[test]
        fn $name() {
            $(assert_eq!(ours::$name::$flag.bits(), rdma_sys::$name::$flag.0, stringify!($flag));)*
        }
    };
}

macro_rules! layout {
    ($extent:ident $kind:tt $name:ident { $($fields:tt)* }) => {
        layout!($extent $kind $name = $name { $($fields)* });
    };
    ($extent:ident $kind:tt $name:ident = $reference:ident {
        $($field:ident $(= $first:ident $(..$last:ident)?)?: $type:ty,)*
    }) => {
        #[test]
        fn $reference() {
            let (ours, theirs) = (Layout::new::<ours::$name>(), Layout::new::<rdma_sys::$reference>());
            let is_start = matches!(stringify!($extent), "start");
            assert!(ours == theirs || is_start && ours.size() <= theirs.size(), "{ours:?}, not {theirs:?}");
            $(
                let member = bytes!(ours::$name, $field);
                let may_end_early = is_start && member.end == ours.size();
                let theirs = their_bytes!(rdma_sys::$reference, $field $(, $first $(, $last)?)?);
                check_member(stringify!($field), member, theirs, may_end_early);
            )*
        }
    };
}

include!("../../../uct/src/verbs/abi/types.rs");

/// Here the names of types are the reference's, so a wrong signature does not compile.
mod signatures {
    use std::ffi::{c_char, c_int, c_uint, c_void};

    use libc::sockaddr;
    use rdma_sys::*;

    /// The reference has an enum for this one, and a module of constants for the others.
    mod ibv_event_type {
        pub type Type = rdma_sys::ibv_event_type;
    }

    macro_rules! library {
        ($table:ident, $file:literal, $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
            $(const _: unsafe extern "C" fn($($argument),*) $(-> $result)? = $name;)*
        };
    }

    include!("../../../uct/src/verbs/abi/functions.rs");
}
