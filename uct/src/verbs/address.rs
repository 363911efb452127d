//! What the two ends of a connection tell each other.

use rucx_ucs::cost::Bandwidth;
use rucx_ucs::{Result, Status};
use zerocopy::little_endian::{F64, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::abi::ibv_mtu::{IBV_MTU_256, IBV_MTU_4096};
use super::context::QpNumber;
use super::device::Device;
use super::record::Record;
use super::settings::{MAX_WINDOW, MIN_SEGMENT};
use crate::types::{Endpoint, FabricPort, Partition};

/// The most endpoints of one interface: their numbers share 32 bits with [`MAX_WINDOW`] and [`FRAME`].
pub const MAX_ENDPOINTS: u32 = u32::MAX / (2 * FRAME);
const FRAME: u32 = MAX_WINDOW + 1;

/// The contents of an offer.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Address {
    pub gid: [u8; 16],
    bandwidth: F64,
    queue_pair: U32,
    /// Random, so that a late packet for an earlier queue pair of this number is dropped.
    pub first_sequence: U32,
    endpoint: U32,
    pub segment: U32,
    pub window: U32,
    pub lid: U16,
    /// The rdma_cm port that this end is bound to, or 0.
    pub managed_port: U16,
    partition: U16,
    pub mtu: u8,
    pub reads: u8,
    is_roce: u8,
    needs_header: u8,
}

impl Address {
    /// The `lid` is the port's present one, since a subnet manager may give it another after a flap.
    pub fn ours(device: &Device, lid: u16, queue_pair: QpNumber, endpoint: Endpoint) -> Address {
        use std::hash::{BuildHasher, RandomState};
        let (port, tuning) = (&device.port, &device.tuning);
        Address {
            gid: port.gid.octets(),
            bandwidth: port.bandwidth.0.into(),
            queue_pair: queue_pair.0.into(),
            first_sequence: (RandomState::new().hash_one(queue_pair.0) as u32 & 0xff_ffff).into(),
            endpoint: endpoint.0.into(),
            segment: (tuning.segment as u32).into(),
            window: tuning.window.into(),
            lid: lid.into(),
            managed_port: 0.into(),
            partition: port.partition.0.into(),
            mtu: port.mtu as u8,
            reads: tuning.reads,
            is_roce: port.is_roce.into(),
            needs_header: port.needs_header.into(),
        }
    }

    /// Reads a peer's offer, and checks that `self` can reach it.
    pub fn answer(&self, bytes: &[u8]) -> Result<Address> {
        let is_sane = |theirs: &Address| {
            (IBV_MTU_256..=IBV_MTU_4096).contains(&theirs.mtu.into())
                && theirs.segment.get() >= MIN_SEGMENT
                && (1..=MAX_WINDOW).contains(&theirs.window.get())
                && theirs.endpoint.get() <= MAX_ENDPOINTS
                && theirs.bandwidth.get() >= 1.0
                && theirs.reads > 0
        };
        let theirs = Address::read_from_bytes(bytes).ok().filter(is_sane);
        let theirs =
            theirs.ok_or_else(|| Status::InvalidParam.because("the peer's verbs address is malformed"))?;
        self.port().check_match(&theirs.port()).map(|()| theirs)
    }

    /// Whether this end's credits let the peer send `len` bytes, while so many of its segments are `unread`.
    pub fn admits(&self, len: usize, unread: usize) -> bool {
        len == 0 || len <= self.segment.get() as usize && unread < self.window.get() as usize
    }

    /// Offers a queue pair in the place of one that has gone.
    pub fn offer(&self) -> Record {
        Record::Offer(self.as_bytes().to_vec())
    }

    fn port(&self) -> FabricPort {
        FabricPort {
            is_roce: self.is_roce != 0,
            address: self.gid.into(),
            subnet_bits: None,
            partition: (self.managed_port.get() == 0).then_some(Partition(self.partition.get())),
            bandwidth: self.bandwidth(),
        }
    }

    /// Whether packets between the two need a routing header.
    pub fn is_routed_to(&self, theirs: &Address) -> bool {
        (self.needs_header | theirs.needs_header) != 0
            || self.gid[..8] != theirs.gid[..8]
            || theirs.lid.get() == 0
    }

    pub fn queue_pair(&self) -> QpNumber {
        QpNumber(self.queue_pair.get())
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint(self.endpoint.get())
    }

    pub fn bandwidth(&self) -> Bandwidth {
        Bandwidth(self.bandwidth.get())
    }
}

/// What travels with every send, as its immediate data.
#[derive(Clone, Copy)]
pub struct Envelope {
    /// The receiver's endpoint, which spares it a search.
    pub to: Endpoint,
    /// How many more segments the receiver may send back.
    pub credits: u32,
    /// Whether it holds a frame of the bypass, and no messages.
    pub is_frame: bool,
}

impl Envelope {
    #[inline(always)]
    pub fn pack(self) -> u32 {
        (self.to.0 * 2 * FRAME + u32::from(self.is_frame) * FRAME + self.credits).to_be()
    }

    #[inline(always)]
    pub fn unpack(immediate: u32) -> Envelope {
        let bits = u32::from_be(immediate);
        Envelope { to: Endpoint(bits / (2 * FRAME)), credits: bits & MAX_WINDOW, is_frame: bits & FRAME != 0 }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn only_an_empty_send_needs_no_credit() {
        let ours = Address { segment: 100.into(), window: 4.into(), ..Address::new_zeroed() };
        let sends = [(100, 3), (101, 0), (1, 4), (0, 4)];
        assert_eq!(sends.map(|(len, unread)| ours.admits(len, unread)), [true, false, false, true]);
    }
}
