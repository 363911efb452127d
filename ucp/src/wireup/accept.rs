//! Answering a dialer's `Hello`.

use std::sync::Arc;

use rucx_ucs::{Error, Result, Status};
use rucx_uct::{Control, Reach, Role};

use super::dial::Connector;
use super::frame::{self, Frame, Hello, LinkId, Reader};
use super::handshakes::{Answer, Step};
use super::trial::Trial;
use super::{descriptors, fallback, lanes, lone_rail, ports};
use crate::conn::{Cx, disconnect};
use crate::types::{ConnId, Rejection, WorkerId};
use crate::wire::Secret;

pub(crate) fn on_knock(connector: &mut Connector, to: WorkerId, secret: Secret, control: Arc<Control>) {
    control.watch_for_partition(&connector.site.context.config);
    match check_caller(connector, to, secret, &control) {
        Ok(()) => connector.handshakes.send_and_await(control, &Frame::Proceed, Step::Expected),
        Err(error) => frame::refuse(&control, &error),
    }
}

/// `invited` is the client that this socket is already known to belong to.
pub(crate) fn on_hello(
    connector: &mut Connector,
    cx: &mut Cx,
    mut hello: Hello,
    invited: Option<ConnId>,
    reader: Reader,
    control: Arc<Control>,
) {
    // A dial that ours crossed may have waited in the backlog until that connection was given up. TCP would still take
    // a welcome, and the socket's end would then pass for the peer's.
    if invited.is_none() && hello.link.is_none() && !control.is_open() {
        return;
    }
    let id = match identify(connector, cx, &hello, invited, &control) {
        Ok(id) => id,
        Err(error) => {
            frame::refuse(&control, &error);
            return invited.map_or((), |id| cx.fail(id, error));
        }
    };
    if keeps_own_connection(connector, cx, id, hello.from.worker) {
        let _ = Frame::Crossed.send(&control, &[]);
        return;
    }
    note_rejections(connector, cx, id, &mut hello);
    if !hello.rails.is_empty() {
        return answer_rails(connector, cx, id, hello, control);
    }
    let lends = !hello.loans.is_empty();
    let answered = match prepare_answer(connector, cx, id, hello, reader, &control) {
        Ok(answer) if lends => lend(connector, cx, answer, &control),
        Ok(answer) => welcome(connector, cx, answer, &control),
        Err(error) => Err(error),
    };
    let Err(error) = answered else { return };
    decline(&control, &error);
    if invited.is_some() { cx.fail(id, error) } else { forget_caller(connector, cx, id, error) }
}

/// Keeps why each transport is not used: our own reason, or else the dialer's.
fn note_rejections(connector: &Connector, cx: &mut Cx, id: ConnId, hello: &mut Hello) {
    let (_, mut rejected) = connector.site.survey(cx, &hello.from);
    for Rejection { transport, reason } in std::mem::take(&mut hello.rejected) {
        if rejected.iter().all(|known| known.transport != transport) {
            let reason = format!("at the peer's end: {}", frame::printable(&reason));
            rejected.push(Rejection { transport: transport.escape_debug().to_string(), reason });
        }
    }
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.rejected = rejected;
    }
}

fn answer_rails(connector: &mut Connector, cx: &mut Cx, id: ConnId, hello: Hello, control: Arc<Control>) {
    let published = &connector.site.address.contents().ports;
    let places = ports::for_connection(cx, published, id).places;
    if places != published.places && hello.rails.iter().all(|rail| rail.is_tentative) {
        return ask_again(connector, cx, (id, hello.link), &Frame::Reordered { places }, control);
    }
    let mut trial = Trial::new(id);
    let answers = trial.answer(cx, hello.rails, &control);
    if trial.is_busy() {
        trial.withdraw(cx);
        return ask_again(connector, cx, (id, hello.link), &Frame::Busy, control);
    }
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.is_dialling = true;
    }
    // The queue pairs must not wait for ever on a dialer whose host has gone.
    control.watch_for_partition(&connector.site.context.config);
    let step = Step::Answered { trial, dialer: hello.from.worker, link: hello.link };
    connector.handshakes.send_and_await(control, &Frame::Rails { answers }, step);
}

/// Has the dialer send another `Hello`.
fn ask_again(
    connector: &mut Connector,
    cx: &mut Cx,
    (id, link): (ConnId, Option<LinkId>),
    why: &Frame,
    control: Arc<Control>,
) {
    let next = link.map_or(Step::Expected, |link| Step::Invited { peer: id, link });
    connector.handshakes.send_and_await(control, why, next);
    if link.is_none() {
        dismiss(connector, cx, id);
    }
}

pub(crate) fn on_proven(
    connector: &mut Connector,
    cx: &mut Cx,
    (mut trial, dialer, link): (Trial, WorkerId, Option<LinkId>),
    passed: &[bool],
    control: Arc<Control>,
) {
    let id = trial.peer;
    let confirmed = match (trial.believe(cx, passed), link) {
        (Ok(false), Some(link)) => {
            return connector.handshakes.await_frame(
                control,
                Reader::default(),
                Step::Invited { peer: id, link },
            );
        }
        (Ok(false), None) => {
            connector.handshakes.await_frame(control, Reader::default(), Step::Expected);
            return dismiss(connector, cx, id);
        }
        (Ok(true), _) if keeps_own_connection(connector, cx, id, dialer) => {
            let _ = Frame::Crossed.send(&control, &[]);
            return cx.ifaces.close(trial.lanes());
        }
        (Ok(true), _) => trial.hand_over(cx, &control).and_then(|()| Frame::Confirmed.send(&control, &[])),
        (Err(error), _) => Err(error),
    };
    match confirmed {
        Ok(()) => trial.establish(cx, connector.site.distance_of(cx, id)),
        Err(error) => {
            decline(&control, &error);
            cx.ifaces.close(trial.lanes());
            end_trial(connector, cx, id, link, error);
        }
    }
}

/// Ends a handshake whose rails have been closed. A listener's client has no other way to come back.
pub(crate) fn end_trial(connector: &Connector, cx: &mut Cx, id: ConnId, link: Option<LinkId>, error: Error) {
    if link.is_some() { cx.fail(id, error) } else { dismiss(connector, cx, id) }
}

/// Drops a dialer that may come back by another way, unless the program has an endpoint to it.
fn dismiss(connector: &Connector, cx: &mut Cx, id: ConnId) {
    if let Some(conn) = cx.conns.get_mut(id).filter(|conn| conn.link.is_none()) {
        conn.is_dialling = connector.is_dialling(id);
        disconnect::note_less_use(cx, id);
    }
}

/// Nothing is sent to a dialer until it has our segments, since it could not borrow them once we had exited.
fn lend(connector: &mut Connector, cx: &mut Cx, answer: Answer, control: &Arc<Control>) -> Result<()> {
    let loans = descriptors::lend(&answer.descriptors)
        .inspect_err(|_| cx.ifaces.close(answer.ours.iter().copied()))?;
    if let Some(conn) = cx.conns.get_mut(answer.peer) {
        conn.is_dialling = true;
    }
    connector.handshakes.send_and_await(
        control.clone(),
        &Frame::Lent { loans },
        Step::Lending(Box::new(answer)),
    );
    Ok(())
}

pub(crate) fn on_borrowed(connector: &mut Connector, cx: &mut Cx, answer: Answer, control: &Arc<Control>) {
    let id = answer.peer;
    if keeps_own_connection(connector, cx, id, answer.dialer) {
        let _ = Frame::Crossed.send(control, &[]);
        cx.ifaces.close(answer.ours.iter().copied());
    } else if let Err(error) = welcome(connector, cx, Answer { descriptors: Vec::new(), ..answer }, control) {
        decline(control, &error);
        forget_caller(connector, cx, id, error);
    }
}

/// Fails a peer that is known only from a handshake that has come to nothing.
pub(crate) fn forget_caller(connector: &mut Connector, cx: &mut Cx, id: ConnId, error: Error) {
    if let Some(conn) = cx.conns.get_mut(id) {
        conn.is_dialling = connector.is_dialling(id);
    }
    let is_unknown = cx.conns.get(id).is_some_and(|peer| peer.address.is_none() && !peer.is_private);
    if is_unknown && !connector.is_dialling(id) {
        cx.fail(id, error);
    }
}

fn check_caller(connector: &mut Connector, to: WorkerId, secret: Secret, control: &Control) -> Result<()> {
    let own = connector.site.address.contents();
    if to != own.profile.worker || secret != own.secret {
        Err(stray(connector, "another worker is at that address now"))
    } else if control.addresses().is_none() && !control.credentials()?.same_user {
        Err(stray(connector, "it belongs to another user"))
    } else {
        Ok(())
    }
}

fn stray(connector: &mut Connector, refusal: &'static str) -> Error {
    let error = Status::Unreachable.because(refusal);
    connector.handshakes.note_stray(&error);
    error
}

fn identify(
    connector: &mut Connector,
    cx: &mut Cx,
    hello: &Hello,
    invited: Option<ConnId>,
    control: &Control,
) -> Result<ConnId> {
    check_caller(connector, hello.to, hello.secret, control)?;
    if let Some(link) = hello.link {
        let client = invited.or_else(|| connector.handshakes.invitations().get(&link).copied());
        client.ok_or_else(|| stray(connector, "it has closed the endpoint that it accepted"))
    } else if hello.from.worker == hello.to || invited.is_some() {
        Err(stray(connector, "the handshake makes no sense"))
    } else {
        cx.conn_to(&hello.from)
    }
}

/// Of two workers that dial each other at once, the lower one's connection is kept, if it has got that far.
fn keeps_own_connection(connector: &Connector, cx: &Cx, id: ConnId, dialer: WorkerId) -> bool {
    cx.link(id).is_some() || cx.worker < dialer && connector.handshakes.greetings(id) > 0
}

fn prepare_answer(
    connector: &mut Connector,
    cx: &mut Cx,
    id: ConnId,
    hello: Hello,
    mut reader: Reader,
    control: &Control,
) -> Result<Answer> {
    if !hello.loans.is_empty() {
        reader.borrow(control, &hello.loans)?;
    }
    let (theirs, is_unix) = (reader.attach_descriptors(hello.offers), control.addresses().is_none());
    let (usable, _) = connector.site.survey(cx, &hello.from);
    let proposed = theirs.first().map_or("", |(name, _)| name);
    let messages = usable.into_iter().find(|iface| {
        let attr = cx.ifaces.attr(*iface);
        let suits = !lanes::is_device(cx, *iface) && (attr.reach == Reach::Machine) == is_unix;
        attr.carries_messages() && suits && lanes::transport_of(proposed) == connector.site.transport(*iface)
    });
    let messages = messages.ok_or_else(|| Status::Unreachable.because("it cannot use that transport"))?;
    let (lanes, offers) = lanes::make_offers(cx, &connector.site, id, messages, Role::Acceptor, control)?;
    let (offers, descriptors) = frame::pack(offers);
    Ok(Answer { peer: id, ours: lanes, dialer: hello.from.worker, theirs, offers, descriptors })
}

fn welcome(connector: &mut Connector, cx: &mut Cx, mut answer: Answer, control: &Arc<Control>) -> Result<()> {
    let door = lone_rail::find_offer(&mut answer.theirs);
    let joined = lanes::join(cx, answer.peer, &answer.ours, answer.theirs, Some(control))?;
    if let Some((rail, door)) = lanes::lone_rail_of(&joined).zip(door)
        && let Ok(called) = lone_rail::call(cx, rail, &door).inspect_err(lone_rail::note_failure)
    {
        answer.offers.extend(frame::pack(vec![called]).0);
    }
    if let Err(error) = (Frame::Welcome { offers: answer.offers }).send(control, &answer.descriptors) {
        // Closing a joined lane shuts the socket.
        decline(control, &error);
        cx.ifaces.close(joined.iter().map(|joined| joined.lane));
        return Err(error);
    }
    lanes::establish(cx, answer.peer, joined, connector.site.distance_of(cx, answer.peer));
    fallback::check_transport(&connector.site, cx, answer.peer);
    Ok(())
}

/// A dialer that hears nothing tries again, and one that is refused tries its next route.
fn decline(control: &Control, error: &Error) {
    match error.status() {
        Status::NoResource => {}
        Status::NoProgress => _ = Frame::Congested.send(control, &[]),
        _ => frame::refuse(control, error),
    }
}
