//! What the library exports. No object of ours can reach the system's libibverbs, and each caller of glibc gets the
//! version of a function that it was linked with.

use std::collections::{BTreeMap, BTreeSet};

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
    let ours = public_functions(&host.library());
    let theirs = public_functions(&Program::new("cc -print-file-name=libibverbs.so").succeeds().stdout);
    assert_eq!(theirs.difference(&ours).collect::<Vec<_>>(), LEFT_TO_THE_SYSTEM);
}

/// One version of an exported function.
#[derive(Debug)]
struct Definition {
    address: String,
    /// As `nm` writes it: `@@GLIBC_2.27` for the default version, `@GLIBC_2.2.5` for a hidden one, or empty.
    version: String,
}

fn definitions(path: &str) -> BTreeMap<String, Vec<Definition>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for line in Program::new("nm --dynamic --defined-only").arg(path.trim_end()).succeeds().stdout.lines() {
        let [address, "T" | "W" | "i", symbol] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
        let (name, version) = symbol.split_at(symbol.find('@').unwrap_or(symbol.len()));
        all.entry(name.into())
            .or_default()
            .push(Definition { address: address.into(), version: version.into() });
    }
    all
}

fn is_in_oldest_supported_glibc(Definition { version, .. }: &Definition) -> bool {
    version.split('.').nth(1).unwrap().parse::<u32>().unwrap() <= 28
}

/// glibc never drops a version, so the installed one tells of all older ones too.
#[test]
fn each_interposed_function_has_the_versions_that_glibc_has() {
    let host = Host::alone();
    let glibc = definitions(&Program::new("cc -print-file-name=libc.so.6").succeeds().stdout);
    let mut ours = definitions(&host.library());
    ours.retain(|name, _| {
        !["ibv_", "_ibv_", "rdma_", "__asan_", "__tsan_"].iter().any(|it| name.starts_with(it))
    });
    assert!(ours.contains_key("glob") && ours.contains_key("closefrom"), "{ours:?}");
    for (name, ours) in ours {
        let theirs = glibc.get(&name).unwrap_or_else(|| panic!("glibc has no {name}"));
        let versions = theirs.iter().map(|it| it.version.clone());
        let wanted: BTreeSet<_> = if !theirs.iter().any(is_in_oldest_supported_glibc) {
            versions.map(|version| version.replace("@@", "@")).collect()
        } else if theirs.iter().all(|it| it.address == theirs[0].address) {
            [String::new()].into()
        } else {
            versions.collect()
        };
        assert_eq!(BTreeSet::from_iter(ours.into_iter().map(|it| it.version)), wanted, "{name}");
    }
}

/// Some are exported under a hidden version, which the loader's `dlsym` would skip.
#[test]
fn dlsym_finds_each_interposed_function_but_those_that_middleware_patches() {
    let host = Host::alone();
    host.compile("bystander", &["-rdynamic"]);
    let names = definitions(&host.library()).into_keys().collect::<Vec<_>>();
    let found = host.urxe("bystander find").args(&names).succeeds().stdout;
    let elsewhere = found.lines().filter(|line| line.matches("liburxe").count() != 3);
    let patched = ["madvise", "mmap", "mmap64", "mremap", "munmap", "shmdt"];
    let wanted = patched.into_iter().filter(|&name| names.iter().any(|it| it == name));
    let wanted: Vec<_> = wanted.map(|name| format!("{name} libc.so liburxe liburxe")).collect();
    assert_eq!(Vec::from_iter(elsewhere), wanted);
}
