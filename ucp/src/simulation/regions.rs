//! That a region's registrations serve the transfers of its own memory, and end with it.
#![allow(unsafe_code)]

use std::time::Instant;

use rucx_uct::registration::{Access as Use, Class, DeviceKeys, Extent};
use rucx_uct::sim::{Network, Spec};
use rucx_uct::{Placement, Span};

use super::setup::Setup;
use super::worker::Worker;
use crate::access::Access;
use crate::datatype::{Buffer, Data, extent};
use crate::memory::{Pin, Region, RemoteKey};
use crate::types::IfaceId;

const LEN: usize = 64 << 10;
const DEVICE: IfaceId = IfaceId(0);

struct Owner(Worker, Network);

impl Owner {
    fn new(caches: bool) -> Owner {
        let (network, setup) = (Network::default(), Setup::new([Spec { caches, ..Spec::verbs() }]));
        Owner(Worker::new(0, &setup, &network, Instant::now()), network)
    }

    fn map(&self, memory: &mut [u8]) -> Region {
        // SAFETY: each test drops its region first.
        unsafe { Region::new(&self.0.state.cx.memory, Span::of_mut(memory), Access::all(), None) }.unwrap()
    }

    fn allocate(&self) -> Region {
        Region::allocate(&self.0.state.cx.memory, LEN, Placement::ANYWHERE, Access::all()).unwrap()
    }

    /// The read-only pins and the writable ones.
    fn in_use(&self) -> [usize; 2] {
        let registry = self.0.state.cx.registrations.of(DEVICE).unwrap();
        [Class::ReadOnly, Class::ReadWrite].map(|class| registry.counters(class).in_use)
    }

    fn pin(&self, data: Data<'_>, access: Use) -> (DeviceKeys, Pin) {
        // SAFETY: nothing is read or written.
        let buffer = unsafe { Buffer::sink(data) }.unwrap();
        let (piece, pin) = self.0.state.cx.registrations.pin(DEVICE, &buffer, buffer.len(), access).unwrap();
        (piece.keys, pin)
    }

    /// Uses several parts of a region in every way, and says how many pins there have then been.
    fn pins_after_using(&self, region: &Region, with_handle: bool) -> usize {
        for part in (0..4).map(|index| region.span().skip(index * LEN / 4).take(LEN / 4)) {
            for access in [Use::READ, Use::WRITE, Use::REMOTE_READ] {
                let data = if with_handle {
                    Data::Registered(part, region.memh().unwrap())
                } else {
                    Data::Bytes(part)
                };
                self.pin(data, access);
            }
        }
        self.1.pins("verbs").calls
    }
}

#[test]
fn a_region_is_pinned_for_peers_that_read_messages_and_for_buffers_that_only_lie_in_it() {
    let (owner, mut memory) = (Owner::new(true), vec![0; LEN]);
    let region = owner.map(&mut memory);
    assert_eq!(owner.pins_after_using(&region, true), 2);
    assert_eq!(owner.pins_after_using(&region, false), 3);
    let _kept_by_a_posted_receive = region.memh().cloned();
    drop(region);
    assert_eq!(owner.0.pins_in_use(), 0);
}

#[test]
fn a_pin_that_cannot_be_watched_serves_only_buffers_that_come_with_their_handle() {
    let (owner, mut memory) = (Owner::new(false), vec![0; LEN]);
    let region = owner.map(&mut memory);
    assert_eq!([(); 2].map(|()| owner.pins_after_using(&region, true)), [2, 2]);
    let (keys, _) = owner.pin(Data::Bytes(region.span()), Use::REMOTE_READ);
    assert_eq!(keys.remote, 3);
    assert_eq!(owner.pins_after_using(&region, false), 3 + 12);
    assert_eq!(owner.0.pins_in_use(), 2);
    let _kept_by_a_posted_receive = region.memh().cloned();
    drop(region);
    assert_eq!(owner.0.pins_in_use(), 0);
}

#[test]
fn no_transfer_keeps_a_packed_key_alive_and_a_send_keeps_its_own() {
    for (is_allocated, access) in
        [false, true].into_iter().flat_map(|it| [(it, Use::REMOTE_READ), (it, Use::READ)])
    {
        let (owner, mut memory) = (Owner::new(true), vec![0; LEN]);
        let region = if is_allocated { owner.allocate() } else { owner.map(&mut memory) };
        region.packed_key();
        let _in_use = owner.pin(Data::Registered(region.span(), region.memh().unwrap()), access);
        drop(region);
        assert_eq!(owner.in_use(), [usize::from(access == Use::REMOTE_READ), 0], "{is_allocated}, {access}");
    }
}

#[test]
fn a_send_keeps_the_pin_of_allocated_memory_only_if_no_peer_can_have_its_key() {
    for is_packed in [false, true] {
        let owner = Owner::new(true);
        let region = owner.allocate();
        let _in_use = owner.pin(Data::Bytes(region.span()), Use::REMOTE_READ);
        if is_packed {
            region.counted_key().unwrap();
        }
        drop(region);
        assert_eq!(owner.in_use(), [0, usize::from(!is_packed)]);
    }
}

#[test]
fn a_refusal_ends_the_pins_that_neither_a_peer_nor_a_transfer_needs() {
    let (owner, mut memory) = (Owner::new(true), vec![0; LEN]);
    let region = owner.map(&mut memory);
    owner.pin(Data::Bytes(region.span()), Use::READ);
    let _in_use = owner.pin(Data::Bytes(region.span()), Use::REMOTE_READ);
    assert_eq!(owner.in_use(), [1, 2]);
    owner.1.refuse_pins("verbs", true);
    let registry = owner.0.state.cx.registrations.of(DEVICE).unwrap();
    assert!(registry.register(Extent::new(4096, 1), Use::READ).is_err());
    assert_eq!((owner.in_use(), registry.counters(Class::ReadWrite).stale), ([1, 1], 0));
}

#[test]
fn allocated_memory_is_pinned_once_with_or_without_its_handle() {
    let owner = Owner::new(false);
    let region = owner.allocate();
    assert_eq!([true, false].map(|with_handle| owner.pins_after_using(&region, with_handle)), [1, 1]);
}

#[test]
fn a_transfer_that_outlasts_a_region_does_not_keep_its_key_alive() {
    let (owner, mut memory) = (Owner::new(true), vec![0; LEN]);
    let region = owner.map(&mut memory);
    let published = RemoteKey::unpack(&region.packed_key()).unwrap().device_key("sim/verbs").unwrap();
    let (keys, _in_use) = owner.pin(Data::Bytes(region.span()), Use::WRITE);
    drop(region);
    let registry = owner.0.state.cx.registrations.of(DEVICE).unwrap();
    assert!(keys.remote != published && registry.counters(Class::ReadWrite).in_use == 0);
}

#[test]
fn memory_that_was_replaced_under_its_region_is_pinned_anew() {
    let (owner, mut memory) = (Owner::new(true), vec![0; LEN]);
    let region = owner.map(&mut memory);
    let keys = || owner.pin(Data::Bytes(region.span()), Use::WRITE).0;
    let before = keys();
    assert_eq!(keys(), before);
    owner.0.state.cx.registrations.of(DEVICE).unwrap().forget(extent(region.span()));
    assert_ne!(keys(), before);
}
