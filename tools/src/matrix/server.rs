//! The server: runs the far end of whatever cases its clients send, one client at a time.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::process::ExitCode;

use rucx_ucs::{Error, Result, Status};

use super::Args;
use super::protocol::{Order, Report, Site, VERSION};
use super::supervisor::{Shared, Supervisor};
use crate::partner::{self, Partner};
use crate::{meeting, output};

const LISTENER_PORT: u16 = 9228;

pub fn run(args: &Args) -> Result<ExitCode> {
    let address = args.source_or(Ipv4Addr::UNSPECIFIED, Ipv6Addr::UNSPECIFIED);
    let listener = meeting::listen(SocketAddr::new(address, args.control_port))?;
    let port = Some(args.source_port.unwrap_or(LISTENER_PORT));
    let site = Site { devices: args.devices.clone(), source: None, host: address.to_string(), port };
    loop {
        let socket = meeting::accept(&listener)?;
        let who = socket.peer_addr().map_or_else(|_| "a client".into(), |address| address.ip().to_string());
        let served = match greet(socket, args) {
            Ok((client, orders)) => serve(client, orders, &site),
            // A connection that is not from rucx does not count as the one client.
            Err(error) => {
                output::note(format_args!("refused {who}: {error}"));
                continue;
            }
        };
        match &served {
            Ok(()) => output::note(format_args!("{who} has finished")),
            Err(error) => output::note(format_args!("{who}: {error}")),
        }
        if args.serves_once {
            return Ok(if served.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
    }
}

fn greet(socket: TcpStream, args: &Args) -> Result<(Partner, impl Iterator<Item = Result<Order>> + use<>)> {
    let failure = |error| Error::os("set up a socket", error);
    let mut client = Partner::over(socket.try_clone().map_err(failure)?);
    let mut orders = client.messages()?;
    socket.set_read_timeout(Some(args.timeout)).map_err(failure)?;
    let Some(Ok(Order::Hello { version: VERSION })) = orders.next() else {
        return Err(partner::protocol_error());
    };
    socket.set_read_timeout(None).map_err(failure)?;
    client.send(&Report::Welcome)?;
    Ok((client, orders))
}

fn serve(client: Partner, orders: impl Iterator<Item = Result<Order>>, site: &Site) -> Result<()> {
    let client = Shared::new(client);
    // If the client has gone, its orders end.
    let mut supervisor = Supervisor::new(move |report| _ = client.with(|client| client.send(&report)));
    for order in orders {
        match order? {
            Order::Finish { has_failed: false } => return Ok(()),
            Order::Finish { has_failed: true } => return Err(Status::Io.because("some of its cases failed")),
            Order::Start(mut job) => {
                job.site = site.clone();
                supervisor.order(&Order::Start(job));
            }
            order => supervisor.order(&order),
        }
    }
    Err(Status::ConnectionReset.because("it left before the end of its run"))
}
