//! The memory that operations read and write: the caller's, and the library's own.

mod buffer;
mod conversion;
mod generic;
mod heap_buf;
mod memh;
mod pool;

pub use self::buffer::Data;
pub(crate) use self::buffer::{AnyBytes, Buffer, Parts, Plain};
pub(crate) use self::conversion::{Conversion, Job, PIECE, WHOLE};
pub(crate) use self::generic::GRAIN;
pub use self::generic::Generic;
pub use self::heap_buf::HeapBuf;
pub(crate) use self::heap_buf::InlineBytes;
pub use self::memh::Memh;
pub(crate) use self::memh::{Loan, Tenure, extent, widest};
pub(crate) use self::pool::Pool;
