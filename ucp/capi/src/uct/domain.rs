//! Memory domains: their settings, their attributes and the transports on them.

use std::ffi::{c_char, c_uint, c_ulong, c_void};
use std::sync::Arc;

use rucx_ucs::fork::Epoch;
use rucx_ucs::{Result, tree};
use rucx_uct::{GpuRole, MemoryTypes, Reach};

use super::abi::*;
use super::component::Component;
use super::lists::{OutList, named};
use crate::abi::{ucs_cpu_set, ucs_status_t};
use crate::boundary::{Fields, Object, Out, guard, made_here, name_field, status};
use crate::exports::config::{ucp_config_read, ucp_config_release};
use crate::handles::config::Config;

/// cbindgen:ignore
pub struct Domain {
    inner: Arc<rucx_uct::Domain>,
    epoch: Epoch,
}

object!(Domain, uct_md, "the memory domain");

impl Domain {
    /// Refuses a forked child.
    pub fn ours(&self) -> Result<&Arc<rucx_uct::Domain>> {
        made_here(self.epoch).map(|()| &self.inner)
    }
}

/// Reads the settings as `ucp_config_read` does. They are the same for every component.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_config_read(
    _component: uct_component_h,
    env_prefix: *const c_char,
    filename: *const c_char,
    config_p: *mut *mut uct_md_config_t,
) -> ucs_status_t {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_config_read(env_prefix, filename, config_p) }
}

/// Frees the settings of a memory domain or of an interface.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_config_release(config: *mut c_void) {
    // SAFETY: both calls have the same contract.
    unsafe { ucp_config_release(config.cast()) };
}

/// Opens one of a component's memory domains, and shows it in the mounted tree.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_open(
    component: uct_component_h,
    md_name: *const c_char,
    config: *const uct_md_config_t,
    md_p: *mut uct_md_h,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (component, settings, md_p) = unsafe {
            (Component::of(component)?.inner, &Config::of(config)?.settings, Out::new(md_p, "md_p")?)
        };
        let domains = component.open(settings)?;
        // SAFETY: the caller's contract.
        let domain =
            unsafe { named::<_, UCT_MD_NAME_MAX>("memory domain", md_name, domains, |it| it.name()) }?;
        let inner = Arc::new(rucx_uct::Domain::new(component, domain, settings));
        inner.publish();
        if let Err(error) = tree::serve(settings) {
            rucx_ucs::warn!("rucx vfs will not show {}: {error}", inner.name());
        }
        md_p.set(Domain { inner, epoch: Epoch::now() }.into_handle());
        Ok(())
    })
}

/// Frees a memory domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_close(md: uct_md_h) {
    guard(|| {
        // SAFETY: the caller's contract.
        unsafe {
            if Domain::of(md)?.epoch.is_current() {
                drop(Domain::take(md));
            }
        }
        Ok(())
    })
}

fn query(domain: &rucx_uct::Domain) -> Result<uct_md_attr_t> {
    let attr = domain.query()?;
    let bits = |types: MemoryTypes| types.bits().into();
    let mut local_cpus = ucs_cpu_set { ucs_bits: [0; 16] };
    for (word, cpus) in local_cpus.ucs_bits.iter_mut().zip(attr.local_cpus.chunks(c_ulong::BITS as usize)) {
        *word = cpus.iter().enumerate().map(|(bit, near)| c_ulong::from(*near) << bit).sum();
    }
    Ok(uct_md_attr {
        cap: uct_md_cap {
            max_alloc: attr.max_alloc,
            max_reg: attr.max_reg.try_into().unwrap_or(usize::MAX),
            flags: attr.flags.bits().into(),
            reg_mem_types: bits(attr.reg_mem_types),
            detect_mem_types: bits(attr.detect_mem_types),
            alloc_mem_types: bits(attr.alloc_mem_types),
            access_mem_types: bits(attr.access_mem_types),
        },
        reg_cost: ucs_linear_func { c: attr.reg_cost.fixed.0, m: attr.reg_cost.per_byte.0 },
        component_name: name_field(domain.component()),
        rkey_packed_size: attr.rkey_packed_size,
        local_cpus,
    })
}

/// Asks the live domain what it can do, and what registering memory costs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query(md: uct_md_h, attr: *mut uct_md_attr_t) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (attr, domain) = unsafe { (Out::new(attr, "attr")?, Domain::of(md)?.ours()?) };
        attr.set(query(domain)?);
        Ok(())
    })
}

/// `uct_md_query`, for the fields that the mask names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query_v2(md: uct_md_h, attr: *mut uct_md_attr_v2_t) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (attr, domain) = unsafe { (Fields::new(attr, "attr")?, Domain::of(md)?.ours()?) };
        let uct_md_attr { cap, reg_cost, component_name, rkey_packed_size, local_cpus } = query(domain)?;
        let cached = if domain.registry().is_some() { cap.reg_mem_types } else { 0 };
        answer!(attr, UCT_MD_ATTR_FIELD_MAX_ALLOC, max_alloc = cap.max_alloc);
        answer!(attr, UCT_MD_ATTR_FIELD_MAX_REG, max_reg = cap.max_reg);
        answer!(attr, UCT_MD_ATTR_FIELD_FLAGS, flags = cap.flags);
        answer!(attr, UCT_MD_ATTR_FIELD_REG_MEM_TYPES, reg_mem_types = cap.reg_mem_types);
        answer!(attr, UCT_MD_ATTR_FIELD_REG_NONBLOCK_MEM_TYPES, reg_nonblock_mem_types = 0);
        answer!(attr, UCT_MD_ATTR_FIELD_CACHE_MEM_TYPES, cache_mem_types = cached);
        answer!(attr, UCT_MD_ATTR_FIELD_GVA_MEM_TYPES, gva_mem_types = 0);
        answer!(attr, UCT_MD_ATTR_FIELD_DETECT_MEM_TYPES, detect_mem_types = cap.detect_mem_types);
        answer!(attr, UCT_MD_ATTR_FIELD_ALLOC_MEM_TYPES, alloc_mem_types = cap.alloc_mem_types);
        answer!(attr, UCT_MD_ATTR_FIELD_ACCESS_MEM_TYPES, access_mem_types = cap.access_mem_types);
        answer!(attr, UCT_MD_ATTR_FIELD_DMABUF_MEM_TYPES, dmabuf_mem_types = 0);
        answer!(attr, UCT_MD_ATTR_FIELD_REG_COST, reg_cost = reg_cost);
        answer!(attr, UCT_MD_ATTR_FIELD_COMPONENT_NAME, component_name = component_name);
        answer!(attr, UCT_MD_ATTR_FIELD_RKEY_PACKED_SIZE, rkey_packed_size = rkey_packed_size);
        answer!(attr, UCT_MD_ATTR_FIELD_LOCAL_CPUS, local_cpus = local_cpus);
        answer!(attr, UCT_MD_ATTR_FIELD_EXPORTED_MKEY_PACKED_SIZE, exported_mkey_packed_size = 0);
        answer!(attr, UCT_MD_ATTR_FIELD_GLOBAL_ID, global_id = name_field(domain.name()));
        answer!(attr, UCT_MD_ATTR_FIELD_REG_ALIGNMENT, reg_alignment = 1);
        answer!(attr, UCT_MD_ATTR_FIELD_REQUIRED_MEM_FLAGS, required_mem_flags = 0);
        Ok(())
    })
}

/// Lists the domain's transport, which has its component's name, once for each of its devices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_md_query_tl_resources(
    md: uct_md_h,
    resources_p: *mut *mut uct_tl_resource_desc_t,
    num_resources_p: *mut c_uint,
) -> ucs_status_t {
    status(|| {
        // SAFETY: the caller's contract.
        let (domain, list) =
            unsafe { (Domain::of(md)?.ours()?, OutList::new(resources_p, num_resources_p)?) };
        let dev_type = match domain.iface_attr().reach {
            _ if domain.gpu_role() == Some(GpuRole::Copying) => UCT_DEVICE_TYPE_ACC,
            Reach::Worker => UCT_DEVICE_TYPE_SELF,
            Reach::Machine => UCT_DEVICE_TYPE_SHM,
            Reach::Network | Reach::Fabric => UCT_DEVICE_TYPE_NET,
        };
        let resource = |device: &String| uct_tl_resource_desc {
            tl_name: name_field(domain.component()),
            dev_name: name_field(device),
            dev_type,
            sys_device: UCS_SYS_DEVICE_ID_UNKNOWN,
        };
        let resources: Vec<_> = domain.devices().iter().map(resource).collect();
        list.set(&resources)
    })
}

/// Frees that list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_release_tl_resource_list(resources: *mut uct_tl_resource_desc_t) {
    // SAFETY: `OutList::set` made it.
    unsafe { libc::free(resources.cast()) };
}
