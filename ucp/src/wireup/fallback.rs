//! Saying so when a peer gets less than the host's RDMA devices could give. A job would otherwise just be slow.

use std::sync::Once;

use rucx_ucs::Status;
use rucx_uct::{Reach, TLS};

use super::pairing::Pairing;
use super::routes::Site;
use crate::conn::{Connection, Cx};
use crate::types::ConnId;

const VERBS: &str = "verbs";
/// What `rucx doctor` looks for among a connection's rejections. It stands for `verbs` where that was wanted.
const RDMA: &str = "rdma";

/// Whether this host has a device that the settings allow, or they ask for one by name.
fn is_rdma_wanted(site: &Site) -> bool {
    let (memory, named) = (&site.context.memory, site.context.config.get(&TLS));
    let is_named = rucx_uct::components().iter().any(|it| it.name() == VERBS && it.is_in(&named));
    is_named && !named.allows_others()
        || memory.domains().iter().any(|domain| domain.component() == VERBS)
        || memory
            .missing_transports()
            .any(|it| it.component == VERBS && it.reason.status() == Status::Unsupported)
}

/// Looks at a connection that has just been made. The first in the process to run over TCP for want of RDMA warns.
pub(super) fn check_transport(site: &Site, cx: &mut Cx, id: ConnId) {
    static WARNING: Once = Once::new();
    let is_on_tcp =
        cx.link(id).is_some_and(|link| cx.ifaces.attr(link.messages.iface).reach == Reach::Network);
    let Some(conn) = cx.conns.get_mut(id).filter(|_| is_on_tcp && is_rdma_wanted(site)) else { return };
    let mut causes = Vec::new();
    for rejection in conn.rejected.iter_mut().filter(|rejection| rejection.transport == VERBS) {
        rejection.transport = RDMA.into();
        causes.push(rejection.reason.clone());
    }
    if !causes.is_empty() {
        WARNING.call_once(|| {
            rucx_ucs::warn!(
                "{conn} is reached by TCP, and not by RDMA: {}. Later peers draw no warning, and rucx doctor lists \
                 them all. Set UCX_TLS=^rc if TCP is meant",
                causes.join("; ")
            )
        });
    }
}

/// Whether [`check_transport`] has found that it runs over TCP for want of RDMA.
pub(super) fn lacks_rdma(conn: &Connection) -> bool {
    conn.rejected.iter().any(|rejection| rejection.transport == RDMA)
}

/// Looks at a search that has found rails. The first in the process to have lost some on the way warns.
pub(super) fn check_rails(cx: &Cx, id: ConnId, pairing: &Pairing) {
    static WARNING: Once = Once::new();
    if pairing.failures.is_empty() {
        return;
    }
    let (peer, causes) = (cx.name_of(id), pairing.describe_failures().join("; "));
    rucx_ucs::debug!("passed over for {peer}: {causes}");
    WARNING.call_once(|| {
        rucx_ucs::warn!(
            "some RDMA devices cannot be used for {peer}, and others are: {causes}. Later peers draw no warning. \
             UCX_NET_DEVICES names the devices to try"
        )
    });
}
