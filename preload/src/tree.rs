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

/// How many trees a user's store holds. One that is still wanted after its removal is made again.
const KEPT: usize = 32;

#[derive(Hash)]
pub enum Entry {
    Line(String),
    Link(String),
    Directory,
}

/// Entries by their absolute paths. The directories above them are implied.
pub type Description = BTreeMap<String, Entry>;

/// The directory that stands for `/` in `description`, in the store named `kind`.
pub fn holding(description: &Description, kind: &str) -> io::Result<PathBuf> {
    let library = Object::own().map(|own| Path::new(OsStr::from_bytes(own.path().to_bytes())));
    let beside_library = library.and_then(Path::parent).filter(|directory| directory.is_absolute());
    // A program that has changed its user cannot write beside the library.
    let store = beside_library.and_then(|directory| store_in(directory, kind).ok());
    let store = store.map_or_else(|| store_in(&env::temp_dir(), kind), Ok)?;
    let tree =
        store.join(format!("{:016x}", BuildHasherDefault::<DefaultHasher>::new().hash_one(description)));
    if !tree.exists() {
        prune(&store)?;
        publish(description, &tree)?;
    }
    Ok(tree)
}

fn store_in(directory: &Path, kind: &str) -> io::Result<PathBuf> {
    // SAFETY: it has no preconditions.
    let user = unsafe { libc::geteuid() };
    let store = directory.join(format!("urxe-{kind}-{user}"));
    DirBuilder::new().recursive(true).mode(0o700).create(&store)?;
    let found = store.symlink_metadata()?;
    if found.is_dir() && found.uid() == user && found.mode() & 0o022 == 0 {
        Ok(store)
    } else {
        Err(io::Error::other(format!("{store:?} is not this user's alone; set TMPDIR")))
    }
}

/// Makes room for one more tree. What a killed process left half made goes in its turn.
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
        match self {
            Self::Line(text) => {
                writeln!(File::options().write(true).create_new(true).mode(0o444).open(path)?, "{text}")
            }
            Self::Link(target) => symlink(target, path),
            Self::Directory => fs::create_dir_all(path),
        }
    }
}
