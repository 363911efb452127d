//! Thread modes as types, so that the compiler holds a program to the mode it chose.

use std::rc::Rc;
use std::sync::Arc;

use super::driver::{Driver, Sharing};
use crate::raw::ThreadMode;

/// Which threads may use a [`Worker`](crate::Worker) and what is made from it:
/// [`Single`], [`Serialized`] or [`Multi`].
pub trait Mode: Sharing + 'static {}

/// The worker, its endpoints and its requests stay on the thread that made them, and take no lock.
///
/// ```compile_fail,E0277
/// let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
/// std::thread::spawn(move || worker.progress());
/// ```
///
/// ```compile_fail,E0277
/// let worker = rucx_ucp::Context::new().unwrap().worker().unwrap();
/// let request = worker.recv(rucx_ucp::Tag(1), vec![0u8; 8]);
/// std::thread::spawn(move || request.wait());
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Single;

/// As [`Single`], but the worker and its endpoints can move to another thread together, in a
/// [`Parcel`](crate::Parcel).
///
/// ```compile_fail,E0277
/// use rucx_ucp::{Context, Serialized};
/// let worker = Context::new().unwrap().worker_with(Serialized, "mover").unwrap();
/// let endpoint = worker.connect(worker.address()).unwrap();
/// std::thread::spawn(move || drop(endpoint));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Serialized;

/// The worker, its endpoints and its requests are `Send` and `Sync`. Each call takes the worker's mutex.
#[derive(Clone, Copy, Debug)]
pub struct Multi;

impl Mode for Single {}
impl Sharing for Single {
    type Handle = Rc<Driver>;
    const THREAD_MODE: ThreadMode = ThreadMode::Single;
}

impl Mode for Serialized {}
impl Sharing for Serialized {
    type Handle = Rc<Driver>;
    const THREAD_MODE: ThreadMode = ThreadMode::Serialized;
}

impl Mode for Multi {}
impl Sharing for Multi {
    type Handle = Arc<Driver>;
    const THREAD_MODE: ThreadMode = ThreadMode::Multi;
}
