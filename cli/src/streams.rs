//! The file by which a run's processes get [streams of their own](urxe_runtime::streams).

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs, io};

const PREFIX: &str = "urxe-streams-";
/// A file in which no process has signed for so long belongs to a run that has ended.
const ABANDONED: Duration = Duration::from_secs(24 * 60 * 60);

/// Makes an empty one. A command that becomes its program cannot remove the file, so this removes the old ones.
pub fn new_file() -> io::Result<PathBuf> {
    let directory = std::path::absolute(env::temp_dir())?;
    let age = |file: &fs::DirEntry| file.metadata().ok()?.modified().ok()?.elapsed().ok();
    for file in directory.read_dir().into_iter().flatten().flatten() {
        if file.file_name().to_string_lossy().starts_with(PREFIX) && age(&file) > Some(ABANDONED) {
            // Another user's stays.
            let _ = fs::remove_file(file.path());
        }
    }
    Ok(tempfile::Builder::new().prefix(PREFIX).tempfile_in(directory)?.keep()?.1)
}
