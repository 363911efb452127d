//! What waits for a worker's owner, beside completions.

use rucx_ucs::Error;

use crate::access::RemoteAccess;
use crate::datatype::{HeapBuf, InlineBytes};
use crate::types::{AmId, ConnId, EndpointId, RequestId};
use crate::wire::AmLabel;

/// The most bytes of header and data that an active message can have and wait with no allocation.
pub const SHORT_MESSAGE: usize = 48;

pub(crate) enum QueuedEvent {
    /// An active message that wants no reply: its header's length, then header and data.
    Short(ConnId, AmId, u8, InlineBytes<SHORT_MESSAGE>),
    /// Any other. The last is the peer's send and its length, if the data is still there.
    Active {
        conn: ConnId,
        label: AmLabel,
        header: HeapBuf,
        data: HeapBuf,
        waiting: Option<(RequestId, usize)>,
    },
    Notice(ConnId, RemoteAccess),
    /// A request has a piece to pack or unpack.
    Convert(RequestId),
    EndpointFailed(EndpointId, Error),
    /// The next client that wire-up holds.
    Client,
    /// Mappings of GPU memory are idle, and only a thread of the program's may close them.
    IdleMappings,
}
