//! Keeps a description of files as a real directory, so that every way of reading them works.
//!
//! A tree is named for its content and never changes. So processes share it without a lock, even
//! across hosts with one home, and a change of address simply leads to another tree.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::{cmp, env};

use crate::loader::Object;

/// How many trees a store holds. A removed tree is made again when a program next needs it.
const KEPT: usize = 32;
const NAME_DIGITS: usize = 16;

#[derive(Hash)]
pub enum Entry {
    Line(String),
    /// A file that is only there to be listed.
    Empty,
    Link(String),
    Directory,
}

/// Entries by their absolute paths. The directories above them are implied.
pub type Description = BTreeMap<String, Entry>;

/// A directory of trees. Counters keep changing, and so have their own, lest they push out a tree that is in use.
#[derive(Clone, Copy)]
pub enum Store {
    Sysfs,
    Counters,
}

impl Store {
    /// The user's id follows.
    fn prefix(self) -> &'static str {
        match self {
            Self::Sysfs => "urxe-sysfs-",
            Self::Counters => "urxe-counters-",
        }
    }
}

/// If `path` leads into a tree of that store, returns the absolute path that it stands for.
pub fn strip(path: &[u8], kind: Store) -> Option<&[u8]> {
    let mut names = path.split_inclusive(|&byte| byte == b'/');
    names.find(|name| name.starts_with(kind.prefix().as_bytes()))?;
    // A tree that is being written or removed has a longer name, and must be reached as it is.
    names.next().filter(|tree| tree.len() == NAME_DIGITS + 1 && tree.ends_with(b"/"))?;
    let below: usize = names.map(<[u8]>::len).sum();
    Some(&path[path.len() - below - 1..])
}

/// Returns the directory that stands for `/` in `description`, after making it if need be.
pub fn holding(description: &Description, kind: Store) -> io::Result<PathBuf> {
    let library = Object::own().map(|own| Path::new(OsStr::from_bytes(own.path().to_bytes())));
    let beside_library = library.and_then(Path::parent).filter(|directory| directory.is_absolute());
    // A program that has changed its user cannot write beside the library.
    let store = beside_library.and_then(|directory| store_in(directory, kind).ok());
    let store = store.map_or_else(|| store_in(&env::temp_dir(), kind), Ok)?;
    let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(description);
    let tree = store.join(format!("{hash:0NAME_DIGITS$x}"));
    if !tree.exists() {
        prune(&store)?;
        publish(description, &tree)?;
    }
    Ok(tree)
}

fn store_in(directory: &Path, kind: Store) -> io::Result<PathBuf> {
    // SAFETY: `geteuid` has no preconditions.
    let user = unsafe { libc::geteuid() };
    let store = directory.join(format!("{}{user}", kind.prefix()));
    DirBuilder::new().recursive(true).mode(0o700).create(&store)?;
    let found = store.symlink_metadata()?;
    if found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0 {
        Ok(store)
    } else {
        Err(io::Error::other(format!("{store:?} is not this user's alone; set TMPDIR")))
    }
}

/// Removes the oldest trees to make room for one more. A draft that a killed process has left counts as a tree.
fn prune(store: &Path) -> io::Result<()> {
    let mut trees: Vec<_> = fs::read_dir(store)?.flatten().collect();
    trees.sort_by_cached_key(|tree| cmp::Reverse(tree.metadata().and_then(|tree| tree.modified()).ok()));
    for tree in trees.iter().skip(KEPT - 1) {
        // A tree is renamed before its removal, so that nobody finds half of one. Another process may be quicker.
        let renamed = spare_name(&tree.path());
        let _ = fs::rename(tree.path(), &renamed).and_then(|()| fs::remove_dir_all(&renamed));
    }
    Ok(())
}

fn spare_name(tree: &Path) -> PathBuf {
    tree.with_extension(format!("{:x}", RandomState::new().hash_one(std::process::id())))
}

fn publish(description: &Description, tree: &Path) -> io::Result<()> {
    let draft = spare_name(tree);
    let written = description.iter().try_for_each(|(path, entry)| entry.write(&draft.join(&path[1..])));
    written.and_then(|()| fs::rename(&draft, tree)).or_else(|error| {
        let _ = fs::remove_dir_all(&draft);
        if tree.exists() { Ok(()) } else { Err(error) }
    })
}

impl Entry {
    fn write(&self, path: &Path) -> io::Result<()> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let create = || File::options().write(true).create_new(true).mode(0o444).open(path);
        match self {
            Self::Line(text) => writeln!(create()?, "{text}"),
            Self::Empty => create().map(drop),
            Self::Link(target) => symlink(target, path),
            Self::Directory => fs::create_dir_all(path),
        }
    }
}
