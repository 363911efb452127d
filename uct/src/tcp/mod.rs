//! The `tcp` component: messages over the control connection itself, IPv4 or IPv6.

mod cork;
mod iface;
mod input;
mod output;
mod routes;

use std::sync::Arc;

use rucx_ucs::config::{AnySetting, Config};
use rucx_ucs::tree::Dir;
use rucx_ucs::{Result, Status};

use self::routes::Routes;
use crate::api::{Component, DomainAttr, MemoryDomain, Transport};
use crate::sys::socket::PARTITION_TIMEOUT;
use crate::sys::{Network, Registrar};
use crate::types::IfaceAttr;

static SETTINGS: [&dyn AnySetting; 1] = [&PARTITION_TIMEOUT];

pub(crate) struct Tcp;

impl Component for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn settings(&self) -> &'static [&'static dyn AnySetting] {
        &SETTINGS
    }

    fn open(&self, config: &Config) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let network = Network::scan(config)?;
        if network.addresses().next().is_none() {
            return Err(
                Status::NoDevice.because("no interface that UCX_NET_DEVICES allows is up and has an address")
            );
        }
        Ok(vec![Arc::new(TcpDomain(Arc::new(Routes {
            network,
            partition_timeout: config.get(&PARTITION_TIMEOUT),
        })))])
    }
}

struct TcpDomain(Arc<Routes>);

impl MemoryDomain for TcpDomain {
    fn name(&self) -> &str {
        "tcp"
    }

    fn query(&self) -> Result<DomainAttr> {
        Ok(DomainAttr::host())
    }

    fn devices(&self) -> Vec<String> {
        self.0.network.devices()
    }

    fn iface_attr(&self) -> IfaceAttr {
        Routes::typical_attr()
    }

    fn open_iface(self: Arc<Self>, events: Registrar) -> Result<Transport> {
        Ok(Transport::Am(Box::new(iface::TcpIface::new(self.0.clone(), events))))
    }

    fn describe(&self, dir: &mut Dir) {
        let addresses: Vec<_> = self.0.network.addresses().map(|address| address.to_string()).collect();
        dir.file("addresses", addresses.join(","));
    }
}
