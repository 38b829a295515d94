//! No object of ours can reach the system's libibverbs.

use std::collections::BTreeSet;

use urxe_tests::{Host, Program};

/// Public functions that take no object, and so stay with the system's library.
pub const LEFT_TO_THE_SYSTEM: [&str; 15] = [
    "ibv_copy_ah_attr_from_kern",
    "ibv_copy_path_rec_from_kern",
    "ibv_copy_path_rec_to_kern",
    "ibv_copy_qp_attr_from_kern",
    "ibv_event_type_str",
    "ibv_get_sysfs_path",
    "ibv_node_type_str",
    "ibv_port_state_str",
    "ibv_rate_to_mbps",
    "ibv_rate_to_mult",
    "ibv_read_sysfs_file",
    "ibv_register_driver",
    "ibv_wc_status_str",
    "mbps_to_ibv_rate",
    "mult_to_ibv_rate",
];

/// The functions that the library at `path` exports, but for those of a private version.
pub fn public_functions(path: &str) -> BTreeSet<String> {
    let symbols = Program::new("nm --dynamic --defined-only").arg(path.trim_end()).succeeds().stdout;
    let functions = symbols.lines().filter_map(|line| Some(line.split_once(" T ")?.1));
    let public = functions.filter(|name| !name.contains("_PRIVATE_"));
    public.map(|name| name.split('@').next().unwrap().to_owned()).collect()
}

#[test]
fn every_public_function_that_takes_an_object_is_ours() {
    let host = Host::alone();
    let ours = public_functions(&host.urxe("printenv LD_PRELOAD").succeeds().stdout);
    let theirs = public_functions(&Program::new("cc -print-file-name=libibverbs.so").succeeds().stdout);
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), LEFT_TO_THE_SYSTEM);
}
