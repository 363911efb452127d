//! The variables that decide whether an MPI sends its messages through UCX.

use std::ffi::OsString;

const OPEN_MPI_PML: &str = "OMPI_MCA_pml";
const MPICH_NETMOD: &str = "MPIR_CVAR_CH4_NETMOD";

/// A setting of an MPI: its value, and the variables that set it, of which we use the first.
type MpiSetting = (&'static str, &'static [&'static str]);

/// What makes each MPI send its messages through UCX. Open MPI declines a UCX that has neither InfiniBand nor a GPU
/// unless it is told to take any. Its windows are left alone: Debian turns `osc/ucx` off for its wrong atomics.
pub const CHOOSE_UCX: [MpiSetting; 4] = [
    ("ucx", &[OPEN_MPI_PML]),
    ("any", &["OMPI_MCA_pml_ucx_tls", "OMPI_MCA_opal_common_ucx_tls", "OMPI_MCA_osc_ucx_tls"]),
    ("any", &["OMPI_MCA_pml_ucx_devices", "OMPI_MCA_opal_common_ucx_devices", "OMPI_MCA_osc_ucx_devices"]),
    ("ucx", &[MPICH_NETMOD, "MPICH_CH4_NETMOD"]),
];

/// Makes MPICH treat every rank as being on another host.
pub const NO_LOCAL: MpiSetting =
    ("1", &["MPIR_CVAR_NOLOCAL", "MPIR_CVAR_NO_LOCAL", "MPICH_NOLOCAL", "MPICH_NO_LOCAL"]);

pub fn is_set(names: &[&str], variable: impl Fn(&str) -> Option<OsString>) -> bool {
    names.iter().any(|name| variable(name).is_some())
}

/// The ways in which the messages of a rank with these variables do not go through rucx.
pub fn bypasses(variable: impl Fn(&str) -> Option<OsString> + Copy) -> Vec<String> {
    let mut notes = Vec::new();
    for name in [OPEN_MPI_PML, MPICH_NETMOD] {
        let choice = variable(name).unwrap_or_default().to_string_lossy().into_owned();
        let names_ucx = choice.trim_start_matches('^').split(',').any(|item| item.trim() == "ucx");
        if !choice.is_empty() && names_ucx == choice.starts_with('^') {
            notes.push(format!("{name}={choice} is set, so an MPI that reads it will not use rucx"));
        }
    }
    // The launcher of MPICH 5 sets PMI_HOSTNAME. That of Debian's 4.0, which has no shared memory of
    // its own, does not.
    let shares_a_host = variable("MPI_LOCALNRANKS").is_some_and(|ranks| ranks != "1");
    if is_set(&["PMI_HOSTNAME"], variable) && shares_a_host && !is_set(NO_LOCAL.1, variable) {
        notes.push(
            "this MPICH keeps messages between ranks on one host to itself; `rucx run --all-traffic` \
             sends them through rucx too"
                .to_owned(),
        );
    }
    notes
}
