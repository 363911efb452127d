//! Traffic as applications make it: one side writes every byte before it leaves, and the other checks every byte.

use std::collections::VecDeque;
use std::ops::Range;

use rucx_ucp::{Endpoint, Pack, Packed, Region, RemoteKey, Result, Tag, Unpack};

const DATA: Tag = Tag(3);
const TURN: Tag = Tag(4);
/// How many messages of a stream are in flight.
const WINDOW: usize = 8;
/// Strided data is every other run of so many bytes, as a face of a grid is.
const RUN: usize = 512;
const PAGE: usize = 4096;

/// Each step has a byte of its own, which fills its data.
pub type Steps = Range<usize>;

fn check(bytes: &[u8], step: usize) {
    // With no early exit, so that it is vectorised.
    assert_eq!(bytes.iter().fold(0, |wrong, byte| wrong | (byte ^ step as u8)), 0, "wrong data");
}

/// The buffers of one side, which are used again as a program's are.
#[derive(Default)]
pub struct Buffers(Vec<Vec<u8>>);

impl Buffers {
    fn take(&mut self, len: usize) -> Vec<u8> {
        let mut buffer = self.0.pop().unwrap_or_default();
        buffer.resize(len, 0);
        buffer
    }

    pub fn send_stream(&mut self, endpoint: &Endpoint, size: usize, steps: Steps) {
        let mut sends = VecDeque::new();
        for step in steps.clone() {
            let mut buffer = self.take(size);
            buffer.fill(step as u8);
            sends.push_back(endpoint.send(DATA, buffer));
            let open = if step + 1 == steps.end { 0 } else { WINDOW - 1 };
            self.0.extend(sends.drain(..sends.len().saturating_sub(open)).map(|send| send.wait().unwrap()));
        }
    }

    pub fn receive_stream(&mut self, endpoint: &Endpoint, size: usize, steps: Steps) {
        let mut receives = VecDeque::new();
        for step in steps.clone() {
            while receives.len() < WINDOW.min(steps.end - step) {
                receives.push_back(endpoint.worker().recv(DATA, self.take(size)));
            }
            let (_, buffer) = receives.pop_front().unwrap().wait().unwrap();
            check(&buffer, step);
            self.0.push(buffer);
        }
    }

    pub fn send_strided(&mut self, endpoint: &Endpoint, size: usize, steps: Steps) {
        let mut face = Face { grid: self.take(2 * size), size };
        for step in steps {
            runs(0, size).for_each(|(run, _)| face.grid[run].fill(step as u8));
            face = endpoint.send(DATA, Packed::new(face)).wait().unwrap().into_inner();
        }
        self.0.push(face.grid);
    }

    pub fn receive_strided(&mut self, endpoint: &Endpoint, size: usize, steps: Steps) {
        let mut face = Face { grid: self.take(2 * size), size };
        for step in steps {
            face = endpoint.worker().recv(DATA, Packed::new(face)).wait().unwrap().1.into_inner();
            runs(0, size).for_each(|(run, _)| check(&face.grid[run], step));
        }
        self.0.push(face.grid);
    }

    pub fn put(&mut self, endpoint: &Endpoint, key: &RemoteKey, size: usize, steps: Steps) {
        let mut buffer = self.take(size);
        for step in steps {
            buffer.fill(step as u8);
            endpoint.put_blocking(key, 0, &buffer).unwrap();
            endpoint.flush().wait().unwrap();
            pass_turn(endpoint);
            await_turn(endpoint);
        }
        self.0.push(buffer);
    }

    pub fn get(&mut self, endpoint: &Endpoint, key: &RemoteKey, size: usize, steps: Steps) {
        let mut buffer = self.take(size);
        for step in steps {
            await_turn(endpoint);
            endpoint.get_blocking(key, 0, &mut buffer).unwrap();
            check(&buffer, step);
            pass_turn(endpoint);
        }
        self.0.push(buffer);
    }
}

pub fn check_puts(endpoint: &Endpoint, region: &Region, size: usize, steps: Steps) {
    let page = &mut [0; PAGE][..size.min(PAGE)];
    for step in steps {
        await_turn(endpoint);
        for offset in (0..size).step_by(PAGE) {
            region.read(offset, page).unwrap();
            check(page, step);
        }
        pass_turn(endpoint);
    }
}

pub fn supply_gets(endpoint: &Endpoint, region: &Region, size: usize, steps: Steps) {
    let page = &mut [0; PAGE][..size.min(PAGE)];
    for step in steps {
        page.fill(step as u8);
        (0..size).step_by(PAGE).for_each(|offset| region.write(offset, page).unwrap());
        pass_turn(endpoint);
        await_turn(endpoint);
    }
}

fn pass_turn(endpoint: &Endpoint) {
    endpoint.send_blocking(TURN, &[]).unwrap();
}

fn await_turn(endpoint: &Endpoint) {
    endpoint.worker().recv_blocking(TURN, &mut []).unwrap();
}

#[derive(Debug)]
struct Face {
    grid: Vec<u8>,
    size: usize,
}

/// Where each part of `len` packed bytes from `offset` lies in the grid, and among those bytes.
fn runs(offset: usize, len: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
    (offset / RUN..(offset + len).div_ceil(RUN)).map(move |run| {
        let (start, end) = (offset.max(run * RUN), (offset + len).min((run + 1) * RUN));
        (start + run * RUN..end + run * RUN, start - offset..end - offset)
    })
}

impl Pack for Face {
    fn packed_size(&self) -> usize {
        self.size
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        let len = into.len().min(self.size - offset);
        runs(offset, len).for_each(|(run, packed)| into[packed].copy_from_slice(&self.grid[run]));
        Ok(len)
    }
}

impl Unpack for Face {
    fn capacity(&self) -> usize {
        self.size
    }

    fn unpack(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        runs(offset, from.len()).for_each(|(run, packed)| self.grid[run].copy_from_slice(&from[packed]));
        Ok(())
    }
}
