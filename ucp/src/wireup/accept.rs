//! Answering a dialer's `Hello`.

use std::sync::Arc;

use rucx_ucs::fork::Fd;
use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Reach, Role};

use super::frame::{self, Frame, Hello, NamedOffer, PackedOffer, Reader};
use super::{Step, descriptors};
use crate::engine::Core;
use crate::engine::address::Secret;
use crate::engine::device::{label, transport_of};
use crate::engine::peer::{Lane, ConnId, Rejection};
use crate::engine::types::WorkerId;

/// A `Welcome` that is ready but for joining the lanes.
pub(crate) struct Answer {
    pub peer: ConnId,
    pub ours: Vec<Lane>,
    dialer: WorkerId,
    theirs: Vec<NamedOffer>,
    offers: Vec<PackedOffer>,
    descriptors: Vec<Arc<Fd>>,
}

impl Core {
    pub(crate) fn on_knock(&mut self, to: WorkerId, secret: Secret, control: Arc<Control>) {
        match self.check_caller(to, secret, &control) {
            Ok(()) => self.send_and_await(control, &Frame::Proceed, Step::Expected),
            Err(error) => frame::refuse(&control, &error),
        }
    }

    /// `invited` is the client that this socket is already known to belong to.
    pub(crate) fn on_hello(
        &mut self,
        hello: Hello,
        invited: Option<ConnId>,
        reader: Reader,
        control: Arc<Control>,
    ) {
        let id = match self.identify(&hello, invited, &control) {
            Ok(id) => id,
            Err(error) => {
                frame::refuse(&control, &error);
                return invited.map_or((), |id| self.fail_peer(id, error));
            }
        };
        if self.keeps_own_connection(id, hello.from.worker) {
            let _ = Frame::Crossed.send(&control, &[]);
            return;
        }
        let lends = !hello.loans.is_empty();
        let answered = match self.prepare_answer(id, hello, reader, &control) {
            Ok(answer) if lends => self.lend(answer, &control),
            Ok(answer) => self.welcome(answer, &control),
            Err(error) => Err(error),
        };
        let Err(error) = answered else { return };
        decline(&control, &error);
        if invited.is_some() { self.fail_peer(id, error) } else { self.forget_caller(id, error) }
    }

    /// Nothing is sent to a dialer until it has our segments, since it could not borrow them once we had exited.
    fn lend(&mut self, answer: Answer, control: &Arc<Control>) -> Result<()> {
        let loans = descriptors::lend(&answer.descriptors).inspect_err(|_| self.close_lanes(&answer.ours))?;
        self.send_and_await(control.clone(), &Frame::Lent { loans }, Step::Lending(Box::new(answer)));
        Ok(())
    }

    pub(crate) fn on_borrowed(&mut self, answer: Answer, control: &Arc<Control>) {
        let id = answer.peer;
        if self.keeps_own_connection(id, answer.dialer) {
            let _ = Frame::Crossed.send(control, &[]);
            self.close_lanes(&answer.ours);
        } else if let Err(error) = self.welcome(Answer { descriptors: Vec::new(), ..answer }, control) {
            decline(control, &error);
            self.forget_caller(id, error);
        }
    }

    /// Fails a peer that is known only from a handshake that has come to nothing.
    pub(crate) fn forget_caller(&mut self, id: ConnId, error: Error) {
        let is_unknown = self.peers.get(id).is_some_and(|peer| peer.address.is_none() && !peer.is_private);
        if is_unknown && !self.wireup.is_dialling(id) {
            self.fail_peer(id, error);
        }
    }

    fn check_caller(&mut self, to: WorkerId, secret: Secret, control: &Control) -> Result<()> {
        let ours = self.wireup.address.contents();
        if to != ours.profile.worker || secret != ours.secret {
            Err(self.stray("another worker is at that address now"))
        } else if control.addresses().is_none() && !control.credentials()?.same_user {
            Err(self.stray("it belongs to another user"))
        } else {
            Ok(())
        }
    }

    fn stray(&mut self, refusal: &'static str) -> Error {
        let error = Status::Unreachable.because(refusal);
        self.note_stray(&error);
        error
    }

    fn identify(&mut self, hello: &Hello, invited: Option<ConnId>, control: &Control) -> Result<ConnId> {
        self.check_caller(hello.to, hello.secret, control)?;
        if let Some(link) = hello.link {
            let client = invited.or_else(|| self.wireup.handshakes.invitations().get(&link).copied());
            client.ok_or_else(|| self.stray("it has closed the endpoint that it accepted"))
        } else if hello.from.worker == hello.to || invited.is_some() {
            Err(self.stray("the handshake makes no sense"))
        } else {
            self.peer_for(&hello.from)
        }
    }

    /// Of two workers that dial each other at once, the lower one's connection is kept, if it has got that far.
    fn keeps_own_connection(&self, id: ConnId, dialer: WorkerId) -> bool {
        self.link(id).is_some() || self.wireup.address.worker_id() < dialer && self.wireup.greetings(id) > 0
    }

    fn prepare_answer(
        &mut self,
        id: ConnId,
        hello: Hello,
        mut reader: Reader,
        control: &Control,
    ) -> Result<Answer> {
        if !hello.loans.is_empty() {
            reader.borrow(control, &hello.loans)?;
        }
        let (theirs, is_unix) = (reader.attach_descriptors(hello.offers), control.addresses().is_none());
        let (usable, mut rejected) = self.survey(&hello.from);
        let proposed = theirs.first().map_or("", |(name, _)| name);
        let suitable = usable.into_iter().filter(|iface| {
            let attr = self.ifaces[iface.index()].attr();
            let suits = attr.reach == Reach::Fabric || (attr.reach == Reach::Machine) == is_unix;
            attr.carries_messages() && suits && transport_of(proposed) == self.transport(*iface)
        });
        // Hosts that are built alike have the same device on the same fabric.
        let messages = suitable.min_by_key(|iface| label(&self.context.domains()[iface.index()]) != proposed);
        let messages = messages.ok_or_else(|| Status::Unreachable.because("it cannot use that transport"))?;
        for Rejection { transport, reason } in hello.rejected {
            if rejected.iter().all(|known| known.transport != transport) {
                let reason = format!("at the peer's end: {}", reason.escape_debug());
                rejected.push(Rejection { transport: transport.escape_debug().to_string(), reason });
            }
        }
        self.peers.get_mut(id).into_iter().for_each(|peer| peer.rejected = rejected.clone());

        let (ours, offers) = self.make_offers(id, messages, Role::Acceptor, control)?;
        let (offers, descriptors) = frame::pack(offers);
        Ok(Answer { peer: id, ours, dialer: hello.from.worker, theirs, offers, descriptors })
    }

    fn welcome(&mut self, answer: Answer, control: &Arc<Control>) -> Result<()> {
        let joined = self.join_lanes(answer.peer, &answer.ours, answer.theirs, Some(control))?;
        if let Err(error) = (Frame::Welcome { offers: answer.offers }).send(control, &answer.descriptors) {
            // Closing a joined lane shuts the socket.
            decline(control, &error);
            self.close_lanes(&joined.iter().map(|joined| joined.lane()).collect::<Vec<_>>());
            return Err(error);
        }
        self.establish(answer.peer, joined);
        Ok(())
    }
}

/// A dialer that hears nothing tries again, and one that is refused tries its next route.
fn decline(control: &Control, error: &Error) {
    match error.status() {
        Status::NoResource => {}
        Status::NoProgress => _ = Frame::Congested.send(control, &[]),
        _ => frame::refuse(control, error),
    }
}
