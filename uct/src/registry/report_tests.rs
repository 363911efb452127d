//! What domains and interfaces show in the tree.

use std::sync::Arc;

use rucx_ucs::config::Config;
use rucx_ucs::cost::{Cost, Seconds};
use rucx_ucs::sync::Mutex;
use rucx_ucs::tree::{self, Dir, Node};
use rucx_ucs::{Result, Status};

use super::components::{components, settings};
use super::open::open_domains;
use crate::api::{Domain, DomainAttr, DomainFlags, IfaceReport, MemoryDomain, MemoryTypes, Transport};
use crate::sys::Registrar;
use crate::types::IfaceAttr;

/// A device whose answer the test changes.
struct Device(Mutex<Result<DomainAttr>>);

impl MemoryDomain for Device {
    fn name(&self) -> &str {
        "card/0"
    }

    fn query(&self) -> Result<DomainAttr> {
        self.0.lock().clone()
    }

    fn iface_attr(&self) -> IfaceAttr {
        unreachable!("no interface is opened")
    }

    fn open_iface(self: Arc<Self>, _: Registrar) -> Result<Transport> {
        Err(Status::Unsupported.into())
    }

    fn describe(&self, dir: &mut Dir) {
        dir.file("firmware", "1.2");
    }
}

fn text(path: &str) -> Option<String> {
    tree::read(path).text(path).map(|text| text.trim_end().into())
}

#[test]
fn each_read_queries_the_domain_again() {
    let device = Arc::new(Device(Mutex::new(Ok(DomainAttr {
        flags: DomainFlags::REG | DomainFlags::NEED_RKEY,
        max_reg: u64::MAX,
        reg_mem_types: MemoryTypes::HOST | MemoryTypes::CUDA,
        local_cpus: vec![true, true, false, false],
        reg_cost: Cost { fixed: Seconds(16e-6), per_byte: Seconds(6e-11) },
        ..DomainAttr::default()
    }))));
    let domain = Arc::new(Domain::new(components()[0], device.clone(), &Config::defaults(&settings())));
    let path = domain.publish().to_owned();
    assert_eq!(path, "uct/component/self/memory_domain/card%2F0");
    let file = |name: &str| text(&format!("{path}/{name}"));
    for (name, expected) in [
        ("capability/flag/need_rkey", Some("1")),
        ("capability/flag/alloc", None),
        ("capability/max_reg", Some("18446744073709551615")),
        ("capability/reg_mem_types", Some("3")),
        ("local_cpus", Some("1,1,0,0")),
        ("reg_cost", Some("f(x) = 1.600000e-05 + x * 6.000000e-11")),
        ("firmware", Some("1.2")),
    ] {
        assert_eq!(file(name).as_deref(), expected, "{name}");
    }

    *device.0.lock() = Err(Status::Io.into());
    assert_eq!(file("reg_cost").unwrap(), "<failed to query md attributes>");
    assert_eq!(file("capability/flag/need_rkey"), None);
    drop(domain);
    assert_eq!(file("firmware"), None);
}

#[test]
fn an_interface_shows_only_what_it_supports_and_links_to_its_domain() {
    let domains = open_domains(&Config::defaults(&settings()));
    let cma =
        IfaceReport::publish("0x10", domains.open.iter().find(|domain| domain.name() == "cma").unwrap());
    let file = |name: &str| text(&format!("{}/capability/{name}", cma.path()));
    assert_eq!([file("flag/get_zcopy"), file("get/max_zcopy")], [Some("1".into()), Some("inf".into())]);
    assert_eq!([file("flag/am_bcopy"), file("am/max_bcopy"), file("am/max_iov")], [None, None, None]);
    let link = format!("{}/memory_domain", cma.path());
    let target = Node::Link("../../../../component/cma/memory_domain/cma".into());
    assert_eq!(tree::read(&link).get(&link), Some(&target));
}
