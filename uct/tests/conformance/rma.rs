//! The contract of `Rma`. Where there is no RDMA device, only the simulated one takes it.

use rucx_ucs::{Result, Status};
use rucx_uct::registration::{Access, Extent, Region};
use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, Pair, copy_of, pairs, pattern};

const LEN: usize = 4096;

/// Registered memory, which is reached only through its span. Fields drop in the order needed.
struct Memory {
    piece: Piece,
    _region: Region,
    _mapping: Mapping,
}

impl Memory {
    fn new(pair: &Pair, bytes: &[u8]) -> Memory {
        let mapping = Mapping::private(LEN, Placement::ANYWHERE).unwrap();
        let (span, extent) = (mapping.span(), Extent::new(mapping.span().start().addr(), LEN));
        // SAFETY: the mapping is ours.
        unsafe { BytesMut::new(span) }.copy_from(Bytes::of(bytes));
        let region = pair.domain.registry().unwrap().register(extent, Access::all()).unwrap();
        Memory {
            piece: Piece { span, keys: region.authorize(extent, Access::all()).unwrap() },
            _region: region,
            _mapping: mapping,
        }
    }

    fn at(&self, offset: usize) -> Target {
        Target { address: self.piece.span.address().offset(offset), key: self.piece.keys.remote }
    }

    fn bytes(&self) -> Vec<u8> {
        copy_of(self.piece.span)
    }
}

fn capable() -> Vec<Pair> {
    pairs(|attr| attr.transfers.is_some())
}

fn rma(pair: &mut Pair) -> (Endpoint, &mut dyn Rma) {
    let end = pair.end(DIALER);
    (end.ep, end.iface().rma().unwrap())
}

fn post(pair: &mut Pair, work: Work<'_>, at: Target, token: u64) -> Result<()> {
    loop {
        let (ep, rma) = rma(pair);
        // SAFETY: every test keeps its memory until the completion.
        match unsafe { rma.post(ep, work, at, TransferToken(token)) }? {
            Posted::Yes => return Ok(()),
            Posted::NoRoom => pair.ends.iter_mut().for_each(|end| end.progress()),
        }
    }
}

fn next_completion(pair: &mut Pair) -> (u64, Result<u64>) {
    loop {
        match rma(pair).1.completed() {
            Some(Completion { token, result }) => return (token.0, result),
            None => pair.ends.iter_mut().for_each(|end| end.progress()),
        }
    }
}

fn run(pair: &mut Pair, work: Work<'_>, at: Target) -> Result<u64> {
    post(pair, work, at, 7).and_then(|()| next_completion(pair).1)
}

#[test]
fn what_is_written_is_read_back_by_either_way() {
    for mut pair in capable() {
        let written = pattern(LEN, 1);
        let [source, remote, sink] = [&written[..], &[], &[]].map(|bytes| Memory::new(&pair, bytes));
        let halves =
            |all: Piece| [all.span.skip(1000), all.span.take(1000)].map(|span| Piece { span, ..all });
        run(&mut pair, Work::Write(&halves(source.piece)), remote.at(0)).unwrap();
        assert!(remote.bytes() == [&written[1000..], &written[..1000]].concat());
        run(&mut pair, Work::Read(&halves(sink.piece)), remote.at(0)).unwrap();
        assert!(sink.bytes() == written);

        let (mut short, mut read) = (*b"abc", [0; 5]);
        post(&mut pair, Work::WriteCopy(&[Span::of(&short), Span::of(b"de")]), remote.at(9), 1).unwrap();
        short.fill(0);
        assert_eq!(next_completion(&mut pair), (1, Ok(0)));
        run(&mut pair, Work::ReadCopy(Span::of_mut(&mut read)), remote.at(9)).unwrap();
        assert_eq!(read, *b"abcde");
    }
}

#[test]
fn atomics_end_in_order_with_their_old_values_and_then_it_is_idle() {
    for mut pair in capable() {
        let remote = Memory::new(&pair, &[]);
        (0..40).for_each(|token| post(&mut pair, Work::FetchAdd(1), remote.at(8), token).unwrap());
        pair.run_until(|pair| {
            let (ep, rma) = rma(pair);
            rma.is_idle(ep)
        });
        let ended = std::iter::from_fn(|| rma(&mut pair).1.completed());
        assert!(ended.map(|it| (it.token.0, it.result)).eq((0..40).map(|token| (token, Ok(token)))));
        let swaps = [(0, 1), (40, 2), (2, 3)].map(|(expected, new)| Work::CompareSwap { expected, new });
        assert_eq!(swaps.map(|swap| run(&mut pair, swap, remote.at(8)).unwrap()), [40, 40, 2]);
    }
}

#[test]
fn work_that_is_refused_at_once_ends_nothing() {
    for mut pair in capable() {
        let (remote, attr) = (Memory::new(&pair, &[]), pair.attr().transfers.unwrap());
        let (pieces, long) = (vec![remote.piece; attr.max_pieces + 1], vec![0; attr.copied.max + 1]);
        for (work, status) in [
            (Work::Write(&pieces), Status::ExceedsLimit),
            (Work::WriteCopy(&[Span::of(&long)]), Status::ExceedsLimit),
            (Work::FetchAdd(1), Status::InvalidParam),
        ] {
            assert_eq!(post(&mut pair, work, remote.at(4), 0).unwrap_err().status(), status);
        }
        assert_eq!(run(&mut pair, Work::FetchAdd(1), remote.at(0)), Ok(0));
    }
}

#[test]
fn a_wrong_key_changes_nothing_and_fails_only_its_own_transfer() {
    for mut pair in capable() {
        let remote = Memory::new(&pair, &[]);
        let wrong = Target { key: remote.at(0).key ^ 0x4000, ..remote.at(0) };
        for (token, at) in [remote.at(8), wrong, remote.at(16)].into_iter().enumerate() {
            post(&mut pair, Work::WriteCopy(&[Span::of(&[1; 8])]), at, token as u64).unwrap();
        }
        post(&mut pair, Work::FetchAdd(1), remote.at(24), 3).unwrap();
        pair.send(&Header::new(0, []), b"after", 5, Method::Inline);
        let ended = [(); 4]
            .map(|()| next_completion(&mut pair))
            .map(|(token, it)| (token, it.map_err(|it| it.status())));
        assert_eq!(ended, [(0, Ok(0)), (1, Err(Status::InvalidAddr)), (2, Ok(0)), (3, Ok(0))]);
        pair.run_until(|pair| pair.has_whole(1));
        assert_eq!(remote.bytes()[..32], [[0; 8], [1; 8], [1; 8], 1_u64.to_ne_bytes()].concat());
        assert_eq!(pair.ends.iter().map(|end| end.closings).sum::<usize>(), 0);
    }
}

#[test]
fn cancelling_or_closing_ends_every_transfer_at_once() {
    for closes in [false, true] {
        for mut pair in capable() {
            let remote = Memory::new(&pair, &[]);
            (0..5).for_each(|token| post(&mut pair, Work::FetchAdd(1), remote.at(0), token).unwrap());
            let ep = pair.end(DIALER).ep;
            if closes {
                pair.end(DIALER).iface().close(ep)
            } else {
                rma(&mut pair).1.cancel(ep)
            }
            assert!(std::iter::from_fn(|| rma(&mut pair).1.completed()).map(|it| it.token.0).eq(0..5));
            assert!(rma(&mut pair).1.is_idle(ep));
        }
    }
}

#[test]
fn catching_up_finds_a_message_that_has_been_delivered() {
    for mut pair in capable() {
        pair.send(&Header::new(0, []), &[], 1, Method::Inline);
        let (ep, sender) = rma(&mut pair);
        while !sender.is_idle(ep) {}
        pair.end(ACCEPTOR).iface().rma().unwrap().catch_up();
        pair.end(ACCEPTOR).progress();
        assert!(pair.has_whole(1));
    }
}
