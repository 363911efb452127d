//! The installed rucx on devices that Soft-RoCE does not resemble: two ranks on two hosts, with the stand-in for
//! libibverbs in `tests/verbs`. Its first comment lists the words that describe a device.

#[path = "../common/confine.rs"]
#[allow(dead_code, reason = "few of these tests confine a process")]
mod confine;
#[path = "../common/congestion.rs"]
mod congestion;

mod beside;
mod devices;
mod failover;
mod fallback;
mod flaps;
mod locality;
mod once;
mod outages;
mod reach;
mod registration;
mod renewal;
mod rig;
