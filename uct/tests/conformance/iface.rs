//! The contract of `Iface`, and of the domain that opens it.

use rucx_ucs::config::Config;
use rucx_ucs::cost::Seconds;
use rucx_uct::*;

use crate::pair::{ACCEPTOR, DIALER, End, domains, pairs};

#[test]
fn the_host_transports_all_open() {
    let names: Vec<_> = domains().iter().map(|domain| domain.component()).take(4).collect();
    assert_eq!(names, ["self", "shm", "cma", "tcp"]);
}

#[test]
#[ignore = "runs in the RDMA guest"]
fn both_rdma_devices_open() {
    assert_eq!(domains().iter().skip(4).map(|domain| domain.name()).collect::<Vec<_>>(), ["rxe0", "rxe1"]);
}

#[test]
fn an_operator_can_override_one_domains_registration_cost() {
    let mut config = Config::defaults(&settings());
    config.set("UCX_TLS", "sm").unwrap();
    config.set("UCX_CMA_REG_OVERHEAD", "16us").unwrap();
    config.set("UCX_CMA_REG_GROWTH", "0.06ns").unwrap();
    let [_, shm, cma] = &open_domains(&config).open[..] else { panic!("sm is shm and cma, beside self") };
    assert_eq!(cma.query().unwrap().reg_cost.to_string(), "f(x) = 1.600000e-05 + x * 6.000000e-11");
    assert_eq!(shm.query().unwrap().reg_cost.at(1 << 20), Seconds(0.0));
}

#[test]
fn an_interface_has_the_traits_that_its_attributes_declare() {
    for mut pair in pairs(|_| true) {
        let (attr, end) = (pair.attr(), pair.end(DIALER));
        assert_eq!(matches!(end.transport, Transport::Am(_)), attr.carries_messages());
        let iface = end.iface();
        assert_eq!(*iface.attr(), attr);
        assert_eq!(iface.rma().is_some(), attr.transfers.is_some());
        assert_eq!(iface.map().is_some(), attr.mapped.is_some() || attr.shared_words > 0);
        assert_eq!(iface.cma().is_some(), attr.read_peer.or(attr.write_peer).is_some());
    }
}

#[test]
fn a_peer_is_alive_until_it_has_gone() {
    for mut pair in pairs(|attr| attr.reach != Reach::Worker) {
        let ep = pair.end(DIALER).ep;
        assert!(pair.end(DIALER).iface().is_alive(ep));
        pair.ends.remove(ACCEPTOR);
        if pair.attr().carries_messages() {
            pair.run_until(|pair| pair.end(DIALER).closings > 0);
        }
        assert!(!pair.end(DIALER).iface().is_alive(ep));
    }
}

#[test]
fn a_malformed_offer_is_refused_and_its_endpoint_can_be_closed() {
    for pair in pairs(|attr| attr.reach != Reach::Worker) {
        let mut end = End::new(&pair.domain);
        let (ep, _) = end.iface().offer(Role::Acceptor, PeerToken(1), None).unwrap();
        assert!(end.iface().connect(ep, Offer { bytes: vec![0xff; 3], fds: Vec::new() }, None).is_err());
        end.iface().close(ep);
        assert!(!end.iface().is_alive(ep));
    }
}
