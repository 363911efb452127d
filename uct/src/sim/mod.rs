//! A transport in memory that a test controls. It makes no system call, except for `mapped`.
//!
//! A [`Network`] holds all the state, and a clock that only the test moves. It makes a [`Domain`](crate::Domain) for each
//! [`Spec`]. The interfaces of domains with one name connect to one another by the usual exchange of offers, with
//! no `Control` and a [detached](crate::Registrar::detached) registrar.
//!
//! # What an interface can do
//!
//! [`Spec::attr`] decides, and may be changed freely. The constructors of [`Spec`] resemble the real transports.
//!
//! | With | It has |
//! |---|---|
//! | `copy` | [`Am`](crate::Am). `send_short` also needs `inline`. Otherwise the interface is a helper. |
//! | `shared_words` | The words of [`Map`](crate::Map). |
//! | `mapped` | Allocations, which are real shared segments, and `attach`. It needs `shared_words` too. |
//! | `read_peer` or `write_peer` | [`Cma`](crate::Cma), as plain copies within this process. |
//! | `transfers` | [`Rma`](crate::Rma), and a registry whose keys each transfer must have. It needs `copy` too. |
//!
//! # Steering it
//!
//! Each endpoint is a [`Lane`]: one end of a connection, with what that end sends. [`Network::lanes`] lists them
//! in the order of their offers, and [`Lane::reverse`] gives the other end.
//!
//! | To | Use |
//! |---|---|
//! | Fill a lane | [`Conditions::room`] and [`Conditions::max_transfers`] |
//! | Have sends taken in part, or buffered | [`Conditions::max_send`] and [`Conditions::buffers`] |
//! | Have messages arrive in parts, or through `recv_into` | [`Conditions::max_part`] and [`Conditions::reads_directly`] |
//! | Delay messages and transfers | [`Conditions::delay`] with [`Network::advance`], or [`Conditions::is_stalled`] |
//! | Have a write overtake a read | [`Conditions::writes_pass_reads`] |
//! | Fail copies or registrations | [`Conditions::refuses_copies`] and [`Network::refuse_pins`] |
//! | Break a connection | [`Lane::cut`]. Dropping an interface is its process's death. |
//! | See which way data went | [`Lane::counters`], [`Network::counters`] and [`Network::pins`] |
//!
//! Messages and transfers of one lane otherwise stay in order. One that is due moves when either end next polls. Nothing ever
//! wakes a poller, so a test polls its workers in turn, and advances the clock to [`Network::next_due`] when none
//! has work. A packet's part is freed as soon as the contract allows, so a memory checker reports any later use.
//!
//! A registry's `miss_rate` fades by the real clock. It never hears of unmaps.
//!
//! ```
//! use rucx_uct::sim::{Network, Spec};
//! use rucx_uct::{Bytes, Packet, PeerToken, Registrar, Role, Transport};
//! use std::time::Duration;
//!
//! let network = Network::default();
//! let domain = network.domain(Spec::shm());
//! let [mut a, mut b] = [(); 2].map(|()| match domain.open_iface(Registrar::detached()) {
//!     Ok(Transport::Am(iface)) => iface,
//!     _ => unreachable!(),
//! });
//! let (to_b, of_a) = a.offer(Role::Dialer, PeerToken(1), None)?;
//! let (to_a, of_b) = b.offer(Role::Acceptor, PeerToken(2), None)?;
//! b.connect(to_a, of_a, None)?;
//! a.connect(to_b, of_b, None)?;
//!
//! network.lanes()[0].set(|conditions| conditions.delay = Duration::from_millis(5));
//! assert!(a.send_short(Bytes::of(b"hello"), 7, to_b, 1));
//! let mut packets = [Packet::default()];
//! assert_eq!(b.poll(&mut packets).count, 0);
//! network.advance(Duration::from_millis(5));
//! assert_eq!((b.poll(&mut packets).count, packets[0].total), (1, 5));
//! assert_eq!(network.counters("shm").short.bytes, 5);
//! # Ok::<(), rucx_ucs::Error>(())
//! ```

mod allocation;
mod device;
mod domain;
mod iface;
mod network;
mod spec;
mod state;

pub use network::{Lane, Network};
pub use spec::{Conditions, Count, Counters, Spec};
