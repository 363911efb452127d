//! That a dormant endpoint can be closed even if it cannot be woken.

use std::time::Instant;

use rucx_uct::sim::{Network, Spec};

use super::setup::Setup;
use super::worker::Worker;
use crate::conn::endpoints;
use crate::ops::close::close;
use crate::types::{Channel, CloseMode, UserData};

#[test]
fn an_endpoint_that_cannot_be_woken_is_freed_and_the_others_keep_their_numbers() {
    let (network, setup) = (Network::default(), Setup::new([Spec::shm()]));
    for (closed, adds_one) in (0..3).flat_map(|closed| [(closed, false), (closed, true)]) {
        let [mut ours, theirs] = [0, 1].map(|number| Worker::new(number, &setup, &network, Instant::now()));
        let connect = |ours: &mut Worker| {
            endpoints::connect(&mut ours.state.cx, &theirs.address(), Default::default()).unwrap()
        };
        let mut all: Vec<_> = (0..3).map(|number| (Channel(number), connect(&mut ours))).collect();
        // Waking then fails, as it does for want of memory.
        ours.state.cx.is_shut_down = true;
        close(&mut ours.state, all.remove(closed).1, CloseMode::Force, UserData(0)).unwrap();
        ours.state.cx.is_shut_down = false;
        assert_eq!(ours.state.cx.endpoints.len(), 2);
        if !adds_one {
            ours.state.cx.using(all[0].1, |_| ()).unwrap();
        }
        all.push((Channel(3), connect(&mut ours)));
        for (channel, ep) in all {
            assert!(
                ours.state.cx.using(ep, |endpoint| endpoint.channel == channel).unwrap(),
                "without {closed}"
            );
        }
    }
}
