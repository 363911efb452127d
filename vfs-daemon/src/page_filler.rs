//! Puts the texts of a walk into the kernel's cache, so that reading them needs no request.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;
use std::{io, thread};

use fuser::{INodeNo, Notifier};
use parking_lot::Mutex;

/// Waking for each directory would cost the walk more than the texts do.
const GATHERING: Duration = Duration::from_millis(2);

/// Held while a text is being stored.
pub(crate) static FILLING: Mutex<()> = Mutex::new(());

pub(crate) type Text = (INodeNo, Arc<str>);

/// It has a thread of its own, because a store waits for any read of the same page, which the daemon must answer.
pub(crate) fn start(kernel: Notifier, texts: Receiver<Text>) -> io::Result<()> {
    let fill = move || {
        while let Ok(first) = texts.recv() {
            thread::sleep(GATHERING);
            for (number, text) in [first].into_iter().chain(texts.try_iter()) {
                let _filling = FILLING.lock();
                // If this fails, the kernel asks for the text when it is read.
                let _ = kernel.store(number, 0, text.as_bytes());
            }
        }
    };
    thread::Builder::new().name("rucx-vfs-fill".into()).spawn(fill).map(drop)
}
