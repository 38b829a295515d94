//! Creates the file that gives each process of a run [its own random stream](urxe_runtime::streams).

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

const PREFIX: &str = "urxe-streams-";
/// A file that no process has written for this long belongs to a run that has ended.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

/// Creates an empty file. `urxe run` may `exec` its program and then cannot remove the file, so each call
/// also removes abandoned ones.
pub fn new_file() -> io::Result<PathBuf> {
    let directory = std::path::absolute(env::temp_dir())?;
    let age = |file: &fs::DirEntry| file.metadata().ok()?.modified().ok()?.elapsed().ok();
    for file in directory.read_dir().into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().starts_with(PREFIX) && age(&file) > Some(ABANDONED) {
            // This fails for another user's file, which is left alone.
            let _ = fs::remove_file(file.path());
        }
    }
    Ok(tempfile::Builder::new().prefix(PREFIX).tempfile_in(directory)?.keep()?.1)
}
