//! The components, and the names of their memory domains.

use std::ffi::c_uint;
use std::sync::OnceLock;

use rucx_ucs::config;
use rucx_uct::{DomainFlags, components};

use super::abi::*;
use super::lists::OutList;
use crate::abi::ucs_status_t;
use crate::boundary::{Fields, Object, mpi, name_field, non_null, status};
use crate::handles::config::Config;

/// A component as the process first found it. Programs keep these handles after they release the list, and they ask
/// for the number of domains in one call and for the names in another. So nothing here ever changes or is freed.
///
/// cbindgen:ignore
pub struct Component {
    pub inner: &'static dyn rucx_uct::Component,
    domains: Vec<String>,
    can_be_mapped: bool,
}

object!(Component, uct_component, "the component");

impl Component {
    fn find(inner: &'static dyn rucx_uct::Component, settings: &config::Config) -> Component {
        let domains = inner.open(settings).unwrap_or_else(|reason| {
            rucx_ucs::debug!("{} has no memory domain: {reason}", inner.name());
            Vec::new()
        });
        let flags = domains.iter().filter_map(|domain| Some(domain.query().ok()?.flags));
        Component {
            inner,
            can_be_mapped: flags.collect::<DomainFlags>().contains(DomainFlags::RKEY_PTR),
            domains: domains.iter().map(|domain| domain.name().to_owned()).collect(),
        }
    }
}

/// Lists every component, whatever `UCX_TLS` says. One that cannot work on this machine has no memory domain.
///
/// In a process that has Open MPI's `btl/uct` loaded, the list is empty.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_query_components(
    components_p: *mut *mut uct_component_h,
    num_components_p: *mut c_uint,
) -> ucs_status_t {
    static FOUND: OnceLock<Vec<Component>> = OnceLock::new();
    status(|| {
        // Open MPI's btl/uct would choose an interface by its flags, and then fail to send through it.
        let found: &[Component] = if mpi::has_uct_btl() {
            rucx_ucs::debug!("UCT lists no components, so that Open MPI sends through UCP");
            &[]
        } else {
            let settings = Config::read(None, None)?.settings;
            FOUND.get_or_init(|| components().iter().map(|it| Component::find(*it, &settings)).collect())
        };
        let handles: Vec<_> = found.iter().map(Component::handle).collect();
        // SAFETY: the caller's contract.
        unsafe { OutList::new(components_p, num_components_p) }?.set(&handles)
    })
}

/// Frees the list. The handles in it stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_component_list(components: *mut uct_component_h) {
    // SAFETY: `OutList::set` made it.
    unsafe { libc::free(components.cast()) };
}

/// A component's name and flags, and the number or the names of its memory domains.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_component_query(
    component: uct_component_h,
    attr: *mut uct_component_attr_t,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (component, attr) = unsafe { (Component::of(component)?, Fields::new(attr, "attr")?) };
        let Component { inner, domains, can_be_mapped } = component;
        let flags = if *can_be_mapped { uct_component_flags::UCT_COMPONENT_FLAG_RKEY_PTR as u64 } else { 0 };
        answer!(attr, UCT_COMPONENT_ATTR_FIELD_NAME, name = name_field(inner.name()));
        answer!(
            attr,
            UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT,
            md_resource_count = domains.len() as c_uint
        );
        answer!(attr, UCT_COMPONENT_ATTR_FIELD_FLAGS, flags = flags);
        if let Some(room) = given!(attr, UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES, md_resources) {
            for (index, name) in domains.iter().enumerate() {
                non_null(room, "md_resources")?;
                // SAFETY: the caller has room for as many as the component has.
                unsafe { room.add(index).write(uct_md_resource_desc { md_name: name_field(name) }) };
            }
        }
        Ok(())
    })
}
