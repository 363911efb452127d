//! Who is in a communicator. No tag tells that, so it is read from the MPI's own tables.
//!
//! Their layouts are private, and vary with the build. Each is therefore recognised by its contents, and a list is
//! believed only if it has the process itself at the place where the MPI says that it is.

use std::collections::BTreeSet;

use rucx_ucs::identity::Rank;
use rucx_ucs::tree::snapshot::{Communicator, Membership, Mpi, Snapshot};
use rucx_ucs::tree::tags;

use super::space::{Space, int_in, word_in};

const LARGEST: i32 = 1 << 20;

/// Ranks in `MPI_COMM_WORLD`, and the place of the process itself among them.
struct Group {
    members: Vec<i64>,
    own_place: i32,
}

impl Group {
    fn new(size: i32, own_place: i32, member: impl FnMut(i64) -> Option<i64>) -> Option<Group> {
        (size <= LARGEST && (0..size).contains(&own_place)).then_some(())?;
        Some(Group { members: (0..size.into()).map(member).collect::<Option<_>>()?, own_place })
    }

    fn is_credible(&self, Rank(own): Rank) -> bool {
        let distinct: BTreeSet<_> =
            self.members.iter().filter(|rank| (0..LARGEST.into()).contains(*rank)).collect();
        distinct.len() == self.members.len() && self.members[self.own_place as usize] == i64::from(own)
    }
}

/// The communicators on which `snapshot` shows operations open.
pub fn in_use(space: &Space, snapshot: &Snapshot) -> Vec<Membership> {
    let (Some(mpi), Some(own)) = (snapshot.mpi, snapshot.process.rank) else { return Vec::new() };
    let entries =
        snapshot.workers.iter().flat_map(|worker| worker.posted.oldest.iter().chain(&worker.pending.oldest));
    let open = entries.filter_map(|entry| Some(tags::decode(Some(mpi), entry)?.communicator));
    let mut wanted: BTreeSet<_> = open.flat_map(|id| [id, tags::parent(mpi, id)]).collect();
    wanted.remove(&Communicator::WORLD);
    let objects = if mpi == Mpi::Mpich && !wanted.is_empty() { mpich_objects(space) } else { Vec::new() };
    let found = wanted.into_iter().filter_map(|communicator| {
        let context = communicator.0 << 1;
        let group = match mpi {
            Mpi::OpenMpi => open_mpi(space, communicator),
            Mpi::Mpich => objects
                .iter()
                .find_map(|it| mpich_5(space, it, context).or_else(|| mpich_4(space, it, context))),
        };
        let members = group.filter(|group| group.is_credible(own))?.members;
        Some(Membership {
            communicator,
            members: members.into_iter().map(|rank| Rank(rank as u32)).collect(),
        })
    });
    found.collect()
}

/// Open MPI 4 and 5 keep their communicators in an array, by id.
fn open_mpi(space: &Space, Communicator(id): Communicator) -> Option<Group> {
    const PADDED_SIZE: usize = 512;
    // The array's header ends with its length, two more counts, a bitmap and the entries.
    let header_end = space.variable("libmpi", "ompi_mpi_communicators")?.end;
    (i64::from(id) < space.int(header_end - 32)?.into()).then_some(())?;
    let communicator = space.word(space.word(header_end - 8)?.checked_add(8 * u64::from(id))?)?;
    // Every object begins with its class. The local and the remote group are the same, but for an intercommunicator.
    let class = space.variable("libmpi", "ompi_group_t_class")?.start;
    let fields: Vec<_> = (0..PADDED_SIZE as u64)
        .step_by(8)
        .map_while(|at| space.word(communicator.checked_add(at)?))
        .collect();
    let groups = fields.windows(2).find(|pair| space.word(pair[0]) == Some(class))?;
    let group = space.bytes(groups[0], 40).filter(|_| groups[0] == groups[1])?;
    let processes = word_in(&group, 32)?;
    Group::new(int_in(&group, 16)?, int_in(&group, 20)?, |place| {
        // An odd entry is the name of a process that has no object yet.
        match space.word(processes.checked_add(8 * place as u64)?)? {
            name if name & 1 == 1 => Some((name >> 32) as i64),
            object => space.int(object.checked_add(44)?).map(i64::from),
        }
    })
}

/// The bytes of each of MPICH's live communicators, but for the predefined ones. Its allocator of them has no symbol,
/// and is known by pointing at an object that begins with the first handle of that kind.
fn mpich_objects(space: &Space) -> Vec<Vec<u8>> {
    const KIND: i32 = 1;
    const FIRST_HANDLE: u32 = 0x8400_0000;
    const BLOCK: usize = 1024;
    const MOST_BLOCKS: i32 = 4;
    let read = |allocator: &[u8]| {
        // Release 5 has one more count before the kind and the size.
        let at = [36, 40].into_iter().find(|at| int_in(allocator, *at) == Some(KIND))?;
        let size =
            usize::try_from(int_in(allocator, at + 4)?).ok().filter(|size| (256..16384).contains(size))?;
        let (first, count) = (word_in(allocator, 48)?, usize::try_from(int_in(allocator, 56)?).ok()?);
        (count <= BLOCK && space.int(first)? as u32 == FIRST_HANDLE).then_some(())?;
        let mut bytes = space.bytes(first, count * size)?;
        for block in 0..int_in(allocator, 24)?.min(MOST_BLOCKS) {
            let block = space.word(word_in(allocator, 16)?.checked_add(8 * block as u64)?)?;
            bytes.extend(space.bytes(block, BLOCK * size)?);
        }
        let is_referred_to = |object: &&[u8]| int_in(object, 4).is_some_and(|references| references > 0);
        Some(bytes.chunks(size).filter(is_referred_to).map(Vec::from).collect())
    };
    space.data_of("libmpi").find_map(|data| data.windows(64).step_by(8).find_map(read)).unwrap_or_default()
}

/// The communicator points at a group, which has either a list or a first rank and a step.
fn mpich_5(space: &Space, object: &[u8], context: u32) -> Option<Group> {
    ([12, 16].map(|at| int_in(object, at)) == [Some(context as i32); 2]).then_some(())?;
    let (own_place, size) = (int_in(object, 20)?, int_in(object, 24)?);
    let group = space.bytes(word_in(object, 32)?, 40).filter(|group| int_in(group, 8) == Some(size))?;
    let (is_listed, first, step) = (group[16] != 0, word_in(&group, 24)?, word_in(&group, 32)? as i64);
    Group::new(size, own_place, |place| match is_listed {
        true => space.word(first.checked_add(8 * place as u64)?).map(|rank| rank as i64),
        false => (first as i64).checked_add(place.checked_mul(step)?),
    })
}

/// The ids follow a mutex, and the map of ranks is near the end. It is followed by a second, which only an
/// intercommunicator uses.
fn mpich_4(space: &Space, object: &[u8], context: u32) -> Option<Group> {
    const NO_MAP: i32 = 11;
    let ids = (8..160).step_by(4).find(|at| int_in(object, *at) == Some((context << 16 | context) as i32))?;
    let (size, own_place) = (int_in(object, ids + 4)?, int_in(object, ids + 8)?);
    let is_map = |map: &&[u8]| {
        let fields = [0, 4, 8, 40].map(|at| int_in(map, at));
        matches!(fields, [Some(0..10), Some(0), Some(ranks), Some(NO_MAP)] if ranks == size)
    };
    let map = object.windows(44).step_by(8).rfind(is_map)?;
    let [mode, first, step, block] = [0, 12, 16, 20].map(|at| i64::from(int_in(map, at).unwrap_or(0)));
    // The modes come in pairs, which differ only in how they find a rank's address.
    Group::new(size, own_place, |place| match mode / 2 {
        0 => Some(place),
        1 => Some(first + place),
        2 => Some(first + place * step),
        3 => Some(first + place + place.checked_div(block)? * (step - block)),
        _ => space.int(word_in(map, 32)?.checked_add(4 * place as u64)?).map(i64::from),
    })
}
