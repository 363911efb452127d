//! What the 64 bits of a tag mean to each MPI.

use std::fmt;

use super::snapshot::{Bits, Communicator, Entry, Mpi};
use crate::identity::Rank;

/// What an MPI matches on. A wildcard is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The communicator.
    pub communicator: Communicator,
    /// The sender's rank in that communicator.
    pub source: Option<Rank>,
    /// The program's tag.
    pub tag: Option<u32>,
    /// Set for the MPI's own traffic, whose tag means nothing to the user.
    pub collective: Option<Collective>,
}

/// What the MPI's own message is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Collective {
    /// A blocking one, such as `MPI_Bcast`. An MPI builds some of its functions from others.
    Blocking(&'static str),
    /// One that does not block, or a rare one.
    Other,
}

#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    width: u32,
}

impl Field {
    const fn bits(shift: u32, width: u32) -> Field {
        Field { shift, width }
    }

    fn of(self, word: u64) -> u32 {
        (word >> self.shift & ((1 << self.width) - 1)) as u32
    }

    fn is_compared(self, mask: u64) -> bool {
        self.of(!mask) == 0
    }
}

struct Layout {
    context: Field,
    source: Field,
    tag: Field,
    collective: Field,
    /// The blocking collectives, by the value of the field `tag`.
    name: fn(u32) -> Option<&'static str>,
}

/// Context (16), source (16), tag (32). The lowest bit of the context marks collectives, and the
/// tag's top bits carry error flags. MPICH 4 and 5 agree, unless built with other `--with-ch4-ucx-rankbits`.
const MPICH: Layout = Layout {
    context: Field::bits(49, 15),
    collective: Field::bits(48, 1),
    source: Field::bits(32, 16),
    tag: Field::bits(0, 29),
    name: |tag| {
        Some(match tag {
            1 => "MPI_Barrier",
            2 => "MPI_Bcast",
            3 => "MPI_Gather",
            4 => "MPI_Gatherv",
            5 => "MPI_Scatter",
            6 => "MPI_Scatterv",
            7 => "MPI_Allgather",
            8 => "MPI_Allgatherv",
            9 => "MPI_Alltoall",
            10 => "MPI_Alltoallv",
            11 => "MPI_Reduce",
            14 => "MPI_Allreduce",
            17 => "MPI_Reduce_scatter",
            20 => "MPI_Scan",
            24 => "MPI_Exscan",
            25 => "MPI_Alltoallw",
            28 => "MPI_Reduce_scatter_block",
            _ => return None,
        })
    },
};

/// Tag (24), source (20), context (20), in Open MPI 4 and 5. Collectives have negative tags.
const OPEN_MPI: Layout = Layout {
    collective: Field::bits(63, 1),
    tag: Field::bits(40, 23),
    source: Field::bits(20, 20),
    context: Field::bits(0, 20),
    name: |tag| {
        Some(match tag as i32 - (1 << 23) {
            -10 => "MPI_Allgather",
            -11 => "MPI_Allgatherv",
            -12 => "MPI_Allreduce",
            -13 => "MPI_Alltoall",
            -14 => "MPI_Alltoallv",
            -15 => "MPI_Alltoallw",
            -16 => "MPI_Barrier",
            -17 => "MPI_Bcast",
            -18 => "MPI_Exscan",
            -19 => "MPI_Gather",
            -20 => "MPI_Gatherv",
            -21 => "MPI_Reduce",
            -22 => "MPI_Reduce_scatter",
            -23 => "MPI_Reduce_scatter_block",
            -24 => "MPI_Scan",
            -25 => "MPI_Scatter",
            -26 => "MPI_Scatterv",
            _ => return None,
        })
    },
};

impl Envelope {
    /// `None` if the mask is not one that the MPI would use.
    pub fn decode(mpi: Mpi, Bits(word): Bits, mask: Option<Bits>) -> Option<Envelope> {
        let layout = match mpi {
            Mpi::Mpich => MPICH,
            Mpi::OpenMpi => OPEN_MPI,
        };
        let Bits(mask) = mask.unwrap_or(Bits(u64::MAX));
        let source = layout.source.is_compared(mask);
        if !layout.context.is_compared(mask) || !(source || layout.source.of(mask) == 0) {
            return None;
        }
        let tag = layout.tag.of(word);
        Some(Envelope {
            communicator: Communicator(layout.context.of(word)),
            source: source.then(|| Rank(layout.source.of(word))),
            // MPICH clears only some of the field for MPI_ANY_TAG.
            tag: layout.tag.is_compared(mask).then_some(tag),
            collective: (layout.collective.of(word) != 0)
                .then(|| (layout.name)(tag).map_or(Collective::Other, Collective::Blocking)),
        })
    }
}

/// `None` if the entry has no tag, or a raw one.
pub fn decode(mpi: Option<Mpi>, entry: &Entry) -> Option<Envelope> {
    Envelope::decode(mpi?, entry.tag?, entry.mask)
}

/// The communicator that the program knows. MPICH runs parts of a collective on others, which it derives from that:
/// one for each host, and one of the hosts' leaders.
pub fn parent(mpi: Mpi, communicator: Communicator) -> Communicator {
    if mpi == Mpi::Mpich { Communicator(communicator.0 & !0b11) } else { communicator }
}

/// `tag 7, MPI_COMM_WORLD`, or `raw tag 0x...`.
pub fn describe(mpi: Option<Mpi>, entry: &Entry) -> Option<String> {
    Some(match (decode(mpi, entry), entry.tag?, entry.mask) {
        (Some(envelope), ..) => envelope.to_string(),
        (None, tag, Some(mask)) => format!("raw tag {tag}, mask {mask}"),
        (None, tag, None) => format!("raw tag {tag}"),
    })
}

impl fmt::Display for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.collective, self.tag) {
            (Some(Collective::Blocking(name)), _) => write!(f, "{name} on ")?,
            (Some(Collective::Other), _) => f.write_str("a collective on ")?,
            (None, Some(tag)) => write!(f, "tag {tag}, ")?,
            (None, None) => f.write_str("any tag, ")?,
        }
        write!(f, "{}", self.communicator)?;
        match self.source.filter(|_| self.communicator != Communicator::WORLD) {
            Some(Rank(source)) => write!(f, ", source {source} in it"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(tag: u64, mask: u64) -> Entry {
        Entry { tag: Some(Bits(tag)), mask: Some(Bits(mask)), ..Entry::default() }
    }

    #[test]
    fn each_layout_is_read() {
        use Mpi::{Mpich, OpenMpi};
        for (mpi, tag, mask, source, text) in [
            (Mpich, 0x0000_0003_0000_0007, 0xffff_ffff_9fff_ffff, Some(3), "tag 7, MPI_COMM_WORLD"),
            (Mpich, 0x0000_0000_0000_0000, 0xffff_0000_9fff_ffe3, None, "any tag, MPI_COMM_WORLD"),
            (Mpich, 0x0001_0002_0000_0001, u64::MAX, Some(2), "MPI_Barrier on MPI_COMM_WORLD"),
            (Mpich, 0x0001_0002_2000_000e, u64::MAX, Some(2), "MPI_Allreduce on MPI_COMM_WORLD"),
            (Mpich, 0x0001_0002_0000_0120, u64::MAX, Some(2), "a collective on MPI_COMM_WORLD"),
            (Mpich, 0x0030_0001_0000_0009, u64::MAX, Some(1), "tag 9, communicator 0x18, source 1 in it"),
            (OpenMpi, 0x0000_0700_0030_0000, u64::MAX, Some(3), "tag 7, MPI_COMM_WORLD"),
            (OpenMpi, 0x0000_00ff_fff0_0003, 0x8000_0000_000f_ffff, None, "any tag, communicator 0x3"),
            (OpenMpi, 0xffff_f000_0010_0000, u64::MAX, Some(1), "MPI_Barrier on MPI_COMM_WORLD"),
            (
                OpenMpi,
                0xffff_ef00_0010_0003,
                u64::MAX,
                Some(1),
                "MPI_Bcast on communicator 0x3, source 1 in it",
            ),
            (OpenMpi, 0xffff_d000_0010_0000, u64::MAX, Some(1), "a collective on MPI_COMM_WORLD"),
        ] {
            let envelope = decode(Some(mpi), &entry(tag, mask)).unwrap();
            assert_eq!((envelope.source, envelope.to_string()), (source.map(Rank), text.into()));
        }
    }

    #[test]
    fn anything_else_is_raw() {
        let raw = Some("raw tag 0x0000000000000007, mask 0x00000000000000ff".into());
        assert_eq!(describe(None, &entry(7, 0xff)), raw);
        assert_eq!(describe(Some(Mpi::Mpich), &entry(7, 0xff)), raw);
    }
}
