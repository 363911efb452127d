//! An end's channel to the process that started it.

use std::cell::RefCell;
use std::sync::mpsc::{self, Receiver};
use std::{process, thread};

use rucx_ucs::{Error, Result};

use crate::matrix::protocol::{Order, Report};
use crate::partner::Partner;

pub struct Channel {
    parent: RefCell<Partner>,
    orders: Receiver<Order>,
}

impl Channel {
    /// From now on the process ends when its parent does, whatever it is doing.
    pub fn open() -> Result<Channel> {
        let (parent, (sender, orders)) = (Partner::parent()?, mpsc::channel());
        let messages = parent.messages()?;
        let listen = move || {
            messages.map_while(Result::ok).for_each(|order| _ = sender.send(order));
            process::exit(0)
        };
        thread::Builder::new().spawn::<_, ()>(listen).map_err(|error| Error::os("start a thread", error))?;
        Ok(Channel { parent: parent.into(), orders })
    }

    pub fn next_order(&self) -> Order {
        self.orders.recv().unwrap_or(Order::Reset)
    }

    pub fn report(&self, report: &Report) {
        // If the parent has gone, this process is about to.
        let _ = self.parent.borrow_mut().send(report);
    }
}
