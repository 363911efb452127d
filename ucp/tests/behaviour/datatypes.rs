//! Contiguous, scattered and packed data, in every pairing.

use rucx_ucp::{Access, AmId, Pack, Packed, Pieces, RemoteKey, Result, Sink, Source, Status, Tag, Unpack};

use crate::over_each_transport;
use crate::support::{LARGE, Pair, Transport, assert_same, pattern, status};

over_each_transport! {
    tagged_messages_in_every_pairing,
    active_messages_in_every_pairing,
    streams_in_every_pairing,
    put_and_get_in_every_pairing,
    scattered_and_packed_receives_are_truncated,
    a_faulty_datatype_fails_its_own_operation_only,
    a_stream_outlasts_a_faulty_datatype_unless_bytes_have_left,
}

/// Packs in short, uneven steps, and insists on order.
struct Steps {
    bytes: Vec<u8>,
    done: usize,
}

impl Pack for Steps {
    fn packed_size(&self) -> usize {
        self.bytes.len()
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        assert_eq!(offset, self.done);
        let step = into.len().min(3001);
        into[..step].copy_from_slice(&self.bytes[offset..][..step]);
        self.done += step;
        Ok(step)
    }
}

impl Unpack for Steps {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        assert_eq!(offset, self.done);
        self.bytes[offset..][..from.len()].copy_from_slice(from);
        self.done += from.len();
        Ok(())
    }
}

trait Datatype: Source + Sink {
    fn holding(bytes: Vec<u8>) -> Self;
    fn contents(self) -> Vec<u8>;
}

impl Datatype for Vec<u8> {
    fn holding(bytes: Vec<u8>) -> Self {
        bytes
    }

    fn contents(self) -> Vec<u8> {
        self
    }
}

/// Cut at places that depend on the bytes, with empty pieces among them, and sometimes into very many.
impl Datatype for Pieces<Vec<u8>> {
    fn holding(bytes: Vec<u8>) -> Self {
        let mut random =
            fastrand::Rng::with_seed(bytes.len() as u64 + u64::from(*bytes.first().unwrap_or(&0)));
        let count = [0, 2, 20, 1500][random.usize(..4)];
        let mut cuts: Vec<_> = (0..count).map(|_| random.usize(..=bytes.len())).collect();
        cuts.extend([0, 0, bytes.len()]);
        cuts.sort();
        Pieces(cuts.windows(2).map(|cut| bytes[cut[0]..cut[1]].to_vec()).collect())
    }

    fn contents(self) -> Vec<u8> {
        self.0.concat()
    }
}

impl Datatype for Packed<Steps> {
    fn holding(bytes: Vec<u8>) -> Self {
        Packed::new(Steps { bytes, done: 0 })
    }

    fn contents(self) -> Vec<u8> {
        self.into_inner().bytes
    }
}

macro_rules! every_pairing {
    ($transport:ident, $exchange:ident) => {
        let pair = Pair::new($transport);
        for size in pair.sizes() {
            every_pairing!(pair, size, $exchange, Vec<u8>, Pieces<Vec<u8>>, Packed<Steps>);
        }
    };
    ($pair:ident, $size:ident, $exchange:ident, $($from:ty),*) => {$(
        check::<$from, Vec<u8>>(&$pair, $size, $exchange);
        check::<$from, Pieces<Vec<u8>>>(&$pair, $size, $exchange);
        check::<$from, Packed<Steps>>(&$pair, $size, $exchange);
    )*};
}

fn check<F: Datatype, T: Datatype>(pair: &Pair, size: usize, exchange: fn(&Pair, F, T, usize) -> T) {
    println!("{size} bytes, {}", std::any::type_name::<(F, T)>());
    let data = pattern(size as u64, size);
    assert_same(&exchange(pair, F::holding(data.clone()), T::holding(vec![0; size]), size).contents(), &data);
}

fn tagged_messages_in_every_pairing(transport: Transport) {
    fn exchange<F: Source, T: Sink>(pair: &Pair, from: F, into: T, size: usize) -> T {
        let send = pair.to_b.send(Tag(1), from);
        if size.is_multiple_of(2) {
            pair.until(|| pair.b.probe(Tag(1)).now());
        }
        let (envelope, into) = pair.finish(pair.b.recv(Tag(1), into)).unwrap();
        assert_eq!(envelope.length, size);
        pair.finish(send).unwrap();
        into
    }
    every_pairing!(transport, exchange);
}

fn active_messages_in_every_pairing(transport: Transport) {
    fn exchange<F: Source, T: Sink>(pair: &Pair, from: F, into: T, size: usize) -> T {
        let send = pair.to_b.send_am(AmId(1), b"header", from);
        let mut message = pair.until(|| pair.b.next_am(AmId(1)).now());
        let (length, into) = pair.finish(message.fetch(into)).unwrap();
        assert_eq!((message.header(), length), (&b"header"[..], size));
        pair.finish(send).unwrap();
        into
    }
    every_pairing!(transport, exchange);
}

fn streams_in_every_pairing(transport: Transport) {
    fn exchange<F: Source, T: Sink>(pair: &Pair, from: F, into: T, size: usize) -> T {
        let send = pair.to_b.stream_send(from);
        let (length, into) = pair.finish(pair.to_a().stream_recv_exact(into)).unwrap();
        assert_eq!(length, size);
        pair.finish(send).unwrap();
        into
    }
    every_pairing!(transport, exchange);
}

fn put_and_get_in_every_pairing(transport: Transport) {
    fn exchange<F: Source, T: Sink>(pair: &Pair, from: F, into: T, size: usize) -> T {
        let region = match size % 2 {
            0 => pair.b.context().allocate(size + 3, Access::all()).unwrap(),
            _ => pair.b.context().register(vec![0; size + 3], Access::all()).unwrap(),
        };
        let key = RemoteKey::unpack(&region.packed_key()).unwrap();
        pair.finish(pair.to_b.put(&key, 3, from)).unwrap();
        pair.finish(pair.to_b.flush()).unwrap();
        pair.finish(pair.to_b.get(&key, 3, into)).unwrap()
    }
    every_pairing!(transport, exchange);
}

fn scattered_and_packed_receives_are_truncated(transport: Transport) {
    fn truncate<T: Datatype>(pair: &Pair, size: usize) {
        let send = pair.to_b.send(Tag(1), pattern(1, size));
        let failed = pair.finish(pair.b.recv(Tag(1), T::holding(vec![0; size / 2]))).err().unwrap();
        assert_eq!(failed.truncated.map(|whole| whole.length), Some(size), "{}", failed.error);
        pair.finish(send).unwrap();
    }
    let pair = Pair::new(transport);
    for size in pair.sizes().into_iter().filter(|&size| size > 0) {
        truncate::<Pieces<Vec<u8>>>(&pair, size);
        truncate::<Packed<Steps>>(&pair, size);
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Error,
    Panic,
    Stall,
}

/// Goes wrong half way.
#[derive(Debug)]
struct Faulty(Fault, usize);

impl Faulty {
    fn step(&self, offset: usize, len: usize) -> Result<usize> {
        match self.0 {
            _ if offset + len <= self.1 / 2 => Ok(len),
            Fault::Error => Err(Status::Io.because("the disk is on fire")),
            Fault::Panic => std::panic::resume_unwind(Box::new(())),
            Fault::Stall => Ok(0),
        }
    }
}

impl Pack for Faulty {
    fn packed_size(&self) -> usize {
        self.1
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        self.step(offset, into.len())
    }
}

impl Unpack for Faulty {
    fn capacity(&self) -> usize {
        self.1
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.step(offset, from.len()).map(drop)
    }
}

fn a_faulty_datatype_fails_its_own_operation_only(transport: Transport) {
    let pair = Pair::new(transport);
    let faults = [
        (Fault::Error, Status::Io),
        (Fault::Panic, Status::InvalidParam),
        (Fault::Stall, Status::InvalidParam),
    ];
    for size in [8, 5000, 70_001, LARGE] {
        for (fault, expected) in faults {
            let mut receive = pair.b.recv(Tag(1), vec![0u8; size]);
            assert_eq!(
                status(pair.finish(pair.to_b.send(Tag(1), Packed::new(Faulty(fault, size))))),
                expected
            );
            pair.settle();
            receive.cancel();
            assert!(pair.finish(receive).is_err(), "{size} bytes that were never packed arrived");
        }
        for &(fault, expected) in &faults[..2] {
            let send = pair.to_b.send(Tag(1), pattern(1, size));
            assert_eq!(status(pair.finish(pair.b.recv(Tag(1), Packed::new(Faulty(fault, size))))), expected);
            // It has to end, and may end either way.
            drop(pair.finish(send));
            pair.settle();
        }
    }
}

fn a_stream_outlasts_a_faulty_datatype_unless_bytes_have_left(transport: Transport) {
    /// Long enough to be packed in pieces, and fails from this offset on.
    #[derive(Debug)]
    struct FailsAt(usize);

    impl Pack for FailsAt {
        fn packed_size(&self) -> usize {
            LARGE
        }

        fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
            into.fill(1);
            if offset < self.0 { Ok(into.len()) } else { Err(Status::Io.into()) }
        }
    }

    let pair = Pair::new(transport);
    let to_a = pair.to_a();
    assert_eq!(status(pair.finish(pair.to_b.stream_send(Packed::new(FailsAt(0))))), Status::Io);
    pair.finish(pair.to_b.stream_send("next")).unwrap();
    assert_eq!(pair.finish(to_a.stream_recv_exact(vec![0u8; 4])).unwrap().1, b"next");

    let read = to_a.stream_recv_exact(vec![0u8; LARGE]);
    assert_eq!(status(pair.finish(pair.to_b.stream_send(Packed::new(FailsAt(LARGE / 2))))), Status::Io);
    assert_eq!(status(pair.finish(read)), Status::ConnectionReset);

    // Nobody hears that a dropped send has failed, so its stream ends, behind what was sent before.
    let pair = Pair::new(transport);
    let (to_a, earlier) = (pair.to_a(), pair.to_b.stream_send(pattern(1, LARGE)));
    drop(pair.to_b.stream_send(Packed::new(FailsAt(0))));
    assert_same(&pair.finish(to_a.stream_recv_exact(vec![0u8; LARGE])).unwrap().1, &pattern(1, LARGE));
    assert_eq!(status(pair.finish(to_a.stream_recv_exact(vec![0u8; 1]))), Status::ConnectionReset);
    assert_eq!(status(pair.finish(pair.to_b.stream_send("past the gap"))), Status::ConnectionReset);
    pair.finish(earlier).unwrap();
    assert_eq!(status(pair.finish(pair.to_b.flush())), Status::Io);
}
